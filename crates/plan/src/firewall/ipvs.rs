//! Other clusters' traffic to our ClusterIPs, on a gateway whose kube-proxy uses IPVS.
//!
//! There a ClusterIP is an address of the node. IPVS takes a packet on its way to the node's own
//! ports and sends it anew, by routes that are not the ones for traffic from a tunnel.

use tombolo_api::{Range, local::PeerClusterSpec};

use super::for_families;
use crate::NodeInputs;

/// The rules that let such a packet in, and the chains that confine it. They match nothing without IPVS.
pub(super) fn rules(inputs: &NodeInputs, ours: &str) -> (String, String) {
    let (pods, services) = (&inputs.cluster.pod_ranges, &inputs.cluster.service_ranges);
    // Where pods share a subnet with nodes, their range does not tell a pod from another host.
    if inputs.slot().is_none() || pods.iter().any(|range| range.contains(inputs.node.address)) {
        return Default::default();
    }
    let for_services = |rule: &dyn Fn(&str, String) -> String| {
        for_families(services.iter().copied(), |_, ip, services| rule(ip, services))
    };
    let admit = for_services(&|ip, services| format!("{ip} daddr {services} accept"));
    let left_over = for_services(&|ip, services| {
        format!("iifname {ours} ct direction original ct original {ip} daddr {services} drop")
    });
    let remote: Vec<Range> = inputs.peers.values().flat_map(PeerClusterSpec::ranges).collect();
    let from_remote = |chain: &str| {
        for_families(remote.clone(), |_, ip, remote| format!("{ip} saddr {remote} jump {chain}"))
    };
    let (filtered, translated) = (from_remote("ipvs-remote"), from_remote("ipvs-return"));
    let masquerade =
        for_services(&|ip, services| format!("ct original {ip} daddr {services} masquerade"));
    let to_services = for_services(&|ip, services| {
        format!("ct direction original ct original {ip} daddr {services} jump ipvs-backends")
    });
    let to_pods = for_families(pods.iter().copied(), |_, ip, pods| {
        format!("{ip} daddr {pods} fib daddr type != local accept")
    });
    let chains = format!(
        r#"chain after-ipvs {{
    type filter hook input priority 110
    {left_over}
}}
chain ipvs-backends {{
    {to_pods}
    drop
}}
chain ipvs-remote {{
    {to_services}
}}
chain ipvs-out {{
    type filter hook output priority filter - 10
    {filtered}
}}
chain ipvs-return {{
    {masquerade}
}}
chain ipvs-source {{
    # The reply must come back through this gateway. kube-proxy goes first, since it must clear its mark.
    type nat hook postrouting priority srcnat + 10
    {translated}
}}
"#
    );
    (admit, chains)
}
