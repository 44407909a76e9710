//! What a node's daemons plan from.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};
use tombolo_api::{
    Range, Slot,
    local::{LocalClusterSpec, LocalGateway, PeerClusterSpec, TransitNodeSpec},
    settings::Cable,
};
use tombolo_probe::{Schedule, Timers};

/// A snapshot of the local objects. Nodes also keep it on disk, so it is a released format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeInputs {
    pub name: String,
    pub node: TransitNodeSpec,
    /// The node's transit address.
    pub transit: IpAddr,
    pub cluster: LocalClusterSpec,
    /// The cluster's other nodes. Only a gateway needs to know them.
    pub other_nodes: Vec<TransitNodeSpec>,
    pub peers: BTreeMap<String, PeerClusterSpec>,
}

/// Bytes that each encapsulation adds. WireGuard's figure allows for an IPv6 underlay.
const VXLAN_OVERHEAD: u32 = 50;
const WIREGUARD_OVERHEAD: u32 = 80;

impl NodeInputs {
    /// The slot that this node holds as a gateway.
    pub fn slot(&self) -> Option<Slot> {
        self.as_gateway().map(|gateway| gateway.slot)
    }

    pub fn as_gateway(&self) -> Option<&LocalGateway> {
        self.cluster.gateways.iter().find(|gateway| gateway.node == self.name)
    }

    pub fn probe_schedule(&self) -> Schedule {
        let probes = self.cluster.network.probes;
        // The chart refuses less, which would spin or kill every path.
        let timers = |millis: u16| Timers {
            interval: Duration::from_millis(millis.max(10).into()),
            misses: probes.misses.max(2).into(),
            longest_hold: Duration::from_secs(probes.longest_hold_seconds.into()),
        };
        Schedule {
            lanes: timers(probes.interval_millis),
            nodes: timers(probes.node_interval_millis),
        }
    }

    pub(crate) fn routed_peers(&self) -> impl Iterator<Item = (&String, &PeerClusterSpec)> {
        self.peers.iter().filter(|(_, peer)| peer.routed)
    }

    pub(crate) fn remote_ranges(&self) -> impl Iterator<Item = Range> {
        self.peers.values().flat_map(PeerClusterSpec::ranges)
    }

    pub(crate) fn node_device_mtu(underlay_mtu: u32) -> u32 {
        underlay_mtu.saturating_sub(VXLAN_OVERHEAD)
    }

    /// The largest packet that fits the cable, and so the whole way to another cluster.
    pub(crate) fn cable_mtu(&self, underlay_mtu: u32) -> u32 {
        let network = self.cluster.network;
        underlay_mtu.min(network.mtu).saturating_sub(match network.cable {
            Cable::WireGuard => WIREGUARD_OVERHEAD,
            Cable::Vxlan => VXLAN_OVERHEAD,
        })
    }
}

/// The address that the data path uses, of a list that may hold either family.
pub fn ipv4(addresses: &[IpAddr]) -> Option<IpAddr> {
    addresses.iter().copied().find(IpAddr::is_ipv4)
}
