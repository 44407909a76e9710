//! What is wrong, in words.

use std::net::SocketAddr;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::ResourceExt;
use tombolo_api::{
    Slot,
    broker::Gateway,
    condition::{self, DNS_RESOLVES, RANGES_ACCEPTED, READY, reason},
    local::{Conditions, GatewayNode, GatewayNodeStatus, PeerCluster, TunnelState},
    names::PUBLIC_ADDRESS_ANNOTATION,
    settings::Cable,
    text,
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
    for (gateway, slot) in
        snapshot.gateways.iter().filter_map(|gateway| Some((gateway, gateway.spec.slot?)))
    {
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
                findings.extend(
                    routed().flat_map(|peer| broken_tunnels(snapshot, (&name, slot), status, peer)),
                )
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

fn broken_tunnels(
    snapshot: &Snapshot,
    (gateway, slot): (&str, Slot),
    status: &GatewayNodeStatus,
    peer: &PeerCluster,
) -> Vec<Finding> {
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
        let cure = openings(snapshot, (gateway, slot), &member, remote);
        Some(passing(format!("the tunnel from {gateway} to {member}/{} {trouble}: check that that gateway runs, and {cure}", remote.node)))
    });
    broken.collect()
}

/// Which port to open where, for the tunnel between two gateways.
fn openings(
    snapshot: &Snapshot,
    (gateway, slot): (&str, Slot),
    member: &str,
    remote: &Gateway,
) -> String {
    let network = snapshot.cluster.spec.network;
    let (node, own_port) = (&remote.node, network.lane_port(remote.slot));
    let Some(lane) = remote.lanes.iter().find(|lane| lane.slot == slot) else {
        return format!("run `tombolo status` in {member}");
    };
    let tried =
        Vec::from_iter(lane.candidates.iter().map(|&candidate| SocketAddr::from(candidate)));
    let tried = if tried.is_empty() {
        "it offers no usable address".into()
    } else {
        format!("tried at {}", text::short_list(&tried))
    };
    let (word, relay) = match network.cable {
        Cable::WireGuard => ("or", "; or join a member that both can reach, to relay"),
        Cable::Vxlan => ("and", ""),
    };
    format!(
        "open UDP port {} on {node} ({tried}) {word} UDP port {own_port} on {gateway}.\nBehind NAT, forward that port, and give the node the annotation {PUBLIC_ADDRESS_ANNOTATION}{relay}",
        lane.port
    )
}

/// What is not wrong, but worth knowing.
pub fn notes(snapshot: &Snapshot, now: Timestamp) -> Vec<String> {
    let ranges = snapshot
        .peers
        .iter()
        .filter_map(|peer| condition::find(Conditions::of(&peer.status), RANGES_ACCEPTED));
    let mut notes: Vec<String> = ranges
        .filter(|ranges| ranges.status == "True")
        .flat_map(|ranges| ranges.message.lines())
        .map(str::to_owned)
        .collect();
    let aliasing = snapshot.peers.iter().filter(|peer| !peer.spec.sees_us.alias_ranges.is_empty());
    let names = Vec::from_iter(aliasing.map(ResourceExt::name_any));
    if !names.is_empty() {
        let aliases = snapshot
            .cluster
            .spec
            .aliases
            .iter()
            .map(|alias| format!("{} as {}", alias.real, alias.alias));
        notes.push(format!(
            "this cluster's pods are seen under an alias in {}: {}",
            text::short_list(&names),
            text::short_list(&Vec::from_iter(aliases))
        ));
    }
    let tunnels = snapshot
        .gateways
        .iter()
        .filter_map(|gateway| fresh_status(gateway, now))
        .flat_map(|status| &status.tunnels);
    for tunnel in tunnels.filter(|tunnel| tunnel.state == TunnelState::Up) {
        let peer = snapshot.peers.iter().filter(|peer| peer.name_any() == tunnel.member);
        let lanes = peer
            .flat_map(|peer| &peer.spec.gateways)
            .filter(|remote| remote.slot == tunnel.slot)
            .flat_map(|remote| &remote.lanes);
        // A private address is silent from most places.
        let public = lanes
            .flat_map(|lane| &lane.candidates)
            .filter(|candidate| !candidate.private)
            .map(|&candidate| SocketAddr::from(candidate).to_string());
        let silent = public.filter(|candidate| tunnel.silent_candidates.contains(candidate));
        notes.extend(silent.map(|candidate| {
            format!(
                "{}/{} offers {candidate}, which does not answer from here; another path is used",
                tunnel.member, tunnel.node
            )
        }));
    }
    notes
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
