//! Makes one service of several clusters' exports. Where they differ, the oldest wins.

use std::collections::BTreeSet;

use tombolo_api::{Family, condition::ConditionState, mcs::Port, shared::SharedServiceSpec, text};

use super::Offer;

/// Puts the oldest export first, the same in every cluster.
pub fn sort(offers: &mut [Offer]) {
    offers.sort_by(|a, b| {
        (a.service.exported_at, &a.cluster).cmp(&(b.service.exported_at, &b.cluster))
    });
}

/// The service that sorted `offers` come to, in a cluster that has these `families`. It has each of
/// them that any export has, in that order.
pub fn merged(offers: &[Offer], families: &[Family]) -> Option<SharedServiceSpec> {
    let mut merged = offers.first()?.service.clone();
    merged.prefer = offers.iter().find_map(|offer| offer.service.prefer.clone());
    let is_offered =
        |name: &String| offers.iter().any(|offer| offer.service.shape.ip_families.contains(name));
    merged.shape.ip_families =
        families.iter().map(|family| family.name().to_owned()).filter(is_offered).collect();
    merged.shape.ip_families.first()?;
    let ports = &mut merged.shape.ports;
    ports.clear();
    for port in offers.iter().flat_map(|offer| &offer.service.shape.ports) {
        if !ports.iter().any(|known| known.name == port.name || same_number(known, port)) {
            ports.push(port.clone());
        }
    }
    Some(merged)
}

pub fn same_number(a: &Port, b: &Port) -> bool {
    (&a.protocol, a.port) == (&b.protocol, b.port)
}

/// The `Conflict` condition of every export among sorted `offers`.
pub fn conflict(offers: &[Offer]) -> ConditionState {
    type Differs = fn(&SharedServiceSpec, &SharedServiceSpec) -> bool;
    const KINDS: [(&str, Differs); 10] = [
        ("TypeConflict", |a, b| a.shape.kind != b.shape.kind),
        ("PortConflict", |a, b| {
            BTreeSet::from_iter(&a.shape.ports) != BTreeSet::from_iter(&b.shape.ports)
        }),
        ("SessionAffinityConflict", |a, b| a.shape.session_affinity != b.shape.session_affinity),
        ("SessionAffinityConfigConflict", |a, b| {
            a.shape.session_affinity_config != b.shape.session_affinity_config
        }),
        ("LabelsConflict", |a, b| a.labels != b.labels),
        ("AnnotationsConflict", |a, b| a.annotations != b.annotations),
        ("InternalTrafficPolicyConflict", |a, b| {
            a.shape.internal_traffic_policy != b.shape.internal_traffic_policy
        }),
        ("TrafficDistributionConflict", |a, b| {
            a.shape.traffic_distribution != b.shape.traffic_distribution
        }),
        ("IPFamilyConflict", |a, b| {
            BTreeSet::from_iter(&a.shape.ip_families) != BTreeSet::from_iter(&b.shape.ip_families)
        }),
        ("PreferenceConflict", |a, b| {
            a.prefer.is_some() && b.prefer.is_some() && a.prefer != b.prefer
        }),
    ];
    let conflicts = KINDS.iter().filter_map(|&(reason, differs)| {
        // The oldest export wins, or for a preference the oldest that states one.
        let winners = [offers.first(), offers.iter().find(|offer| offer.service.prefer.is_some())];
        let mut pairs =
            winners.into_iter().flatten().flat_map(|a| offers.iter().map(move |b| (a, b)));
        let (winner, loser) = pairs.find(|(a, b)| differs(&a.service, &b.service))?;
        let side = |own: &Offer, other: &Offer| match reason {
            "PortConflict" => format!("{}{}", own.cluster, ports_of_only(own, other)),
            _ => own.cluster.clone(),
        };
        Some((
            reason,
            format!("{reason} between {} and {}", side(winner, loser), side(loser, winner)),
        ))
    });
    let (reasons, details): (Vec<&str>, Vec<String>) = conflicts.unzip();
    match reasons.first() {
        None => ConditionState { holds: false, reason: "NoConflicts", message: String::new() },
        Some(reason) => {
            let message =
                format!("{}. The older export wins; make the exports alike", text::list(details));
            ConditionState { holds: true, reason, message }
        }
    }
}

/// Two ports may differ in their names alone, which `kubectl get service` does not show.
fn ports_of_only(own: &Offer, other: &Offer) -> String {
    let describe = |Port { name, protocol, port, app_protocol }: &Port| {
        let name = if name.is_empty() { "with no name".into() } else { format!("named {name}") };
        let app = app_protocol.as_ref().map(|app| format!(" for {app}")).unwrap_or_default();
        format!("{port}/{protocol} {name}{app}")
    };
    let ports = own.service.shape.ports.iter().filter(|it| !other.service.shape.ports.contains(it));
    let ports = Vec::from_iter(ports.map(describe));
    if ports.is_empty() { String::new() } else { format!(" ({})", text::short_list(&ports)) }
}
