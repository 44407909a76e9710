//! Decides what this cluster accepts of what the other members advertise.

mod claims;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use tombolo_api::{
    Range, SLOTS,
    broker::{AdvertisementSpec, Gateway, MembershipSpec},
    condition::{Verdict, reason},
    local::PeerClusterSpec,
    settings::Cable,
};

use self::claims::{Claims, Use};

/// This cluster.
#[derive(Clone, Debug, Default)]
pub struct Local {
    pub member: String,
    pub cable: Cable,
    pub transit_ranges: Vec<Range>,
    pub pod_ranges: Vec<Range>,
    pub service_ranges: Vec<Range>,
    /// Addresses that must never be routed into a tunnel.
    pub node_addresses: Vec<IpAddr>,
    pub api_server_addresses: Vec<IpAddr>,
    pub broker_addresses: Vec<IpAddr>,
}

/// Another cluster that has joined.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub name: String,
    pub membership: MembershipSpec,
    pub advertisement: AdvertisementSpec,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Admission {
    pub peer: PeerClusterSpec,
    pub routed: Verdict,
    pub ranges: Verdict,
}

const OVERLAP: &str = "RangeOverlap";
const OVERLAP_CURE: &str = "Clusters in one set need distinct pod ranges: rebuild one with another";

/// Why this cluster must not join, if any member would refuse it or be refused by it.
pub fn check_joining(local: &Local, members: &[Member]) -> Result<(), Verdict> {
    let refusal = |collision, cure| Verdict::bad(OVERLAP, format!("{collision}. {cure}"));
    let ours = Claims::of_local(local);
    for &range in &local.transit_ranges {
        let cure = "Give the broker a pool that no cluster uses, with `tombolo broker init \
                    --transit-pool`; then revoke this member and invite it again";
        ours.check(&local.member, Use::Transit, range).map_err(|c| refusal(c, cure))?;
    }
    for &range in &local.pod_ranges {
        let cure = "Correct --pod-cidr and --service-cidr (the values podCIDRs and serviceCIDRs)";
        ours.check(&local.member, Use::Pods, range).map_err(|c| refusal(c, cure))?;
    }
    for member in members {
        let theirs = Claims::of_member(member);
        let collisions = wanted(member)
            .map(|(purpose, range)| ours.check(&member.name, purpose, range))
            .chain(local.pod_ranges.iter().map(|&r| theirs.check(&local.member, Use::Pods, r)));
        collisions.collect::<Result<(), _>>().map_err(|c| refusal(c, OVERLAP_CURE))?;
    }
    Ok(())
}

/// What to accept of each member. What was accepted `before` comes first, so that nobody's
/// joining or growing takes away a range in use.
pub fn admit(
    local: &Local,
    members: &[Member],
    before: &BTreeMap<String, PeerClusterSpec>,
) -> BTreeMap<String, Admission> {
    let mut members: Vec<&Member> = members.iter().collect();
    let held = |member: &Member| before.get(&member.name).filter(|p| !p.pod_ranges.is_empty());
    members.sort_by_key(|member| (held(member).is_none(), member.membership.index));

    let mut claims = Claims::of_local(local);
    for member in &members {
        let Some(held) = held(member) else { continue };
        for (purpose, range) in wanted(member) {
            let old = if purpose == Use::Pods { &held.pod_ranges } else { &held.transit_ranges };
            for &old in old.iter().filter(|old| old.overlaps(range)) {
                // Refused only if this cluster has itself grown into it. Reported below.
                let _ =
                    claims.take(&member.name, purpose, if old.covers(range) { range } else { old });
            }
        }
    }
    members
        .iter()
        .filter(|member| held(member).is_some())
        .for_each(|member| claims.protect_gateways(member));
    let mut refusals = BTreeMap::new();
    for member in &members {
        let own_gateways = Claims::of_gateways(member);
        for (purpose, range) in wanted(member) {
            let taken = own_gateways
                .check(&member.name, purpose, range)
                .and_then(|()| claims.take(&member.name, purpose, range));
            if let Err(collision) = taken {
                refusals.entry(&member.name).or_insert(collision);
            }
        }
        let has = |purpose| !claims.held_by(&member.name, purpose).is_empty();
        let refused_newcomer = held(member).is_none() && refusals.contains_key(&member.name);
        if refused_newcomer || !has(Use::Pods) || !has(Use::Transit) {
            claims.release(&member.name);
        } else {
            claims.protect_gateways(member);
        }
    }
    let unrouted_services = admit_services(&members, before, &mut claims);
    let admission = |member: &&Member| {
        let (refusal, note) = (refusals.get(&member.name), unrouted_services.get(&member.name));
        let mut admission = conclude(local, member, &claims, refusal, note);
        // Most revisions only change a view of some third member, which must not wake every node.
        let is_same = |old: &&PeerClusterSpec| {
            **old == PeerClusterSpec { revision: old.revision, ..admission.peer.clone() }
        };
        if let Some(old) = before.get(&member.name).filter(is_same) {
            admission.peer.revision = old.revision.min(admission.peer.revision);
        }
        (member.name.clone(), admission)
    };
    members.iter().map(admission).collect()
}

