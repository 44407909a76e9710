//! Imitations of CNIs: what their daemons would give a node, set up once at boot.

pub(super) mod aws;
pub(super) mod calico;
pub(super) mod flannel;

use anyhow::Result;
use ipnetwork::IpNetwork;
use serde_json::{Value, json};

use super::{Cluster, node::Node, ranges::covers, share::Share};
use crate::{Cni, Host, command::Run};

const NATIVE_NAT_CHAIN: &str = "POD-MASQ";

impl Cluster {
    pub(super) fn cni_config(&self, node: &Node) -> Value {
        let (name, plugin) = match self.spec.cni {
            Cni::Flannel => ("cbr0", flannel::plugin(node)),
            Cni::Calico => ("k8s-pod-network", calico::plugin(node)),
            Cni::Aws => ("aws-cni", aws::plugin(node, self.ranges.pods[0])),
            Cni::Native => ("native", bridge_plugin(node, 1500)),
        };
        let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
        json!({"cniVersion": "0.4.0", "name": name, "plugins": [plugin, portmap]})
    }

    pub(super) fn set_up_cni(&self, node: &Node) -> Result<()> {
        match self.spec.cni {
            Cni::Flannel => flannel::set_up(node),
            Cni::Calico => calico::set_up(node),
            Cni::Aws => aws::set_up(node, self.ranges.pods[0], self.site.router()),
            Cni::Native => masquerade(node, NATIVE_NAT_CHAIN),
        }
    }

    /// Lets `node` reach the pods of `peer`.
    pub(super) fn add_peer(&self, node: &Node, peer: &Node) -> Result<()> {
        self.change_routes("replace", node, peer)?;
        // A peer is added again whenever it reboots.
        self.change_exemption("-C", node, peer).or_else(|_| self.change_exemption("-I", node, peer))
    }

    pub(super) fn remove_peer(&self, node: &Node, peer: &Node) -> Result<()> {
        self.change_routes("delete", node, peer)?;
        self.change_exemption("-D", node, peer)
    }

    fn change_routes(&self, verb: &str, node: &Node, peer: &Node) -> Result<()> {
        peer.shares.iter().try_for_each(|Share { subnet, via, .. }| {
            let route = format!("route {verb} {subnet} via {via} dev eth0");
            match self.spec.cni {
                Cni::Flannel if subnet.is_ipv4() => flannel::change_peer(verb, node, peer),
                Cni::Calico => node.host().ip(&format!("{route} proto bird")),
                _ => node.host().ip(&route),
            }
        })
    }

    /// Keeps traffic between two pod ranges of one cluster from being masqueraded.
    fn change_exemption(&self, action: &str, node: &Node, peer: &Node) -> Result<()> {
        let chain = match self.spec.cni {
            Cni::Flannel => flannel::NAT_CHAIN,
            Cni::Native => NATIVE_NAT_CHAIN,
            Cni::Calico | Cni::Aws => return Ok(()),
        };
        let (own, other) = (node.shares[0], peer.shares[0].subnet);
        if covers(own.range, other) {
            return Ok(());
        }
        let words =
            format!("--wait -t nat {action} {chain} -s {} -d {other} -j RETURN", own.subnet);
        node.host().network_command("iptables").args(words.split(' ')).run().map(drop)
    }
}

fn bridge_plugin(node: &Node, mtu: u32) -> Value {
    json!({
        "type": "bridge", "bridge": "cni0", "mtu": mtu, "isDefaultGateway": true, "hairpinMode": true,
        "ipam": host_local(node, |share| share.range.to_string()),
    })
}

/// Gives a pod an address and one route in each family.
fn host_local(node: &Node, destination: impl Fn(&Share) -> String) -> Value {
    let range = |share: &Share| json!([{"subnet": share.subnet.to_string()}]);
    let ranges: Value = node.shares.iter().map(range).collect();
    let routes: Value =
        node.shares.iter().map(|share| json!({"dst": destination(share)})).collect();
    json!({"type": "host-local", "ranges": ranges, "routes": routes})
}

/// Masquerades what leaves the pod range.
fn masquerade(node: &Node, chain: &str) -> Result<()> {
    node.shares.iter().try_for_each(|&Share { range, .. }| {
        let rules = format!(
            "*nat\n:{chain} - [0:0]\n-A POSTROUTING -j {chain}\n\
             -A {chain} -s {range} ! -d {range} -j MASQUERADE --random-fully\nCOMMIT\n"
        );
        add_rules(node.host(), range, &rules)
    })
}

fn add_rules(host: &Host, family_of: IpNetwork, rules: &str) -> Result<()> {
    let program = if family_of.is_ipv6() { "ip6tables-restore" } else { "iptables-restore" };
    host.network_command(program).args(["--wait", "--noflush"]).run_with_input(rules).map(drop)
}
