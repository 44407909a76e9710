//! Tells what the broker has forgotten from what was really changed there.
//!
//! A member's own advertisement records what the broker held of each peer. If that record says more
//! than the broker now holds, the peer has left or was revoked. If the record has lost it too, the
//! broker has gone back in time, and the peer is kept as it was.

use std::collections::{BTreeMap, BTreeSet};

use tombolo_api::{
    Family, Range,
    broker::{AdvertisementSpec, MembershipSpec, Presence, View},
    condition::{Verdict, reason},
    local::PeerClusterSpec,
    names,
};

use crate::admission::{Local, Member};

/// What the broker holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listing {
    pub own: Option<AdvertisementSpec>,
    /// The others that have joined.
    pub others: Vec<Member>,
    /// Those whose advertisement is set aside, and why.
    pub unreadable: BTreeMap<String, String>,
    /// The names of all Memberships.
    pub invited: BTreeSet<String>,
}

/// The other members as they should be believed.
pub struct Recalled {
    pub members: Vec<Member>,
    /// Those that are taken from memory, each with the reason and the cure.
    pub kept: BTreeMap<String, Verdict>,
}

impl Listing {
    /// This member's advertisement, unless a new invitation has freed its name.
    pub fn claimed(&self) -> Option<&AdvertisementSpec> {
        self.own.as_ref().filter(|own| !own.cluster_uid.is_empty())
    }

    pub fn recall(&self, local: &Local, before: &BTreeMap<String, PeerClusterSpec>) -> Recalled {
        let (mut members, mut kept) = (self.others.clone(), BTreeMap::new());
        let joined = self.joined();
        let recorded: BTreeMap<&String, Presence> = self
            .own
            .iter()
            .flat_map(|own| &own.views)
            .map(|view| (&view.member, view.on_broker))
            .collect();
        for (name, peer) in before.iter().filter(|(_, peer)| peer.routed) {
            let presence = self.presence(name, &joined);
            let verdict = match joined.get(name) {
                Some(revision) if *revision >= peer.revision => continue,
                Some(_) => out_of_date(name),
                None if recorded.get(name).is_some_and(|recorded| *recorded > presence) => continue,
                None => forgotten(name, presence, &local.member),
            };
            members.retain(|member| member.name != *name);
            members.push(from_memory(name, peer, local));
            kept.insert(name.clone(), verdict);
        }
        Recalled { members, kept }
    }

    /// `held`, and the views that only the broker still has, as after a reinstall.
    pub fn with_published_views(
        &self,
        mut held: BTreeMap<String, PeerClusterSpec>,
    ) -> BTreeMap<String, PeerClusterSpec> {
        for view in self.own.iter().flat_map(|own| &own.views) {
            held.entry(view.member.clone()).or_insert_with(|| PeerClusterSpec {
                pod_ranges: view.pod_ranges.clone(),
                routed_alias_ranges: view.alias_ranges.clone(),
                service_ranges: view.service_ranges.clone(),
                ..PeerClusterSpec::default()
            });
        }
        held
    }

    /// What this cluster publishes of its decisions.
    pub fn views(&self, peers: &BTreeMap<String, PeerClusterSpec>) -> Vec<View> {
        let (accepted, joined) =
            (peers.iter().filter(|(_, peer)| peer.is_accepted()), self.joined());
        let view = |(member, peer): (&String, &PeerClusterSpec)| View {
            member: member.clone(),
            pod_ranges: peer.pod_ranges.clone(),
            alias_ranges: peer.routed_alias_ranges.clone(),
            service_ranges: peer.service_ranges.clone(),
            on_broker: self.presence(member, &joined),
        };
        accepted.map(view).collect()
    }

    /// Each advertisement's revision.
    fn joined(&self) -> BTreeMap<&String, i64> {
        self.others.iter().map(|member| (&member.name, member.advertisement.revision)).collect()
    }

    fn presence(&self, name: &String, joined: &BTreeMap<&String, i64>) -> Presence {
        match (joined.contains_key(name), self.invited.contains(name)) {
            (true, _) => Presence::Joined,
            (false, true) => Presence::Invited,
            (false, false) => Presence::Absent,
        }
    }
}

/// The Membership that a peer had.
pub fn membership(name: &str, peer: &PeerClusterSpec) -> MembershipSpec {
    MembershipSpec {
        index: peer.index,
        namespace: names::member_namespace(name),
        transit_ranges: Family::V4.among(&peer.transit_ranges),
        alias_ranges: peer.alias_ranges.clone(),
    }
}