/// The ranges without which a member cannot be reached.
fn wanted(member: &Member) -> impl Iterator<Item = (Use, Range)> {
    let transit = member.membership.transit_ranges.iter().map(|&range| (Use::Transit, range));
    let pods = member.advertisement.pod_ranges.iter().map(|&range| (Use::Pods, range));
    transit.chain(pods).filter(|(_, range)| range.is_ipv4())
}

/// Service ranges take what is left, so they never block a join. Returns why some got nothing.
fn admit_services(
    members: &[&Member],
    before: &BTreeMap<String, PeerClusterSpec>,
    claims: &mut Claims,
) -> BTreeMap<String, String> {
    let mut ranges = Vec::new();
    for &member in members.iter().filter(|m| !claims.held_by(&m.name, Use::Pods).is_empty()) {
        let held = before.get(&member.name).map_or(&[][..], |peer| &peer.service_ranges);
        let advertised = member.advertisement.service_ranges.iter().filter(|r| r.is_ipv4());
        ranges.extend(advertised.map(|range| (!held.contains(range), member, *range)));
    }
    ranges.sort_by_key(|(is_new, ..)| *is_new);
    let mut unrouted = BTreeMap::new();
    for (_, member, range) in ranges {
        if let Err(collision) = claims.take(&member.name, Use::Services, range) {
            unrouted.insert(member.name.clone(), collision);
        }
    }
    unrouted
}

fn conclude(
    local: &Local,
    member: &Member,
    claims: &Claims,
    refusal: Option<&String>,
    unrouted_services: Option<&String>,
) -> Admission {
    let (name, theirs) = (&member.name, &member.advertisement);
    let ranges = match (refusal, unrouted_services) {
        (Some(collision), _) => Verdict::bad(OVERLAP, format!("{collision}. {OVERLAP_CURE}")),
        (None, Some(collision)) => Verdict::bad(
            "ServiceRangeOverlap",
            format!("{collision}, so those ClusterIPs cannot be reached from here; its pods can"),
        ),
        (None, None) => Verdict::good("Accepted", ""),
    };
    let pod_ranges = claims.held_by(name, Use::Pods);
    let routed = if pod_ranges.is_empty() && refusal.is_some() {
        ranges.clone()
    } else if pod_ranges.is_empty() {
        Verdict::bad("NoPodRange", format!("{name} advertises no IPv4 pod range"))
    } else if theirs.cable != local.cable {
        let message = format!(
            "{name} uses the {} cable and {} uses {}, so no traffic passes between them. \
             Run `tombolo join` again in one of them with the other's --cable",
            theirs.cable, local.member, local.cable
        );
        Verdict::bad("CableMismatch", message)
    } else if !theirs.views.iter().any(|view| view.member == local.member) {
        let message = format!(
            "{name} has not accepted this cluster. If that lasts, run `tombolo status` there"
        );
        Verdict::bad(reason::AWAITING_PEER, message)
    } else {
        Verdict::good("Routed", "")
    };
    let peer = PeerClusterSpec {
        index: member.membership.index,
        routed: routed.holds,
        revision: theirs.revision,
        transit_ranges: claims.held_by(name, Use::Transit),
        alias_ranges: member.membership.alias_ranges.clone(),
        pod_ranges,
        service_ranges: claims.held_by(name, Use::Services),
        gateways: usable_gateways(member, claims),
    };
    Admission { peer, routed, ranges }
}

/// One gateway for each slot, inside the member's transit range, and with no candidate that
/// would send a tunnel's outer packets into a tunnel.
fn usable_gateways(member: &Member, claims: &Claims) -> Vec<Gateway> {
    let in_range = |a: &IpAddr| member.membership.transit_ranges.iter().any(|r| r.contains(*a));
    let (mut slots, mut addresses) = (BTreeSet::new(), BTreeSet::new());
    let mut gateways = member.advertisement.gateways.clone();
    gateways.retain(|gateway| {
        gateway.slot < SLOTS
            && gateway.transit_addresses.iter().all(|a| in_range(a) && addresses.insert(*a))
            && slots.insert(gateway.slot)
    });
    for lane in gateways.iter_mut().flat_map(|gateway| &mut gateway.lanes) {
        lane.candidates.retain(|c| c.address.is_ipv4() && claims.is_underlay(c.address));
    }
    gateways
}
