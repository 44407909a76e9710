//! The devices, routes and rules that flannel's VXLAN back end gives a node.

use anyhow::Result;
use serde_json::Value;

use crate::cluster::node::Node;
use crate::cluster::share::Share;
use crate::command::Run;

pub(super) const NAT_CHAIN: &str = "FLANNEL-POSTRTG";
const DEVICE: &str = "flannel.1";
const MTU: u32 = 1450;

pub(super) fn plugin(node: &Node) -> Value {
    super::bridge_plugin(node, MTU)
}

pub(super) fn set_up(node: &Node) -> Result<()> {
    let (host, subnet) = (node.host(), node.shares[0].subnet);
    host.ip(&format!(
        "link add {DEVICE} address {} mtu {MTU} up type vxlan id 1 local {} dev eth0 dstport 8472 nolearning
         address add {}/32 dev {DEVICE}",
        mac(node),
        host.address(),
        subnet.network()
    ))?;
    node.shares.iter().try_for_each(|share| super::add_rules(host, share.range, &rules(share)))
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
    let subnet = peer.shares[0].subnet;
    let (next_hop, mac) = (subnet.network(), mac(peer));
    node.host().ip(&format!(
        "neighbour {verb} {next_hop} lladdr {mac} dev {DEVICE} nud permanent
         route {verb} {subnet} via {next_hop} dev {DEVICE} onlink"
    ))?;
    let address = peer.host().address().to_string();
    node.host()
        .network_command("bridge")
        .args(["fdb", verb, &mac, "dev", DEVICE, "dst", &address])
        .run()
        .map(drop)
}

fn mac(node: &Node) -> String {
    let [_, _, site, machine] = node.host().address().octets();
    format!("02:f1:00:00:{site:02x}:{machine:02x}")
}
