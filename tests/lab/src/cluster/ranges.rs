//! A cluster's pod and service addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result, ensure};
use ipnetwork::{IpNetwork, Ipv4Network, Ipv6Network};

use crate::{ClusterSpec, Cni, site};

#[derive(Clone, Debug)]
pub(super) struct Ranges {
    /// IPv4 comes first, here and in `services`.
    pub pods: Vec<IpNetwork>,
    pub services: Vec<IpNetwork>,
}

impl Ranges {
    pub fn new(spec: &ClusterSpec, site: u8) -> Result<Self> {
        let parse = |range: &Option<String>, default: String| {
            let range = parse_ipv4(range.as_ref().unwrap_or(&default))?;
            ensure!(range.prefix() <= 24, "{range} is too small: use a /24 or more");
            Ok(range)
        };
        let mut pods = vec![parse(&spec.pod_range, format!("10.{site}.0.0/16"))?];
        let mut services = vec![parse(&spec.service_range, format!("10.{}.0.0/16", 100 + site))?];
        if spec.cni == Cni::Aws {
            ensure!(
                spec.pod_range.is_none() && spec.dual_stack.is_none(),
                "Cni::Aws takes pods' addresses from the IPv4 LAN: drop pod_range and dual_stack"
            );
            pods = vec![IpNetwork::new(site::lan(site, 0).into(), 24)?];
        }
        if let Some((pods_v6, services_v6)) = &spec.dual_stack {
            let range = parse_ipv6(pods_v6)?;
            // The controller manager refuses a range with more than 65536 subnets.
            ensure!((48..=61).contains(&range.prefix()), "{range} must be from /48 to /61");
            pods.push(range);
            services.push(parse_ipv6(services_v6)?);
        }
        ensure!(!spec.ipv6_nodes || spec.dual_stack.is_some(), "ipv6_nodes needs dual_stack");
        Ok(Self { pods, services })
    }

    /// The ClusterIP of the Service `kubernetes`.
    pub fn api_address(&self) -> IpAddr {
        offset(self.services[0].network(), 1)
    }

    pub fn dns_address(&self) -> IpAddr {
        offset(self.services[0].network(), 10)
    }
}

pub(super) fn parse_ipv4(text: &str) -> Result<IpNetwork> {
    let range = text.parse::<Ipv4Network>();
    without_host_bits(range.with_context(|| format!("{text} is not an IPv4 range"))?.into())
}

fn parse_ipv6(text: &str) -> Result<IpNetwork> {
    let range = text.parse::<Ipv6Network>();
    without_host_bits(range.with_context(|| format!("{text} is not an IPv6 range"))?.into())
}

fn without_host_bits(range: IpNetwork) -> Result<IpNetwork> {
    ensure!(range.ip() == range.network(), "{range} has host bits set");
    Ok(range)
}

/// A node gets a /64 or a /24, or less if that is needed to fit eight nodes.
pub(super) fn node_prefix(pods: IpNetwork) -> u8 {
    if pods.is_ipv6() { 64 } else { 24.max(pods.prefix() + 3) }
}

pub(super) fn node_subnets(pods: IpNetwork) -> impl DoubleEndedIterator<Item = IpNetwork> {
    let prefix = node_prefix(pods);
    let host_bits = if pods.is_ipv6() { 128 } else { 32 } - prefix;
    (0..1u128 << (prefix - pods.prefix())).filter_map(move |index| {
        IpNetwork::new(offset(pods.network(), index << host_bits), prefix).ok()
    })
}

pub(super) fn offset(address: IpAddr, by: u128) -> IpAddr {
    match address {
        IpAddr::V4(address) => Ipv4Addr::from_bits(address.to_bits() + by as u32).into(),
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() + by).into(),
    }
}

pub(super) fn covers(outer: IpNetwork, inner: IpNetwork) -> bool {
    outer.prefix() <= inner.prefix() && outer.contains(inner.network())
}

/// A list as Kubernetes's flags take it.
pub(super) fn commas(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}
