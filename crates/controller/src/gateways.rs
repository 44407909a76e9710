//! Which nodes are gateways, in which slots, and with which keys.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use kube::ResourceExt;
use serde_json::json;
use tokio::time::Instant;
use tombolo_api::{
    SLOTS,
    condition::{GATEWAYS_ASSIGNED, KEYS_CURRENT, Verdict},
    local::{GatewayNode, GatewayNodeSpec, LocalClusterSpec, LocalGateway, TunnelState},
    names::{CHOSEN_ANNOTATION, GATEWAY_LABEL},
    settings::GatewaySettings,
    text,
};
use tombolo_daemon::api;
use tombolo_plan::{
    allocation,
    choice::{self, Label},
    layout::Layout,
    rotation,
    vigil::{Fitness, Vigil},
};

use crate::{
    nodes::NodeFacts,
    objects::{Objects, sync},
};

pub struct Gateways {
    vigil: Vigil,
    started: Instant,
}

impl Gateways {
    pub fn new() -> Self {
        Self { vigil: Vigil::default(), started: Instant::now() }
    }

    /// Addresses the nodes, lists the gateways in `cluster`, and returns a member's conditions.
    pub async fn assign(
        &mut self,
        objects: &Objects,
        cluster: &mut LocalClusterSpec,
        settings: &GatewaySettings,
        (nodes, layout): (&[NodeFacts], &Layout),
        broker_answers: bool,
    ) -> Result<Vec<(&'static str, Verdict)>> {
        let reports = objects
            .gateways
            .list()
            .into_iter()
            .map(|gateway| (gateway.name_any(), gateway.status.clone().unwrap_or_default()));
        let patience = Duration::from_secs(settings.replace_after_seconds.into());
        self.vigil.observe(reports.collect(), patience, broker_answers, self.started.elapsed());
        if cluster.member.is_empty() {
            return self
                .give_slots(objects, cluster, settings, nodes, layout)
                .await
                .map(|()| Vec::new());
        }
        let mut nodes = nodes.to_vec();
        let refusal = label(objects, &mut nodes, settings, &self.vigil).await?;
        self.give_slots(objects, cluster, settings, &nodes, layout).await?;
        note_path_mtus(objects, cluster);
        let keys = rotation::advance(
            &mut cluster.gateways,
            settings.key_generation,
            &self.vigil,
            broker_answers,
        );
        Ok(vec![
            (GATEWAYS_ASSIGNED, refusal.unwrap_or_else(|| verdict(cluster, settings))),
            (KEYS_CURRENT, keys),
        ])
    }

    pub fn members_reached(&self, objects: &Objects) -> BTreeSet<String> {
        self.vigil.members_reached(|name| objects.node(name).is_some_and(|node| node.ready))
    }

    /// When time alone may change something.
    pub fn next_change(&self) -> Option<Instant> {
        self.vigil.pause().map(|pause| Instant::now() + pause)
    }

    async fn give_slots(
        &mut self,
        objects: &Objects,
        cluster: &mut LocalClusterSpec,
        settings: &GatewaySettings,
        all_nodes: &[NodeFacts],
        layout: &Layout,
    ) -> Result<()> {
        let mut addressed = objects.address_nodes(cluster, all_nodes, layout).await?;
        let is_labelled = |label| matches!(label, Label::Chosen | Label::Gateway);
        let mut nodes = Vec::from_iter(all_nodes);
        nodes.retain(|node| {
            addressed.contains_key(&node.name)
                && self.vigil.is_on_duty(&node.name, is_labelled(node.as_gateway.label))
        });
        let slot_of = |name| objects.gateways.get(name)?.spec.slot;
        let held: BTreeMap<_, _> =
            nodes.iter().map(|node| (node.name.as_str(), slot_of(&node.name))).collect();
        // Of two nodes with one pin, a gateway comes before another node, and then the first by name.
        let claimants = all_nodes.iter().rev().chain(nodes.iter().rev().copied());
        let pins =
            claimants.filter_map(|node| Some((node.pinned_slot?, node.name.as_str()))).collect();
        let slots =
            allocation::slots(&held, &pins, |name| self.vigil.fitness(name) == Fitness::Dead);

        let before = std::mem::take(&mut cluster.gateways);
        for node in &nodes {
            let Some((&slot, transit)) =
                slots.get(node.name.as_str()).zip(addressed.remove(&node.name))
            else {
                continue;
            };
            let old = before.iter().find(|gateway| gateway.node == node.name);
            cluster.gateways.push(LocalGateway {
                slot,
                node: node.name.clone(),
                address: node.address,
                transit_addresses: transit.transit_addresses,
                draining: node.cordoned || !is_labelled(node.as_gateway.label),
                key_generation: old.map_or(settings.key_generation, |old| old.key_generation),
            });
        }
        cluster.gateways.sort_by_key(|gateway| gateway.slot);
        let specs = held
            .keys()
            .map(|&name| (name.to_owned(), GatewayNodeSpec { slot: slots.get(name).copied() }));
        sync(&objects.gateways, specs.collect(), GatewayNode::new).await
    }
}

