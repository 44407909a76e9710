//! Which of the pod addresses a node gets.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use ipnetwork::IpNetwork;

use super::{
    Cluster,
    cni::{aws, calico},
    ranges::{covers, node_subnets},
};
use crate::Cni;

/// A node's part of the pod network, in one family.
#[derive(Clone, Copy, Debug)]
pub(super) struct Share {
    /// The cluster's pod range, or the node's own subnet if that lies outside it.
    pub range: IpNetwork,
    /// What the Node object says.
    pub pod_cidr: IpNetwork,
    /// Where its pods' addresses really come from.
    pub subnet: IpNetwork,
    /// The node's address on the LAN.
    pub via: IpAddr,
}

impl Cluster {
    /// One share for each of the node's addresses. An Aws node has none.
    pub(super) fn plan_shares(
        &self,
        number: usize,
        addresses: &[IpAddr],
        taken: &[IpNetwork],
        wanted: Option<IpNetwork>,
    ) -> Result<Vec<Share>> {
        if self.spec.cni == Cni::Aws {
            ensure!(number <= aws::MAX_NODES, "Cni::Aws has room for {} nodes", aws::MAX_NODES);
            return Ok(Vec::new());
        }
        let is_free = |subnet: &IpNetwork| {
            !taken.iter().any(|other| covers(*other, *subnet) || covers(*subnet, *other))
        };
        if let Some(wanted) = wanted {
            ensure!(is_free(&wanted), "{wanted} overlaps another node's subnet");
        }
        let plan = |(&pods, &via): (&IpNetwork, &IpAddr)| {
            let pod_cidr = wanted
                .filter(|_| pods.is_ipv4())
                .or_else(|| node_subnets(pods).find(is_free))
                .context("the pod range has no room for another node")?;
            let subnet =
                if self.spec.cni == Cni::Calico { calico::block(pods, number)? } else { pod_cidr };
            let range = if covers(pods, subnet) { pods } else { subnet };
            Ok(Share { range, pod_cidr, subnet, via })
        };
        self.ranges.pods.iter().zip(addresses).map(plan).collect()
    }
}
