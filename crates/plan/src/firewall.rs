//! The contents of the two nftables tables. Only addresses and numbers are filled in, never text.

use std::{collections::BTreeSet, fmt::Display, net::SocketAddr};

use tombolo_api::{
    Range,
    names::{AGENT_PROBE_PORT, DEVICE_PREFIX, GATEWAY_PROBE_PORT, NODE_DEVICE, VXLAN_DEVICE},
    settings::Cable,
    text,
};

use crate::{
    NodeInputs,
    gateway::{Lane, RECEIVED_SET, SENT_SET},
};

pub(crate) fn agent(inputs: &NodeInputs) -> String {
    let (transit, address) = (inputs.transit, inputs.node.address);
    let port = inputs.cluster.network.ports.nodes;
    let own = set(own_addresses(inputs));
    let peers = inputs.peers.values().flat_map(|peer| &peer.transit_ranges);
    let nodes = peers.chain(&inputs.cluster.transit_ranges).copied().chain([transit.into()]);
    let nodes = set(Range::union(nodes.filter(|range| range.is_ipv4())));
    format!(
        r#"
chain outer-in {{
    type filter hook prerouting priority raw
    ip daddr {address} udp dport {port} notrack
}}
chain outer-out {{
    type filter hook output priority raw
    # An outer packet inherits kube-proxy's mark, and would be masqueraded.
    ip saddr {address} udp dport {port} notrack
}}
chain to-host {{
    ct state established,related accept
    ip protocol icmp accept
    ip daddr {transit} udp dport {{ {GATEWAY_PROBE_PORT}, {AGENT_PROBE_PORT} }} accept
    drop
}}
chain before-node-ports {{
    type filter hook prerouting priority dstnat - 10
    iifname "{DEVICE_PREFIX}*" fib daddr type local jump to-host
}}
chain input {{
    type filter hook input priority filter - 10
    iifname "{DEVICE_PREFIX}*" jump to-host
}}
chain forward {{
    type filter hook forward priority mangle
    iifname "{NODE_DEVICE}" oifname "{NODE_DEVICE}" drop
    # While a gateway lacks its rules, its CNI masquerades transit. A pod would answer with a reset.
    iifname "{DEVICE_PREFIX}*" ip saddr {nodes} tcp flags & syn == 0 ct state new drop
    oifname "{DEVICE_PREFIX}*" tcp flags & (syn | rst) == syn tcp option maxseg size set rt mtu
}}
chain keep-source {{
    # The first binding wins, so binding a source to itself forestalls the CNI's masquerade.
    type nat hook postrouting priority srcnat - 10
    iifname "{DEVICE_PREFIX}*" meta nfproto ipv4 snat ip to ip saddr
    oifname "{DEVICE_PREFIX}*" ip saddr {own} snat ip to ip saddr
    oifname "{DEVICE_PREFIX}*" meta nfproto ipv4 snat ip to {transit}
}}
"#
    )
}

pub(crate) fn gateway(inputs: &NodeInputs, lanes: &[Lane]) -> String {
    let transit = inputs.transit;
    let cable = match inputs.cluster.network.cable {
        Cable::WireGuard => String::new(),
        Cable::Vxlan => vxlan_cable(inputs.cluster.network.ports.vxlan, lanes),
    };
    let services = inputs.cluster.service_ranges.iter().copied().filter(|range| range.is_ipv4());
    let tracked = set(Range::union(own_addresses(inputs).chain(services)));
    format!(
        r#"
chain transit {{
    type filter hook prerouting priority raw
    # A gateway may see one direction of a flow only, which conntrack would call invalid.
    iifname "{DEVICE_PREFIX}*" ip daddr != {tracked} notrack
}}
chain cluster-ips {{
    # The reply must come back through this gateway, which alone can undo the translation.
    type nat hook postrouting priority srcnat - 11
    iifname "{DEVICE_PREFIX}*" iifname != "{NODE_DEVICE}" meta nfproto ipv4 ct status dnat snat ip to {transit}
}}
{cable}"#
    )
}

/// Outer packets as on `tombolo.1`. The device counts no bytes by peer, so two sets do.
fn vxlan_cable(port: u16, lanes: &[Lane]) -> String {
    let remote_ports = lanes.iter().flat_map(|lane| &lane.candidates).map(SocketAddr::port);
    let ports = set(remote_ports.chain([port]).collect::<BTreeSet<u16>>());
    format!(
        r#"
set {SENT_SET} {{ type ipv4_addr; size 8192; flags dynamic, timeout; timeout 1h; }}
set {RECEIVED_SET} {{ type ether_addr; size 8192; flags dynamic, timeout; timeout 1h; }}
chain cable-in {{
    type filter hook prerouting priority raw
    udp dport {port} fib daddr type local notrack
    iifname "{VXLAN_DEVICE}" update @{RECEIVED_SET} {{ ether saddr counter }}
}}
chain cable-out {{
    type filter hook output priority raw
    udp dport {ports} notrack
}}
chain cable-count {{
    type filter hook postrouting priority filter
    oifname "{VXLAN_DEVICE}" update @{SENT_SET} {{ rt ip nexthop counter }}
}}
"#
    )
}

fn own_addresses(inputs: &NodeInputs) -> impl Iterator<Item = Range> {
    inputs.node.pod_ranges.iter().copied().filter(|r| r.is_ipv4()).chain([inputs.transit.into()])
}

fn set(elements: impl IntoIterator<Item = impl Display>) -> String {
    format!("{{ {} }}", text::list(elements))
}
