//! The ways to lose the gateway on node 1 of a cluster.

use anyhow::Result;
use tombolo_lab::{Cluster, Signal};

use crate::stage::{self, GATEWAY, Staged};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    Stopped,
    CableCut,
    WanLost,
    OutboundLost,
    InboundLost,
    Killed,
    PowerOff,
}

impl Loss {
    pub const ALL: [Self; 7] = [
        Self::Stopped,
        Self::CableCut,
        Self::WanLost,
        Self::OutboundLost,
        Self::InboundLost,
        Self::Killed,
        Self::PowerOff,
    ];

    pub fn stage(self, cluster: &Cluster) -> Result<Staged<'_>> {
        let address = cluster.node(1).address();
        let drop_at_router = |directions: &[&str]| {
            let rules = directions
                .iter()
                .map(|field| format!("ip {field} {address} meta l4proto udp drop; "));
            let chain = format!(
                "chain lose {{ type filter hook forward priority filter; {} }}",
                rules.collect::<String>()
            );
            stage::firewall(&cluster.router(), &chain)
        };
        match self {
            Self::Stopped => stage::frozen(cluster, 1, GATEWAY),
            Self::CableCut => {
                cluster.cut_cable(1).map(|()| stage::until_dropped(|| cluster.mend_cable(1)))
            }
            Self::WanLost => drop_at_router(&["saddr", "daddr"]),
            Self::OutboundLost => drop_at_router(&["saddr"]),
            Self::InboundLost => drop_at_router(&["daddr"]),
            // The kubelet waits ever longer to restart a container, but not to start a new pod.
            Self::Killed => cluster
                .signal_container(1, GATEWAY, Signal::SIGKILL)
                .map(|()| stage::until_dropped(|| replace_pods(cluster))),
            Self::PowerOff => cluster.power_off(1).map(|()| {
                stage::until_dropped(|| cluster.power_on(1).and_then(|()| replace_pods(cluster)))
            }),
        }
    }
}

/// Replaces the gateway and the route agent on node 1, as an update would.
pub fn replace_pods(cluster: &Cluster) -> Result<()> {
    let on_node = format!("--field-selector=spec.nodeName={}", cluster.node(1).name());
    let daemons = "-lapp.kubernetes.io/component in (gateway,route-agent)";
    cluster.kubectl(&["-n", "tombolo-system", "delete", "pods", daemons, &on_node]).map(drop)
}
