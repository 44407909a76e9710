//! Tells a refusal that a peer's administrator has chosen from a fault. No I/O.

use std::net::IpAddr;

use kube::ResourceExt;
use tombolo_api::{
    access::Level,
    condition::{self, EXPORTS_WITHHELD},
    local::{Conditions, PeerCluster},
    names::TO_ANNOTATION,
    text::short_list,
};

use super::Case;

/// Why `peer` refuses a packet for `address`, which is no endpoint that is imported here.
pub fn rule_for_address(case: Case, peer: &PeerCluster, address: IpAddr) -> Option<String> {
    let (own, member, spec) = (own(case), peer.name_any(), &peer.spec);
    if spec.transit_ranges.iter().any(|range| range.contains(address)) || spec.access_there.is_all()
    {
        return None;
    }
    let (open, first) = match spec.access_there {
        Level::None => {
            ("the exports that name it", format!("`tombolo peer access exported {own}` and "))
        }
        _ => ("the ports that are exported to it", String::new()),
    };
    Some(format!(
        "refused by access: {member} gives {own} the level `{}`, which opens only {open}. In {member}, run {first}`tombolo export service NAME` for that Service; or, for every pod, `tombolo peer access all {own}`",
        spec.access_there
    ))
}

/// What else may refuse a connection to `address`, where this cluster cannot know the rule.
pub fn hint(case: Case, peer: &PeerCluster, address: IpAddr) -> Option<String> {
    let (own, member) = (own(case), peer.name_any());
    if peer.spec.service_ranges.iter().any(|range| range.contains(address)) {
        return Some(format!(
            "A ClusterIP is refused by access unless its Service is exported to everyone. In {member}, run `tombolo export service NAME`, or `tombolo upgrade --set access.clusterIPs=all`"
        ));
    }
    let services = withheld(case).filter(|(exporter, _)| *exporter == member);
    let services = Vec::from_iter(services.map(|(_, service)| service));
    (!services.is_empty()).then(|| format!(
        "If it is a port of {}, it is refused by access, since that export leaves {own} out. In {member}, give that export a --to that chooses {own} too",
        short_list(&services)
    ))
}

/// Why a service that some member exports is not imported here.
pub fn rule_for_service(case: Case, name: &str, namespace: &str) -> Option<String> {
    let (own, key) = (own(case), format!("{name}.{namespace}"));
    let (member, _) = withheld(case).find(|(_, service)| *service == key)?;
    let widen = format!(
        "`tombolo export service {name} -n {namespace} --to {own},OTHERS`, naming all that are to have it. If the export's annotation {TO_ANNOTATION} chooses by labels, `tombolo label {own} KEY=VALUE` on the broker does as well"
    );
    Some(match case.facts.snapshot.peer(member)?.spec.access_there {
        Level::None => format!(
            "refused by access: {member} gives {own} the level `none`, and its export of {key} does not name it. If that is for everyone, run `tombolo peer access exported {own}` in {member}. Otherwise run {widen}"
        ),
        _ => format!(
            "refused by access: {member} exports {key} only to other members. In {member}, run {widen}"
        ),
    })
}

fn own(case: Case<'_>) -> &str {
    &case.facts.snapshot.cluster.spec.member
}

/// Each exporter and service.
fn withheld(case: Case<'_>) -> impl Iterator<Item = (&str, &str)> {
    let conditions = Conditions::of(&case.facts.snapshot.cluster.status);
    let lines = condition::find(conditions, EXPORTS_WITHHELD).into_iter();
    lines.flat_map(|withheld| withheld.message.lines()).filter_map(|line| line.split_once('/'))
}
