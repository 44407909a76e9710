//! A member's index and addresses on the broker.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PostParams},
    core::DeserializeGuard,
};
use tombolo_api::{
    Range,
    broker::{Membership, MembershipSpec},
    names::{BROKER, DECLARED_LABEL, INVITED_AT_ANNOTATION, LEDGER_CONFIG_MAP},
    text,
};
use tombolo_k8s::api::{self, bounded};
use tombolo_member::addresses::{
    allocation::{self, Pools},
    ledger::Ledger,
};
use tombolo_member::peers::grant::{self, Grant};

use crate::{
    cluster::{quota, topology::Edit},
    ui::terminal::say,
};

const MAX_ALIAS_BLOCKS: usize = 16;

/// The Memberships that can be read, and why each other one cannot.
pub async fn list(client: &Client) -> kube::Result<(Vec<Membership>, BTreeMap<String, String>)> {
    let all = Api::<DeserializeGuard<Membership>>::all(client.clone());
    let (mut readable, mut unreadable) = (Vec::new(), BTreeMap::new());
    for guard in bounded(all.list(&ListParams::default())).await? {
        let name = guard.name_any();
        match guard.0 {
            Ok(membership) => readable.push(membership),
            Err(invalid) => drop(unreadable.insert(name, text::printable(&invalid.error))),
        }
    }
    Ok((readable, unreadable))
}

pub async fn exists(client: &Client, member: &str) -> Result<bool> {
    Ok(bounded(Api::<Membership>::all(client.clone()).get_metadata_opt(member)).await?.is_some())
}

pub fn unreadable(member: &str, why: &str) -> String {
    format!(
        "the Membership {member} cannot be read ({why}): correct it with `kubectl edit membership {member}`, or revoke it"
    )
}

/// An existing Membership is kept, so that a member's addresses outlive a new invitation. A new one
/// is born with its labels, so that it never has peers that it is not to have.
pub async fn find_or_create(
    client: &Client,
    member: &str,
    pinned: &[Range],
    edit: &Edit<'_>,
    pools: Pools,
) -> Result<Membership> {
    let memberships = Api::<Membership>::all(client.clone());
    loop {
        let (all, ledger) = take_stock(client).await?;
        if let Some(existing) = all.iter().find(|other| other.name_any() == member) {
            return Ok(existing.clone());
        }
        let mut membership =
            Membership::new(member, allocate(member, pinned, &all, &ledger, pools)?);
        edit.write_to(&mut membership);
        let created = match bounded(memberships.create(&PostParams::default(), &membership)).await {
            Err(error) if api::status_code(&error) == Some(409) => {
                match list(client).await?.1.get(member) {
                    Some(why) => bail!(unreadable(member, why)),
                    None => continue,
                }
            }
            created => created?,
        };
        // Of two who took one index at the same moment, at least one sees the other, and yields.
        let clashes = |other: &Membership| {
            other.name_any() != member && allocation::clash(&other.spec, &created.spec)
        };
        if !list(client).await?.0.iter().any(clashes) {
            return take_stock(client).await.map(|_| created);
        }
        bounded(memberships.delete(member, &DeleteParams::default())).await?;
        let random_byte = created.uid().and_then(|uid| u8::from_str_radix(uid.get(..2)?, 16).ok());
        tokio::time::sleep(Duration::from_millis(random_byte.unwrap_or(0).into())).await;
    }
}

pub async fn get(client: &Client, member: &str) -> Result<Membership> {
    let found = bounded(Api::all(client.clone()).get_opt(member)).await?;
    found.with_context(|| format!("another command has just removed {member}: run this again"))
}

/// Gives the members that an earlier release invited what an invitation gives today.
pub async fn bring_up_to_date(client: &Client) -> Result<()> {
    let (all, _) = api::found(list(client).await)?.unwrap_or_default();
    for member in all.iter().filter(|member| !grant::is_declared(member)) {
        // Its time of creation would change if it were restored from a file.
        if !member.annotations().contains_key(INVITED_AT_ANNOTATION) {
            stamp(client, &member.name_any(), Grant::of(member).invited_at).await?;
        }
        match quota::provide(client, &member.spec.namespace).await {
            // A recovered Membership has no namespace until it is invited.
            Err(error) if error.downcast_ref().and_then(api::status_code) == Some(404) => {}
            provided => provided?,
        }
    }
    Ok(())
}

/// `invited_at` is in Unix milliseconds.
pub async fn stamp(client: &Client, member: &str, invited_at: i64) -> Result<()> {
    let annotations = serde_json::json!({ INVITED_AT_ANNOTATION: invited_at.to_string() });
    let patch = Patch::Merge(serde_json::json!({ "metadata": { "annotations": annotations } }));
    bounded(Api::<Membership>::all(client.clone()).patch(member, &api::as_manager(), &patch))
        .await?;
    Ok(())
}

/// The next sync would undo whatever a command did to such a member.
pub async fn is_declared(client: &Client, member: &str) -> Result<bool> {
    let membership =
        bounded(Api::<Membership>::all(client.clone()).get_metadata_opt(member)).await?;
    Ok(membership.is_some_and(|membership| membership.labels().contains_key(DECLARED_LABEL)))
}

