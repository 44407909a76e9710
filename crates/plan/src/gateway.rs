//! The gateway's plan: its lanes, the way into them, and the way from them to the pods.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use tombolo_api::{
    Range, SLOTS, Slot,
    local::PeerClusterSpec,
    names::{self, NODE_DEVICE, VXLAN_DEVICE},
    settings::Cable,
};
use tombolo_probe::Standing;

use crate::{
    NodeInputs, firewall,
    host::{Device, Hop, HostPlan, Neighbour, Owner, Route, Rule, Table, Target, Vxlan, priority},
    ipv4, ranking,
};

/// The tunnel from this gateway to one remote gateway.
#[derive(Clone, Debug, PartialEq)]
pub struct Lane {
    pub member: String,
    pub member_index: u16,
    /// The remote gateway's slot, node and transit address. The address identifies the lane.
    pub slot: Slot,
    pub node: String,
    pub transit: IpAddr,
    pub device: String,
    pub public_key: String,
    pub candidates: Vec<SocketAddr>,
    /// The ranges behind the remote gateway: the only sources that it may use.
    pub ranges: Vec<Range>,
}

/// What the gateway has found out about its lanes, by the remote transit address.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LaneFacts {
    pub live: BTreeMap<IpAddr, Standing>,
    pub endpoints: BTreeMap<IpAddr, SocketAddr>,
}

/// The VXLAN cable's byte counters: by remote transit address, and by its MAC.
pub const SENT_SET: &str = "sent";
pub const RECEIVED_SET: &str = "received";

/// Every lane that this node should have. A node without a slot has none.
pub fn lanes(inputs: &NodeInputs) -> Vec<Lane> {
    inputs.routed_peers().flat_map(|(member, peer)| lanes_to(member, peer, inputs)).collect()
}

pub fn plan(inputs: &NodeInputs, facts: &LaneFacts, underlay_mtu: u32) -> HostPlan {
    if inputs.slot().is_none() {
        return HostPlan::default();
    }
    let mut routes = routes_to_pods(inputs);
    // Deleting one device deletes a whole multipath route. Without these, packets from
    // tombolo.1 would then fall to the egress table, and circle between the gateways.
    routes.extend(inputs.remote_ranges().map(|r| Route::new(Table::Lanes, r, Target::Unreachable)));
    for (member, peer) in inputs.routed_peers() {
        let lanes = lanes_to(member, peer, inputs);
        routes.extend(routes_to_peer(peer, &lanes, inputs, facts));
    }
    let lanes = lanes(inputs);
    let from = |device, priority, table| Rule { priority, from_device: Some(device), table };
    let from_tunnels =
        Owner::Gateway.devices().into_iter().map(|d| from(d, priority::FROM_TUNNELS, Table::Nodes));
    let into_tunnels = [
        from(NODE_DEVICE.into(), priority::FROM_NODES, Table::Lanes),
        Rule { priority: priority::LANES, from_device: None, table: Table::Lanes },
    ];
    HostPlan {
        devices: devices(inputs, &lanes, facts, underlay_mtu),
        routes,
        rules: from_tunnels.chain(into_tunnels).collect(),
        firewall: Some(firewall::gateway(inputs, &lanes)),
        ..HostPlan::default()
    }
}

fn lanes_to(member: &str, peer: &PeerClusterSpec, inputs: &NodeInputs) -> Vec<Lane> {
    let own_slot = inputs.slot();
    let gateways = peer.gateways.iter().filter(|gateway| gateway.slot < SLOTS);
    let lanes = gateways.filter_map(|gateway| {
        let offer = gateway.lanes.iter().find(|lane| Some(lane.slot) == own_slot)?;
        Some(Lane {
            member: member.to_owned(),
            member_index: peer.index,
            slot: gateway.slot,
            node: gateway.node.clone(),
            transit: ipv4(&gateway.transit_addresses)?,
            device: match inputs.cluster.network.cable {
                Cable::WireGuard => names::lane_device(gateway.slot),
                Cable::Vxlan => VXLAN_DEVICE.into(),
            },
            public_key: offer.public_key.clone(),
            candidates: offer.candidates.iter().map(|&candidate| candidate.into()).collect(),
            ranges: peer.ranges().collect(),
        })
    });
    lanes.collect()
}

fn routes_to_peer(
    peer: &PeerClusterSpec,
    lanes: &[Lane],
    inputs: &NodeInputs,
    facts: &LaneFacts,
) -> Vec<Route> {
    let mut usable =
        ranking::best(lanes.iter().collect(), |lane| facts.live.get(&lane.transit).copied());
    usable.sort_by_key(|lane| lane.slot);
    let Some(lowest) = usable.first_chunk::<1>() else { return Vec::new() };
    let hop = |lane: &&Lane| {
        let shared_device = inputs.cluster.network.cable == Cable::Vxlan;
        Hop::new(&lane.device, shared_device.then_some(lane.transit))
    };
    let over = |range: Range, lanes: &[&Lane]| {
        let hops = lanes.iter().map(hop).collect();
        let target = Target::Forward { hops, source: Some(inputs.transit), mtu: None };
        Route::new(Table::Lanes, range, target)
    };
    let spread = peer.transit_ranges.iter().chain(&peer.pod_ranges).map(|&r| over(r, &usable));
    // One remote gateway tracks a connection to a ClusterIP, so every sender must pick the same.
    let pinned = peer.service_ranges.iter().map(|&range| over(range, lowest));
    spread.chain(pinned).collect()
}