/// Gives Tombolo's gateway label to the nodes that `choice` leads to, and to no others.
/// Without the right to, it says what the user must do. `nodes` follow the labels.
pub async fn label(
    objects: &Objects,
    nodes: &mut [NodeFacts],
    choice: &GatewaySettings,
    vigil: &Vigil,
) -> Result<Option<Verdict>> {
    let candidates: Vec<_> = nodes
        .iter()
        .map(|n| choice::Candidate {
            fitness: vigil.fitness(&n.name),
            reaches: vigil.members_via(&n.name),
            ..n.as_gateway.clone()
        })
        .collect();
    let chosen = choice::chosen(&candidates, choice);
    for (candidate, facts) in candidates.iter().zip(nodes) {
        let Some(node) = objects.nodes.get(&candidate.name) else { continue };
        let marked = node.annotations().contains_key(CHOSEN_ANNOTATION);
        let (label, mark) = match (chosen.contains(candidate.name.as_str()), candidate.label) {
            (true, Label::Chosen) => continue,
            (true, _) => (json!({ GATEWAY_LABEL: "true" }), Some("true")),
            (false, Label::Chosen) => (json!({ GATEWAY_LABEL: null }), None),
            (false, _) if marked => (json!({}), None),
            (false, _) => continue,
        };

        let metadata = json!({ "labels": label, "annotations": { CHOSEN_ANNOTATION: mark } });
        match objects.nodes.patch_metadata(&node, metadata).await {
            Err(error) if error.downcast_ref().and_then(api::status_code) == Some(403) => {
                let name = &candidate.name;
                let cure = format!(
                    "the controller may not change {name}'s gateway label: run `kubectl annotate node \
                     {name} {CHOSEN_ANNOTATION}-`, and set or remove the label yourself"
                );
                return Ok(Some(Verdict::bad("Forbidden", cure)));
            }
            patched => NodeFacts::of(&*patched?).into_iter().for_each(|patched| *facts = patched),
        }
        let no_longer = mark.map_or("no longer ", |_| "");
        tracing::info!("{} is {no_longer}chosen as a gateway", candidate.name);
    }
    Ok(None)
}

/// Workers learn by this what the gateways have measured. A figure stays while no tunnel is up.
fn note_path_mtus(objects: &Objects, cluster: &mut LocalClusterSpec) {
    let reports: Vec<_> =
        cluster.gateways.iter().filter_map(|gateway| objects.gateways.get(&gateway.node)).collect();
    let tunnels = reports
        .iter()
        .filter_map(|report| report.status.as_ref())
        .flat_map(|status| &status.tunnels);
    let mut least: BTreeMap<&String, (bool, u32)> = BTreeMap::new();
    for tunnel in tunnels.filter(|tunnel| tunnel.state == TunnelState::Up) {
        // A relayed tunnel counts only where none is direct.
        let Some(figure) = tunnel.mtu.map(|mtu| (tunnel.relay.is_some(), mtu)) else { continue };
        least
            .entry(&tunnel.member)
            .and_modify(|least| *least = figure.min(*least))
            .or_insert(figure);
    }
    cluster.path_mtus.extend(least.into_iter().map(|(member, (_, mtu))| (member.clone(), mtu)));
    cluster.path_mtus.retain(|member, _| objects.peers.get(member).is_some());
}

/// Says what is wrong with the gateways, if anything.
fn verdict(cluster: &LocalClusterSpec, choice: &GatewaySettings) -> Verdict {
    let has_slot = |name: &&String| cluster.gateways.iter().any(|gateway| gateway.node == **name);
    let missing: Vec<&String> = choice.nodes.iter().filter(|name| !has_slot(name)).collect();
    if cluster.gateways.is_empty() && missing.is_empty() {
        let cure =
            format!("no node is a gateway: run `kubectl label node NAME {GATEWAY_LABEL}=true`");
        Verdict::bad("NoGateway", cure)
    } else if !missing.is_empty() && cluster.gateways.len() < SLOTS.into() {
        let message = format!(
            "{} cannot be a gateway: there is no such node, or its label {GATEWAY_LABEL} rules it \
             out. Correct the value gateway.nodes",
            text::short_list(&missing)
        );
        Verdict::bad("UnknownNode", message)
    } else {
        Verdict::good("Assigned", "")
    }
}