/// Refuses blocks that `member` cannot have.
pub async fn check_aliases(
    client: &Client,
    member: &str,
    blocks: &[Range],
    pools: Pools,
) -> Result<()> {
    ensure!(blocks.len() <= MAX_ALIAS_BLOCKS, "give --alias at most {MAX_ALIAS_BLOCKS} ranges");
    let (all, ledger) = take_stock(client).await?;
    for &block in blocks {
        ensure!(
            block.is_unicast(),
            "--alias {block} holds reserved addresses: choose another range"
        );
        ensure!(
            !block.overlaps(pools.transit),
            "--alias {block} overlaps the broker's transit pool {}: choose another range",
            pools.transit
        );
        let is_in_the_way = |spec: &MembershipSpec| {
            spec.alias_ranges.iter().chain(&spec.transit_ranges).any(|other| other.overlaps(block))
        };
        if let Some(other) =
            all.iter().find(|other| other.name_any() != member && is_in_the_way(&other.spec))
        {
            bail!(
                "--alias {block} overlaps {}'s addresses: choose another range",
                other.name_any()
            );
        }
        for (former, _) in
            ledger.resting().filter(|(former, spec)| *former != member && is_in_the_way(spec))
        {
            say(&format!(
                "warning: {block} was {former}'s less than a day ago, and caches or firewall rules may still mean that cluster"
            ));
        }
    }
    Ok(())
}

/// Gives the member these alias blocks, beside its own if it `adds`. Returns all that it then has.
pub async fn pin(
    client: &Client,
    mut membership: Membership,
    blocks: &[Range],
    adds: bool,
) -> Result<Vec<Range>> {
    let held = &membership.spec.alias_ranges;
    let wanted = if adds {
        Range::union(held.iter().chain(blocks).copied())
    } else {
        allocation::pin(held, blocks)
    };
    if wanted != *held {
        membership.spec.alias_ranges.clone_from(&wanted);
        bounded(Api::<Membership>::all(client.clone()).replace(
            &membership.name_any(),
            &PostParams::default(),
            &membership,
        ))
        .await?;
        take_stock(client).await?;
    }
    Ok(wanted)
}

/// Lists the Memberships, and brings the broker's ledger up to date with them.
pub async fn take_stock(client: &Client) -> Result<(Vec<Membership>, Ledger)> {
    let maps = Api::<ConfigMap>::namespaced(client.clone(), BROKER);
    loop {
        let mut map = bounded(maps.get_opt(LEDGER_CONFIG_MAP)).await?.unwrap_or_default();
        let (all, unreadable) = list(client).await?;
        let entries = map
            .data
            .iter()
            .flatten()
            .filter_map(|(name, json)| Some((name.clone(), serde_json::from_str(json).ok()?)));
        let mut ledger = Ledger(entries.collect());
        // The addresses of one that cannot be read stay in use.
        let known = unreadable
            .into_keys()
            .filter_map(|name| Some((name.clone(), ledger.0.get(&name)?.membership.clone())));
        let (known, now) = (Vec::from_iter(known), Timestamp::now().as_second());
        ledger.update(
            all.iter().map(|member| (member.name_any(), member.spec.clone())).chain(known),
            now,
        );
        let data = ledger
            .0
            .iter()
            .map(|(name, entry)| Ok((name.clone(), serde_json::to_string(entry)?)))
            .collect::<Result<_>>()?;
        if map.data.replace(data).unwrap_or_default() == map.data.clone().unwrap_or_default() {
            return Ok((all, ledger));
        }
        let written = match map.metadata.name.replace(LEDGER_CONFIG_MAP.into()) {
            Some(name) => bounded(maps.replace(&name, &PostParams::default(), &map)).await,
            None => bounded(maps.create(&PostParams::default(), &map)).await,
        };
        match written {
            Err(error) if api::status_code(&error) == Some(409) => {}
            written => {
                return written.map(|_| (all, ledger)).context("cannot write the broker's ledger");
            }
        }
    }
}

/// A name that comes back while its addresses rest gets them again.
fn allocate(
    member: &str,
    pinned: &[Range],
    all: &[Membership],
    ledger: &Ledger,
    pools: Pools,
) -> Result<MembershipSpec> {
    let in_use = ledger.0.values().filter(|entry| entry.freed_at.is_none());
    let mut taken = Vec::from_iter(in_use.map(|entry| entry.membership.clone()));
    let (own, resting): (Vec<_>, Vec<_>) = ledger.resting().partition(|(name, _)| *name == member);
    // A changed pool is a way to give a member other addresses.
    let is_usable = |spec: &MembershipSpec| {
        spec.transit_ranges.iter().all(|range| pools.transit.covers(*range))
            && !taken.iter().any(|other| allocation::clash(other, spec))
    };
    if let Some((_, spec)) = own.into_iter().find(|(_, spec)| is_usable(spec)) {
        return Ok(spec.clone());
    }
    taken.extend(resting.iter().map(|(_, spec)| (*spec).clone()));
    allocation::membership(member, pinned, &taken, pools).with_context(|| {
        let names = Vec::from_iter(resting.iter().map(|(name, _)| name));
        let rest = match names.is_empty() {
            true => String::new(),
            false => format!(". The addresses of {} rest for a day after it was revoked; to end that, delete its key from the ConfigMap {LEDGER_CONFIG_MAP}", text::short_list(&names)),
        };
        format!(
            "the broker's pools have no room for {member} beside {} members: widen them with `tombolo broker init --alias-pool` and `--transit-pool`, or give --alias a range of your own{rest}",
            all.len()
        )
    })
}