fn routes_to_pods(inputs: &NodeInputs) -> BTreeSet<Route> {
    let route = |range, target| Route::new(Table::Nodes, range, target);
    let own = inputs.node.pod_ranges.iter().map(|&range| route(range, Target::Throw));
    let others = inputs.other_nodes.iter().flat_map(|node| {
        let transit = ipv4(&node.transit_addresses);
        transit.into_iter().flat_map(move |transit| {
            let hops = vec![Hop::new(NODE_DEVICE, Some(transit))];
            let target = Target::Forward { hops, source: None, mtu: None };
            let ranges = node.pod_ranges.iter().copied().chain([transit.into()]);
            ranges.map(move |range| route(range, target.clone()))
        })
    });
    let rest = Range::around(Ipv4Addr::UNSPECIFIED.into(), 0).map(|r| route(r, Target::Prohibit));
    own.chain(others).chain(rest).filter(|route| route.destination.is_ipv4()).collect()
}

fn devices(
    inputs: &NodeInputs,
    lanes: &[Lane],
    facts: &LaneFacts,
    underlay_mtu: u32,
) -> Vec<Device> {
    let network = inputs.cluster.network;
    let vxlan = (network.cable == Cable::Vxlan).then(|| {
        let neighbours = lanes.iter().filter_map(|lane| {
            Some(Neighbour {
                transit: lane.transit,
                endpoint: *facts.endpoints.get(&lane.transit)?,
            })
        });
        Vxlan { port: network.ports.vxlan, local: None, neighbours: neighbours.collect() }
    });
    let names: BTreeSet<String> = lanes.iter().map(|lane| lane.device.clone()).collect();
    let mtu = inputs.cable_mtu(underlay_mtu);
    let device = |name| Device { name, address: inputs.transit, mtu, vxlan: vxlan.clone() };
    names.into_iter().map(device).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::{ip, on_node, routes_to};

    fn with_live(inputs: &NodeInputs, live: &[&str]) -> HostPlan {
        let live = live.iter().map(|transit| (ip(transit), Standing::Good)).collect();
        plan(inputs, &LaneFacts { live, ..LaneFacts::default() }, 1500)
    }

    #[test]
    fn gateway_i_uses_its_device_j_to_reach_the_port_i_of_gateway_j() {
        let lanes = lanes(&on_node(2));
        let ends =
            lanes.iter().map(|l| format!("{} {} {}", l.device, l.candidates[0], l.public_key));
        assert_eq!(
            Vec::from_iter(ends),
            ["tombolo-wg0 172.18.2.1:51831 west-0-1", "tombolo-wg1 172.18.2.2:51831 west-1-1"]
        );
    }

    #[test]
    fn pods_are_spread_over_the_live_lanes_or_over_all_when_none_is() {
        let pods = |live| routes_to("10.2.0.0/16", &with_live(&on_node(1), live));
        let both = "Lanes: 10.2.0.0/16 dev tombolo-wg0, dev tombolo-wg1";
        let refusal = "Lanes: 10.2.0.0/16 unreachable";
        assert_eq!(pods(&["252.2.0.1", "252.2.0.2"]), [both, refusal]);
        assert_eq!(pods(&["252.2.0.2"]), ["Lanes: 10.2.0.0/16 dev tombolo-wg1", refusal]);
        assert_eq!(pods(&[]), [both, refusal]);
    }

    #[test]
    fn cluster_ips_are_pinned_to_the_lowest_live_slot() {
        let services = |live| routes_to("10.102.0.0/16", &with_live(&on_node(2), live)).remove(0);
        assert_eq!(services(&["252.2.0.1", "252.2.0.2"]), "Lanes: 10.102.0.0/16 dev tombolo-wg0");
        assert_eq!(services(&["252.2.0.2"]), "Lanes: 10.102.0.0/16 dev tombolo-wg1");
    }

    #[test]
    fn the_vxlan_cable_has_one_device_and_a_next_hop_for_each_lane() {
        let mut inputs = on_node(1);
        inputs.cluster.network.cable = Cable::Vxlan;
        let plan = with_live(&inputs, &[]);
        assert_eq!(
            Vec::from_iter(plan.devices.iter().map(|d| (&*d.name, d.mtu))),
            [("tombolo-vx", 1450)]
        );
        assert_eq!(
            routes_to("10.2.0.0/16", &plan)[0],
            "Lanes: 10.2.0.0/16 via 252.2.0.1 dev tombolo-vx, via 252.2.0.2 dev tombolo-vx"
        );
    }

    #[test]
    fn packets_from_a_tunnel_lead_to_pods_and_nowhere_else() {
        let plan = with_live(&on_node(1), &[]);
        assert_eq!(routes_to("10.1.1.0/24", &plan), ["Nodes: 10.1.1.0/24 throw"]);
        assert_eq!(
            routes_to("10.1.3.0/24", &plan),
            ["Nodes: 10.1.3.0/24 via 252.1.0.3 dev tombolo.1"]
        );
        assert_eq!(routes_to("0.0.0.0/0", &plan), ["Nodes: 0.0.0.0/0 prohibit"]);
    }

    #[test]
    fn a_node_without_a_slot_keeps_nothing() {
        assert_eq!(with_live(&on_node(3), &[]), HostPlan::default());
        assert_eq!(lanes(&on_node(3)), []);
    }
}
