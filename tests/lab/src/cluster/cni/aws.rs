//! The Amazon VPC CNI: pods have addresses on the nodes' own LAN.

use std::net::IpAddr;

use anyhow::Result;
use ipnetwork::IpNetwork;
use serde_json::{Value, json};

use crate::{
    Host,
    cluster::{FIRST_GUEST_BYTE, node::Node, ranges::offset},
    site::sysctl,
};

// Each node has a slice of the LAN. Its first address is the pods' gateway.
const FIRST_BYTE: usize = 100;
const SLICE: usize = 12;
pub(in crate::cluster) const MAX_NODES: usize = (FIRST_GUEST_BYTE as usize - FIRST_BYTE) / SLICE;

pub(super) fn plugin(node: &Node, lan: IpNetwork) -> Value {
    let at = |index| slice_address(node, lan, index);
    let range = json!({"subnet": lan.to_string(), "gateway": at(0), "rangeStart": at(1), "rangeEnd": at(SLICE - 1)});
    json!({"type": "ptp", "mtu": 1500, "ipam": {
        "type": "host-local", "ranges": [[range]], "routes": [{"dst": "0.0.0.0/0"}],
    }})
}

pub(super) fn set_up(node: &Node, lan: IpNetwork, router: &Host) -> Result<()> {
    let (host, gateway) = (node.host(), router.address());
    // A VPC knows which machine has an address, and sends no redirects.
    sysctl(host, &["net.ipv4.conf.eth0.proxy_arp=1", "net.ipv4.neigh.eth0.proxy_delay=0"])?;
    sysctl(router, &["net.ipv4.conf.all.send_redirects=0", "net.ipv4.conf.lan0.send_redirects=0"])?;
    let mut lines = format!(
        "route add {gateway} dev eth0 table 2\nroute add default via {gateway} dev eth0 table 2\n"
    );
    for pod in (1..SLICE).map(|index| slice_address(node, lan, index)) {
        lines += &format!("rule add priority 512 to {pod} lookup main\n");
        lines += &format!("rule add priority 1536 from {pod} lookup 2\n");
    }
    host.ip(&lines)?;
    let rules = format!(
        "*nat
:AWS-SNAT-CHAIN-0 - [0:0]
-A POSTROUTING -j AWS-SNAT-CHAIN-0
-A AWS-SNAT-CHAIN-0 ! -d {lan} -m addrtype ! --dst-type LOCAL -j SNAT --to-source {} --random-fully
COMMIT
",
        host.address()
    );
    super::add_rules(host, lan, &rules)
}

fn slice_address(node: &Node, lan: IpNetwork, index: usize) -> IpAddr {
    offset(lan.network(), (FIRST_BYTE + (node.number - 1) * SLICE + index) as u128)
}
