//! The devices, routes and rules that flannel's VXLAN back end gives a node.

use anyhow::Result;
use ipnetwork::Ipv4Network;
use serde_json::{Value, json};

use super::node::Node;
use crate::command::Run;

const DEVICE: &str = "flannel.1";
const MTU: u32 = 1450;

pub(super) fn cni_config(node: &Node, pods: Ipv4Network) -> Value {
    json!({"cniVersion": "0.4.0", "name": "cbr0", "plugins": [
        {
            "type": "bridge", "bridge": "cni0", "mtu": MTU, "isDefaultGateway": true, "hairpinMode": true,
            "ipam": {"type": "host-local", "ranges": [[{"subnet": node.subnet.to_string()}]], "routes": [{"dst": pods.to_string()}]},
        },
        {"type": "portmap", "capabilities": {"portMappings": true}},
    ]})
}

pub(super) fn set_up(node: &Node, pods: Ipv4Network) -> Result<()> {
    let (host, subnet) = (node.host(), node.subnet);
    host.ip(&format!(
        "link add {DEVICE} address {} mtu {MTU} up type vxlan id 1 local {} dev eth0 dstport 8472 nolearning
         address add {}/32 dev {DEVICE}",
        mac(node),
        host.address(),
        subnet.network()
    ))?;
    let rules = format!(
        r#"*nat
:FLANNEL-POSTRTG - [0:0]
-A POSTROUTING -m comment --comment "flanneld masq" -j FLANNEL-POSTRTG
-A FLANNEL-POSTRTG -m mark --mark 0x4000/0x4000 -j RETURN
-A FLANNEL-POSTRTG -s {subnet} -d {pods} -j RETURN
-A FLANNEL-POSTRTG -s {pods} -d {subnet} -j RETURN
-A FLANNEL-POSTRTG ! -s {pods} -d {subnet} -j RETURN
-A FLANNEL-POSTRTG -s {pods} ! -d 224.0.0.0/4 -j MASQUERADE --random-fully
-A FLANNEL-POSTRTG ! -s {pods} -d {pods} -j MASQUERADE --random-fully
COMMIT
*filter
:FLANNEL-FWD - [0:0]
-A FORWARD -m comment --comment "flanneld forward" -j FLANNEL-FWD
-A FLANNEL-FWD -s {pods} -j ACCEPT
-A FLANNEL-FWD -d {pods} -j ACCEPT
COMMIT
"#
    );
    host.network_command("iptables-restore")
        .args(["--wait", "--noflush"])
        .run_with_input(&rules)
        .map(drop)
}

/// Lets `node` reach the pods of `peer`.
pub(super) fn add_peer(node: &Node, peer: &Node) -> Result<()> {
    change_peer("replace", node, peer)
}

pub(super) fn remove_peer(node: &Node, peer: &Node) -> Result<()> {
    change_peer("delete", node, peer)
}

fn change_peer(verb: &str, node: &Node, peer: &Node) -> Result<()> {
    let (subnet, next_hop, mac) = (peer.subnet, peer.subnet.network(), mac(peer));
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
