//! Takes the cluster out of the set, and says how far that has come.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{Resource, ResourceExt};
use serde_json::json;
use tombolo_api::{
    condition::{self, JOINED, LEFT, READY, Verdict, reason},
    local::{Conditions, GatewayNode, LocalClusterSpec, TransitNode},
    settings::GatewayChoice,
    text,
};
use tombolo_daemon::{Mirror, Object};

use crate::{
    broker::{Intent, Link},
    objects::{Objects, set_conditions, sync},
};

pub async fn step(
    objects: &Objects,
    cluster: LocalClusterSpec,
    link: Option<&Link>,
    settings: &ConfigMap,
) -> Result<()> {
    let was_member = !cluster.member.is_empty();
    let on_broker = link.and_then(withdraw).filter(|_| was_member);
    let cluster = objects.save_cluster(LocalClusterSpec { leaving: true, ..cluster }).await?;
    if condition::holds(Conditions::of(&cluster.status), LEFT) {
        return set_owner(objects, settings.owner_ref(&())).await;
    }
    objects.label_gateways(&GatewayChoice { nodes: Vec::new(), count: 0 }).await?;
    objects.save_peers(BTreeMap::new()).await?;
    sync(&objects.gateways, BTreeMap::new(), GatewayNode::new).await?;

    let (busy, unreachable) = unclean_nodes(objects);
    let left = if let Some(problem) = on_broker {
        problem
    } else if !busy.is_empty() {
        Verdict::bad(
            "CleaningNodes",
            format!("waiting for the route agent on {}", text::short_list(&busy)),
        )
    } else {
        sync(&objects.transit_nodes, BTreeMap::new(), TransitNode::new).await?;
        let note = format!(
            "not ready, and so not cleaned: {}. Reboot them, or run `tombolo scrub` on each",
            text::list(&unreachable)
        );
        Verdict::good(reason::LEFT, if unreachable.is_empty() { String::new() } else { note })
    };
    set_owner(objects, settings.owner_ref(&())).await?;
    let joined = Verdict::bad(reason::LEFT, "this cluster is leaving, or has left");
    match objects.cluster.get(&cluster.name_any()) {
        Some(cluster) => {
            set_conditions(&objects.cluster, &cluster, &[(JOINED, joined), (LEFT, left)]).await
        }
        None => Ok(()),
    }
}

/// What Helm did not make goes with the release only after a leave, so that deleting the
/// release's objects by accident does not end the membership.
pub async fn set_owner(objects: &Objects, owner: Option<OwnerReference>) -> Result<()> {
    own(&objects.cluster, owner.as_slice()).await?;
    own(&objects.credential, owner.as_slice()).await
}

async fn own<K: Object>(mirror: &Mirror<K>, owners: &[OwnerReference]) -> Result<()> {
    for object in mirror.list().iter().filter(|object| object.owner_references() != owners) {
        mirror.patch_metadata(object, json!({ "ownerReferences": owners })).await?;
    }
    Ok(())
}

/// Says why the broker may still list this cluster.
fn withdraw(link: &Link) -> Option<Verdict> {
    link.intend(Intent::Withdraw);
    let no_longer_ours = [reason::REJECTED, reason::NAME_TAKEN, reason::INVITATION_EXPIRED];
    match link.roster() {
        Ok(roster) => roster.own.map(|_| Verdict::bad("Withdrawing", "telling the broker")),
        Err(problem) => Some(problem).filter(|problem| !no_longer_ours.contains(&problem.reason)),
    }
}

/// The nodes that are still cleaning, and those that cannot. An agent that never reported has
/// made nothing.
fn unclean_nodes(objects: &Objects) -> (Vec<String>, Vec<String>) {
    let nodes = objects.node_facts();
    let transit_nodes = objects.transit_nodes.list();
    let unclean = transit_nodes.iter().filter(|node| {
        condition::find(Conditions::of(&node.status), READY)
            .is_some_and(|c| c.reason != reason::LEFT)
    });
    let is_ready = |name: &String| nodes.iter().any(|node| node.name == *name && node.ready);
    unclean.map(|node| node.name_any()).partition(is_ready)
}
