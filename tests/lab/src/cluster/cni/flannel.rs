//! The devices, routes and rules that flannel's VXLAN back end gives a node.

use anyhow::Result;
use serde_json::Value;

use crate::{
    cluster::{node::Node, share::Share},
    command::Run,
};

pub(super) const NAT_CHAIN: &str = "FLANNEL-POSTRTG";
const DEVICE: &str = "flannel.1";
const MTU: u32 = 1450;

pub(super) fn plugin(node: &Node) -> Value {
    super::bridge_plugin(node, MTU)
}

pub(super) fn set_up(node: &Node) -> Result<()> {
    node.host().ip(&device(node))?;
    node.shares
        .iter()
        .try_for_each(|share| super::add_rules(node.host(), share.range, &rules(share)))
}

/// The same as a shell script, with the ways to `peers`.
pub(in crate::cluster) fn script(node: &Node, peers: &[Node]) -> String {
    let mut script = format!(
        "ip -batch - <<END\n{}\nEND\niptables-restore --noflush <<END\n{}END\n",
        device(node),
        rules(&node.shares[0])
    );
    for peer in peers {
        script += &format!(
            "ip -batch - <<END\n{}\nEND\nbridge {}\n",
            route("replace", peer),
            forwarding("replace", peer)
        );
    }
    script
}

fn device(node: &Node) -> String {
    format!(
        "link add {DEVICE} address {} mtu {MTU} up type vxlan id 1 local {} dev eth0 dstport 8472 nolearning
         address add {}/32 dev {DEVICE}",
        mac(node),
        node.host().address(),
        node.shares[0].subnet.network()
    )
}

fn rules(&Share { range: pods, subnet, .. }: &Share) -> String {
    let multicast = if pods.is_ipv6() { "ff00::/8" } else { "224.0.0.0/4" };
    format!(
        r#"*nat
:{NAT_CHAIN} - [0:0]
-A POSTROUTING -m comment --comment "flanneld masq" -j {NAT_CHAIN}
-A {NAT_CHAIN} -m mark --mark 0x4000/0x4000 -j RETURN
-A {NAT_CHAIN} -s {subnet} -d {pods} -j RETURN
-A {NAT_CHAIN} -s {pods} -d {subnet} -j RETURN
-A {NAT_CHAIN} ! -s {pods} -d {subnet} -j RETURN
-A {NAT_CHAIN} -s {pods} ! -d {multicast} -j MASQUERADE --random-fully
-A {NAT_CHAIN} ! -s {pods} -d {pods} -j MASQUERADE --random-fully
COMMIT
*filter
:FLANNEL-FWD - [0:0]
-A FORWARD -m comment --comment "flanneld forward" -j FLANNEL-FWD
-A FLANNEL-FWD -s {pods} -j ACCEPT
-A FLANNEL-FWD -d {pods} -j ACCEPT
COMMIT
"#
    )
}

/// Only IPv4 goes through VXLAN.
pub(super) fn change_peer(verb: &str, node: &Node, peer: &Node) -> Result<()> {
    node.host().ip(&route(verb, peer))?;
    node.host().network_command("bridge").args(forwarding(verb, peer).split(' ')).run().map(drop)
}

fn route(verb: &str, peer: &Node) -> String {
    let subnet = peer.shares[0].subnet;
    let next_hop = subnet.network();
    format!(
        "neighbour {verb} {next_hop} lladdr {} dev {DEVICE} nud permanent
         route {verb} {subnet} via {next_hop} dev {DEVICE} onlink",
        mac(peer)
    )
}

fn forwarding(verb: &str, peer: &Node) -> String {
    format!("fdb {verb} {} dev {DEVICE} dst {}", mac(peer), peer.host().address())
}

fn mac(node: &Node) -> String {
    let [_, _, site, machine] = node.host().address().octets();
    format!("02:f1:00:00:{site:02x}:{machine:02x}")
}
