//! A cluster's pod and service addresses.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use ipnetwork::Ipv4Network;

use crate::ClusterSpec;

#[derive(Clone, Copy, Debug)]
pub(super) struct Ranges {
    pub pods: Ipv4Network,
    pub services: Ipv4Network,
}

impl Ranges {
    pub fn new(spec: &ClusterSpec, site: u8) -> Result<Self> {
        let parse = |range: &Option<String>, default_second_byte: u8| {
            let text = range.clone().unwrap_or_else(|| format!("10.{default_second_byte}.0.0/16"));
            let range: Ipv4Network =
                text.parse().with_context(|| format!("{text} is not an IPv4 range"))?;
            ensure!(range.ip() == range.network(), "{text} has host bits set");
            ensure!(range.prefix() <= 24, "{text} is too small: use a /24 or more");
            Ok(range)
        };
        Ok(Self {
            pods: parse(&spec.pod_range, site)?,
            services: parse(&spec.service_range, 100 + site)?,
        })
    }

    /// The ClusterIP of the Service `kubernetes`.
    pub fn api_address(&self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.services.network().to_bits() + 1)
    }

    pub fn dns_address(&self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.services.network().to_bits() + 10)
    }

    /// A node gets a /24, or less if that is needed to fit eight nodes.
    pub fn node_prefix(&self) -> u8 {
        24.max(self.pods.prefix() + 3)
    }

    pub fn node_subnets(&self) -> impl Iterator<Item = Ipv4Network> {
        let prefix = self.node_prefix();
        let starts = (self.pods.network().to_bits()..=self.pods.broadcast().to_bits())
            .step_by(1 << (32 - prefix));
        starts.filter_map(move |start| Ipv4Network::new(Ipv4Addr::from_bits(start), prefix).ok())
    }
}
