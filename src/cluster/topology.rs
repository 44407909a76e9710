//! Changes members' labels and selectors on the broker.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;
use kube::{Api, Client, ResourceExt, api::PostParams};
use tombolo_api::{
    broker::Membership,
    names::{is_label_value, is_qualified_name},
    selector::{InvalidSelector, Selector},
    topology::{MAX_PEERS, Peering, is_reserved},
};
use tombolo_k8s::api::bounded;

/// What to change. The rest stays.
pub struct Edit<'a> {
    pub labels: &'a [Label],
    pub selector: Option<&'a str>,
}

/// Without a value, it is to be removed.
pub type Label = (String, Option<String>);

/// Each member's peers.
pub type Peers = BTreeMap<String, BTreeSet<String>>;

impl Edit<'_> {
    pub fn is_empty(&self) -> bool {
        self.labels.is_empty() && self.selector.is_none()
    }

    /// The peers before and after it is made to `members`, who may be new. Refuses too many.
    pub fn preview(&self, all: &[Membership], members: &[&str]) -> Result<[Peers; 2]> {
        self.try_on(all.iter().map(|it| (it.name_any(), Peering::of(it))).collect(), members)
    }

    pub fn changes(&self, membership: &Membership) -> bool {
        let [old, new] = [Peering::of(membership), self.applied_to(Peering::of(membership))];
        old.labels != new.labels || old.named("").selector != new.named("").selector
    }

    /// What may be a slip in the selector or the labels, given the peers `after` the edit.
    pub fn doubts(&self, member: &str, after: &Peers) -> Vec<String> {
        let selector = self.selector.and_then(|text| text.parse::<Selector>().ok());
        let named = selector.iter().flat_map(Selector::names);
        let unknown = named.filter(|name| !after.contains_key(*name));
        let mut doubts =
            Vec::from_iter(unknown.map(|it| format!("no member is named {it} so far")));
        let is_first = after.len() == 1 && self.selector.is_none();
        if !is_first && after.get(member).is_some_and(BTreeSet::is_empty) {
            doubts.push(format!(
                "{member} has no peers so far. `tombolo status` shows each member's labels, and whom it admits"
            ));
        }
        doubts
    }

    pub async fn make(&self, client: &Client, mut membership: Membership) -> Result<Peering> {
        // Even if nothing changes: after a restore, that tells the members that it is meant.
        if !self.is_empty() {
            self.write_to(&mut membership);
            let (name, all) = (membership.name_any(), Api::all(client.clone()));
            bounded(all.replace(&name, &PostParams::default(), &membership)).await?;
        }
        Ok(Peering::of(&membership))
    }

    pub fn write_to(&self, membership: &mut Membership) {
        if !self.is_empty() {
            self.applied_to(Peering::of(membership)).write_to(membership, Timestamp::now());
        }
    }

    fn try_on(&self, mut set: BTreeMap<String, Peering>, members: &[&str]) -> Result<[Peers; 2]> {
        let before = peers(&set);
        for &member in members {
            let old = set.remove(member).unwrap_or_default();
            set.insert(member.to_owned(), self.applied_to(old));
        }
        let after = peers(&set);
        for (member, peers) in &after {
            let (had, has) = (before.get(member).map_or(0, BTreeSet::len), peers.len());
            ensure!(
                has <= MAX_PEERS.max(had),
                "{member} would have {has} peers, and the limit is {MAX_PEERS}: keep members apart with --label and --peers"
            );
        }
        Ok([before, after])
    }

    fn applied_to(&self, mut peering: Peering) -> Peering {
        for (key, value) in self.labels {
            peering.labels.remove(key);
            peering.labels.extend(value.clone().map(|value| (key.clone(), value)));
        }
        if let Some(text) = self.selector {
            peering.selector = (text.parse() != Ok(Selector::All)).then(|| text.to_owned());
        }
        peering
    }
}

pub fn peers(set: &BTreeMap<String, Peering>) -> Peers {
    let parties = Vec::from_iter(set.iter().map(|(name, peering)| (name, peering.named(name))));
    let peers_of = |party| {
        let peers = parties.iter().filter(|(_, other)| other.peers_with(party));
        peers.map(|(name, _)| (*name).clone()).collect()
    };
    parties.iter().map(|(name, party)| ((*name).clone(), peers_of(party))).collect()
}

pub fn parse_selector(text: &str) -> Result<String, InvalidSelector> {
    text.parse::<Selector>().map(|_| text.trim().to_owned())
}

pub fn parse_label(text: &str) -> Result<Label> {
    let (key, value) = match (text.trim().split_once('='), text.trim().strip_suffix('-')) {
        (Some((key, value)), _) => (key, Some(value)),
        (None, Some(key)) => (key, None),
        (None, None) => bail!("write it like env=prod, or env- to remove it"),
    };
    ensure!(
        is_qualified_name(key)
            && value.is_none_or(|value| !value.is_empty() && is_label_value(value)),
        "write it like env=prod, with 1 to 63 letters, digits, dashes, dots and underscores on each side"
    );
    ensure!(
        !is_reserved(key),
        "keys under kubernetes.io and tombolo.dev are reserved: choose another"
    );
    Ok((key.to_owned(), value.map(str::to_owned)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_that_gives_anyone_too_many_peers_is_refused() {
        let spoke = Peering { selector: Some("hub".into()), ..Peering::default() };
        let set = |spokes| {
            let spokes = (0..spokes).map(|number| (format!("spoke-{number}"), spoke.clone()));
            spokes.chain([("hub".to_owned(), Peering::default())]).collect()
        };
        let edit = |selector| Edit { labels: &[], selector: Some(selector) };
        let [_, after] = edit("hub").try_on(set(254), &["last"]).unwrap();
        assert_eq!([after["hub"].len(), after["last"].len()], [255, 1]);
        let refusal = edit("hub").try_on(set(255), &["last"]).unwrap_err().to_string();
        assert!(refusal.starts_with("hub would have 256 peers"), "{refusal}");
        // A set that is too large already can still be changed.
        edit("spoke-0").try_on(set(300), &["last"]).unwrap();
    }

    #[test]
    fn a_selector_that_names_a_stranger_or_admits_nobody_is_doubted() {
        let doubts = |others: &[&str], selector| {
            let set = others.iter().map(|name| (name.to_string(), Peering::default())).collect();
            let edit = Edit { labels: &[], selector };
            edit.doubts("qa", &edit.try_on(set, &["qa"]).unwrap()[1]).concat()
        };
        assert_eq!([doubts(&[], None), doubts(&["hub"], Some("hub"))], ["", ""]);
        assert!(doubts(&["hub"], Some("hub,nroth")).starts_with("no member is named nroth"));
        assert!(doubts(&["hub"], Some("env=shraed")).starts_with("qa has no peers so far"));
    }

    #[test]
    fn a_selector_that_is_only_written_differently_is_no_change() {
        let edit = |selector| Edit { labels: &[], selector: Some(selector) };
        let mut membership = Membership::new("qa", Default::default());
        edit("east,west").write_to(&mut membership);
        assert_eq!(["west, east", "east"].map(|it| edit(it).changes(&membership)), [false, true]);
    }

    #[test]
    fn a_label_is_set_or_removed_and_anything_else_is_refused() {
        assert_eq!(parse_label("env=prod").unwrap(), ("env".into(), Some("prod".into())));
        assert_eq!(parse_label("env-").unwrap(), ("env".into(), None));
        for text in ["env", "env=", "=prod", "env=a b", "env=prod-", "tombolo.dev/declared=true"] {
            assert!(parse_label(text).is_err(), "{text}");
        }
    }
}
