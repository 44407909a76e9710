//! Follows one address from this cluster: whose it is, the route, the tunnel, and a real packet. No I/O.

use std::net::{IpAddr, SocketAddr};

use kube::ResourceExt;
use tombolo_api::{Alias, local::PeerCluster};
use tombolo_inspect::{NO_ANSWER, Outcome, Trial};

use super::{
    Case, Log, access,
    hops::{self, SMALL},
    nodes,
};
use crate::{
    commands::status,
    ui::finding::{self, Check, Severity},
};

/// What `is_imported` is an endpoint of a service here, and so open to this cluster.
pub fn follow(
    case: Case,
    (address, port): (IpAddr, Option<u16>),
    is_imported: bool,
    log: &mut Log,
) {
    let (snapshot, object) = (&case.facts.snapshot, format!("address/{address}"));
    log.tried(Check::Ranges, "range");
    let home = snapshot
        .cluster
        .spec
        .aliases
        .iter()
        .find_map(|it| Alias { real: it.alias, alias: it.real }.of(address));
    let is_in_use = snapshot
        .peers
        .iter()
        .flat_map(|it| &it.spec.sees_us.alias_ranges)
        .any(|it| it.contains(address));
    if let Some(real) = home.filter(|_| is_in_use) {
        let message = format!("{address} is the alias of {real}, a pod of this cluster");
        log.add(Check::Ranges.fault(&object, message).only(Severity::Note));
        return reach(case, (address, port), is_imported, log);
    }
    let is_local = snapshot.cluster.spec.pod_ranges.iter().any(|range| range.contains(address));
    let is_known = is_local || owner(case, address).is_some();
    for (peer, alias) in aliases_of(case, address) {
        let message = format!(
            "if {address} is a pod of {peer}, it is reached from here as {alias}: try that"
        );
        log.add(Check::Ranges.fault(&object, message).only(if is_known {
            Severity::Note
        } else {
            Severity::Fault
        }));
    }
    if !is_known && !log.has_fault(Check::Ranges) {
        let message = format!(
            "{address} is in no range that a member offers and this cluster accepts, so Tombolo does not carry it: `tombolo status` lists those ranges"
        );
        log.add(Check::Ranges.fault(&object, message));
    }
    if is_local {
        log.add(
            Check::Ranges
                .fault(
                    &object,
                    format!(
                        "{address} is in this cluster's own pod range, so Tombolo has no part in it"
                    ),
                )
                .only(Severity::Note),
        );
    }
    if is_known {
        reach(case, (address, port), is_imported, log);
    }
}

pub fn owner<'a>(case: Case<'a>, address: IpAddr) -> Option<&'a PeerCluster> {
    case.facts
        .snapshot
        .peers
        .iter()
        .find(|peer| peer.spec.ranges().any(|range| range.contains(address)))
}

/// Each member for which `real` is an address that is seen here under another.
pub fn aliases_of(case: Case, real: IpAddr) -> Vec<(String, IpAddr)> {
    let seen = |peer: &PeerCluster| {
        Some((peer.name_any(), peer.spec.aliases.iter().find_map(|alias| alias.of(real))?))
    };
    case.facts.snapshot.peers.iter().filter_map(seen).collect()
}

/// Says why no traffic goes to `member`, if that is so.
pub fn check_member(case: Case, member: &str, log: &mut Log) -> bool {
    log.tried(Check::Tunnels, "member");
    if let Some(chosen) = case
        .facts
        .snapshot
        .peer(member)
        .and_then(|peer| status::findings::of_mode(&case.facts.snapshot, peer))
    {
        log.add(chosen);
        return false;
    }
    if case.facts.reaches(member) {
        return true;
    }
    let is_cause = |finding: &finding::Finding| match finding.check {
        Check::Tunnels => finding.object.split('/').nth(2) == Some(member),
        check => {
            finding.object == finding::member(member)
                || [Check::Daemons, Check::Gateways].contains(&check)
        }
    };
    let causes = Vec::from_iter(
        status::findings(&case.facts.snapshot)
            .into_iter()
            .filter(|finding| finding.severity == Severity::Fault && is_cause(finding)),
    );
    if causes.is_empty() {
        log.add(Check::Tunnels.fault(
            finding::member(member),
            format!("no tunnel to {member} works: run `tombolo diagnose`"),
        ));
    }
    causes.into_iter().for_each(|cause| log.add(cause));
    false
}