pub(crate) fn from_memory(name: &str, peer: &PeerClusterSpec, local: &Local) -> Member {
    let advertisement = AdvertisementSpec {
        revision: peer.revision,
        version: peer.version.clone(),
        cable: local.cable,
        pod_ranges: Range::union(peer.pods_as_seen().iter().map(|alias| alias.real)),
        aliases: peer.aliases.clone(),
        relays: peer.relays,
        service_ranges: peer.service_ranges.clone(),
        gateways: peer.gateways.clone(),
        views: vec![View {
            member: local.member.clone(),
            pod_ranges: peer.sees_us.pod_ranges.clone(),
            alias_ranges: peer.sees_us.alias_ranges.clone(),
            ..View::default()
        }],
        ..AdvertisementSpec::default()
    };
    Member { name: name.to_owned(), membership: membership(name, peer), advertisement }
}

fn out_of_date(name: &str) -> Verdict {
    let message = format!(
        "the broker has an older record of {name} than this cluster, as after a restore. Traffic goes \
         on. If that lasts, run `tombolo status` in {name}"
    );
    Verdict::bad("OutOfDate", message)
}

fn forgotten(name: &str, presence: Presence, own_name: &str) -> Verdict {
    let first = match presence {
        Presence::Absent => format!(
            "run `tombolo broker init --recover-from CONTEXT` with {own_name}'s context, then "
        ),
        _ => String::new(),
    };
    let message = format!(
        "the broker has forgotten {name}, whose traffic goes on. On the broker, {first}invite {name} and \
         join it again. Or run `tombolo revoke {name}`"
    );
    Verdict::bad(reason::FORGOTTEN, message)
}

#[cfg(test)]
mod tests {
    use super::{Presence::*, *};
    use crate::{admission::admit, samples::on_node};

    /// What becomes of west, held at revision 5, given what east's record and the broker say of it.
    fn outcome(recorded: Option<Presence>, presence: Presence, revision: i64) -> &'static str {
        let (local, mut before) = (
            Local {
                allowed_ranges: crate::samples::ranges("10.0.0.0/8"),
                member: "east".into(),
                pod_ranges: on_node(1).cluster.pod_ranges,
                ..Local::default()
            },
            on_node(1).peers,
        );
        before.get_mut("west").unwrap().revision = 5;
        let mut west = from_memory("west", &before["west"], &local);
        (west.advertisement.revision, west.advertisement.gateways) = (revision, Vec::new());
        let views =
            recorded.map(|on_broker| View { member: "west".into(), on_broker, ..View::default() });
        let mut listing = Listing {
            unreadable: BTreeMap::new(),
            own: Some(AdvertisementSpec { views: Vec::from_iter(views), ..Default::default() }),
            others: Vec::from_iter((presence == Joined).then_some(west)),
            invited: BTreeSet::from_iter((presence > Absent).then(|| "west".to_owned())),
        };
        let Recalled { members, kept } = listing.recall(&local, &before);
        let Some(verdict) = kept.get("west") else {
            return if members.is_empty() { "dropped" } else { "taken" };
        };

        // Nothing changes for the nodes, now or once this cluster has published its view.
        assert_eq!(admit(&local, &members, &before)["west"].peer, before["west"]);
        listing.own.as_mut().unwrap().views = listing.views(&before);
        assert_eq!(listing.recall(&local, &before).kept, kept);
        verdict.reason
    }

    #[test]
    fn a_member_that_left_or_was_revoked_is_dropped() {
        for (recorded, presence) in [(Joined, Invited), (Joined, Absent), (Invited, Absent)] {
            assert_eq!(outcome(Some(recorded), presence, 0), "dropped");
        }
    }

    #[test]
    fn a_member_that_the_broker_has_forgotten_is_kept() {
        for (recorded, presence) in [(None, Absent), (None, Invited), (Some(Absent), Invited)] {
            assert_eq!(outcome(recorded, presence, 0), "Forgotten");
        }
    }

    #[test]
    fn an_older_advertisement_does_not_replace_a_newer_one() {
        assert_eq!(
            [4, 6].map(|revision| outcome(Some(Joined), Joined, revision)),
            ["OutOfDate", "taken"]
        );
    }
}
