//! What is wrong, in words.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::ResourceExt;
use tombolo_api::{
    condition::{self, DNS_RESOLVES, READY, reason},
    local::{Conditions, GatewayNode, GatewayNodeStatus, PeerCluster, TunnelState},
};

use crate::installation::Snapshot;

pub struct Finding {
    pub text: String,
    /// It is normal for a few seconds after a change.
    pub may_pass: bool,
}

/// Gateways report every ten seconds.
const STALE: SignedDuration = SignedDuration::from_secs(45);

pub fn findings(snapshot: &Snapshot, now: Timestamp) -> Vec<Finding> {
    let mut findings: Vec<Finding> = Vec::new();
    findings.extend(failed("", Conditions::of(&snapshot.cluster.status)));
    for peer in &snapshot.peers {
        findings.extend(failed("", Conditions::of(&peer.status)));
    }
    for node in &snapshot.nodes {
        findings.extend(failed(
            &format!("route agent on {}: ", node.name_any()),
            Conditions::of(&node.status),
        ));
        if node.status.is_none() {
            findings.push(passing(format!(
                "the route agent on {} has not reported: see its pod",
                node.name_any()
            )));
        }
    }
    let routed = || snapshot.peers.iter().filter(|peer| peer.spec.routed);
    for peer in routed().filter(|peer| peer.spec.gateways.is_empty()) {
        findings.push(passing(format!(
            "{} has no gateway: run `tombolo status` there",
            peer.name_any()
        )));
    }
    for gateway in snapshot.gateways.iter().filter(|gateway| gateway.spec.slot.is_some()) {
        let name = gateway.name_any();
        findings.extend(failed(&format!("gateway {name}: "), gateway.conditions()));
        match fresh_status(gateway, now) {
            Some(status) => {
                if condition::find(&status.conditions, READY)
                    .is_some_and(|c| c.reason == reason::ISOLATED)
                {
                    findings.push(passing(format!(
                        "no other node hears gateway {name}, so traffic avoids it: check that UDP port {} \
                         passes between this cluster's nodes",
                        snapshot.cluster.spec.network.ports.nodes
                    )));
                }
                findings.extend(routed().flat_map(|peer| broken_tunnels(&name, status, peer)))
            }
            None => findings
                .push(passing(format!("gateway {name} does not report: see its pod and its node"))),
        }
    }
    findings.dedup_by(|a, b| a.text == b.text);
    findings
}

/// A silent gateway's last report says nothing about now.
pub fn fresh_status(gateway: &GatewayNode, now: Timestamp) -> Option<&GatewayNodeStatus> {
    let is_fresh = |status: &&GatewayNodeStatus| {
        status.observed_at.as_ref().is_some_and(|at| now.duration_since(at.0) < STALE)
    };
    gateway.status.as_ref().filter(is_fresh)
}

fn broken_tunnels(gateway: &str, status: &GatewayNodeStatus, peer: &PeerCluster) -> Vec<Finding> {
    let member = peer.name_any();
    let broken = peer.spec.gateways.iter().filter_map(|remote| {
        let tunnel = status.tunnels.iter().find(|t| t.member == member && t.node == remote.node);
        let trouble = match tunnel.map(|tunnel| tunnel.state) {
            Some(TunnelState::Up) if tunnel?.damped => {
                "keeps failing, so traffic avoids it for a while"
            }
            Some(TunnelState::Up) => return None,
            Some(TunnelState::OneWay) => "carries packets only toward this cluster",
            Some(TunnelState::Down) => "has gone silent",
            Some(TunnelState::Connecting) | None => "has never been answered",
        };
        let endpoint = tunnel.and_then(|tunnel| tunnel.endpoint.as_deref()).unwrap_or("it");
        Some(passing(format!(
            "the tunnel from {gateway} to {member}/{} {trouble}: check that that gateway runs, and \
             that UDP passes between this one and {endpoint}",
            remote.node
        )))
    });
    broken.collect()
}

fn failed(prefix: &str, conditions: &[Condition]) -> Vec<Finding> {
    let finding = |condition: &Condition| Finding {
        text: format!("{prefix}{}", condition.message),
        may_pass: [reason::AWAITING_PEER, reason::PENDING].contains(&condition.reason.as_str()),
    };
    // CoreDNS is slow to reload after every join, which the status shows in its own line.
    let is_reloading = |c: &Condition| c.type_ == DNS_RESOLVES && c.reason == reason::PENDING;
    conditions.iter().filter(|c| c.status != "True" && !is_reloading(c)).map(finding).collect()
}

fn passing(text: String) -> Finding {
    Finding { text, may_pass: true }
}