/// With a `port` it connects from a pod. Without one it pings from a node.
pub fn reach(case: Case, (address, port): (IpAddr, Option<u16>), is_imported: bool, log: &mut Log) {
    let peer = owner(case, address);
    let member =
        peer.map_or_else(|| case.facts.snapshot.cluster.spec.member.clone(), ResourceExt::name_any);
    if peer.is_some() {
        if !check_member(case, &member, log) {
            return;
        }
        // One connection starts on one node. These speak for the others.
        hops::check(case, log);
        case.facts.vantages().for_each(|vantage| {
            nodes::check_route(case, vantage, &format!("{member}'s {address}"), address, log)
        });
    }
    let failure = match (port, address) {
        (Some(port), _) => connect(case, (address, port).into(), log),
        (None, IpAddr::V4(to))
            if peer.is_some_and(|peer| {
                peer.spec.balanced_ranges().any(|range| range.contains(address))
            }) =>
        {
            let Some((host, agent)) = case.facts.vantages().next() else { return };
            let passed = case.passes(
                agent,
                Trial::Ping { from: host.transit, via: to, to, size: SMALL },
                (Check::Connection, "ping"),
                log,
            );
            (passed == Some(false)).then(|| NO_ANSWER.to_owned())
        }
        (None, _) => {
            let message =
                format!("nothing was sent to {address}, which may answer no ping: give a port");
            return log.add(
                Check::Connection
                    .fault(format!("address/{address}"), message)
                    .only(Severity::Unknown),
            );
        }
    };
    let Some(why) = failure else { return };
    let target =
        port.map_or(address.to_string(), |port| SocketAddr::new(address, port).to_string());
    let closed = peer.filter(|_| !is_imported);
    if let Some(rule) = closed.and_then(|peer| access::rule_for_address(case, peer, address)) {
        return log
            .add(Check::Access.fault(format!("address/{target}"), format!("{target} is {rule}")));
    }
    let is_stand_in = is_imported
        && peer.is_some_and(|peer| peer.spec.transit_ranges.iter().any(|it| it.contains(address)));
    let cure = if is_stand_in {
        format!(
            "That address stands for a VM or a host-network pod. The Service's EndpointSlices in {member} have the real one: check that it listens on that port, and admits {member}'s gateway nodes"
        )
    } else if why.contains("refused") {
        let hint = closed.and_then(|peer| access::hint(case, peer, address));
        format!(
            "{}Either nothing listens there, or a firewall or NetworkPolicy rejects it: check the pod's port, and that it listens on all its addresses",
            hint.map(|hint| hint + ".\n").unwrap_or_default()
        )
    } else {
        format!(
            "Check that the pod exists and that no NetworkPolicy keeps this cluster out, and run `tombolo diagnose` in {member}"
        )
    };
    log.add(Check::Connection.fault(
        format!("address/{target}"),
        format!("{target} in {member}: {}. {cure}", why.to_lowercase()),
    ));
}

/// Why a TCP connection from a pod fails, if it does.
pub fn connect(case: Case, to: SocketAddr, log: &mut Log) -> Option<String> {
    let Some(controller) = case.facts.controllers.first() else {
        let message = "no controller pod runs, from which to connect: run `tombolo diagnose`";
        log.add(Check::Connection.fault(format!("address/{to}"), message).only(Severity::Unknown));
        return None;
    };
    case.passes(&controller.pod, Trial::Connect { to }, (Check::Connection, "connection"), log);
    match case.evidence.outcome(&controller.pod, Trial::Connect { to }) {
        Outcome::Failed(why) => Some(why.concat()),
        _ => None,
    }
}
