//! The local objects that the leader reads and writes.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Secret};
use kube::{
    Client, ResourceExt,
    core::object::{HasSpec, HasStatus},
};
use serde_json::json;
use tombolo_api::{
    SLOTS,
    broker::{Candidate, Gateway, Lane},
    condition::{self, RANGES_ACCEPTED, ROUTED, Verdict},
    local::{
        Conditions, GatewayNode, GatewayNodeSpec, LocalCluster, LocalClusterSpec, LocalGateway,
        PeerCluster, PeerClusterSpec, TransitNode, TransitNodeSpec,
    },
    names::{self, CHOSEN_ANNOTATION, GATEWAY_LABEL},
    settings::GatewayChoice,
    text,
};
use tombolo_daemon::{Mirror, Object, Wakeup, api};
use tombolo_plan::{
    admission::Admission,
    allocation,
    choice::{self, Label},
    ipv4,
};

use crate::nodes::NodeFacts;

pub struct Objects {
    pub settings: Mirror<ConfigMap>,
    pub invitation: Mirror<Secret>,
    pub credential: Mirror<Secret>,
    pub cluster: Mirror<LocalCluster>,
    pub peers: Mirror<PeerCluster>,
    pub transit_nodes: Mirror<TransitNode>,
    pub gateways: Mirror<GatewayNode>,
    nodes: Mirror<Node>,
}

impl Objects {
    pub fn watch(client: &Client, wakeup: &Wakeup) -> Self {
        Self {
            settings: Mirror::ours(client, Some(names::SETTINGS_CONFIG_MAP), wakeup),
            invitation: Mirror::ours(client, Some(names::INVITATION_SECRET), wakeup),
            credential: Mirror::ours(client, Some(names::CREDENTIAL_SECRET), wakeup),
            cluster: Mirror::ours(client, Some(names::LOCAL_CLUSTER), wakeup),
            peers: Mirror::ours(client, None, wakeup),
            transit_nodes: Mirror::ours(client, None, wakeup),
            gateways: Mirror::ours(client, None, wakeup),
            nodes: Mirror::all(client, wakeup),
        }
    }

    pub fn are_loaded(&self) -> bool {
        self.settings.is_loaded()
            && self.invitation.is_loaded()
            && self.credential.is_loaded()
            && self.cluster.is_loaded()
            && self.peers.is_loaded()
            && self.transit_nodes.is_loaded()
            && self.gateways.is_loaded()
            && self.nodes.is_loaded()
    }

    pub fn node(&self, name: &str) -> Option<NodeFacts> {
        NodeFacts::of(&*self.nodes.get(name)?)
    }

    pub fn node_facts(&self) -> Vec<NodeFacts> {
        self.nodes.list().iter().filter_map(|node| NodeFacts::of(node)).collect()
    }

    /// Gives Tombolo's gateway label to the nodes that `choice` leads to, and to no others.
    /// Without the right to, it says what the user must do.
    pub async fn label_gateways(&self, choice: &GatewayChoice) -> Result<Option<Verdict>> {
        let candidates: Vec<_> = self.node_facts().into_iter().map(|n| n.as_gateway).collect();
        let chosen = choice::chosen(&candidates, choice);
        for candidate in &candidates {
            let Some(node) = self.nodes.get(&candidate.name) else { continue };
            let marked = node.annotations().contains_key(CHOSEN_ANNOTATION);
            let (label, mark) = match (chosen.contains(candidate.name.as_str()), candidate.label) {
                (true, Label::Chosen) => continue,
                (true, _) => (json!({ GATEWAY_LABEL: "true" }), Some("true")),
                (false, Label::Chosen) => (json!({ GATEWAY_LABEL: null }), None),
                (false, _) if marked => (json!({}), None),
                (false, _) => continue,
            };
            tracing::info!(
                "{} is {}chosen as a gateway",
                candidate.name,
                mark.map_or("no longer ", |_| "")
            );
            let metadata = json!({ "labels": label, "annotations": { CHOSEN_ANNOTATION: mark } });
            match self.nodes.patch_metadata(&node, metadata).await {
                Err(error) if error.downcast_ref().and_then(api::status_code) == Some(403) => {
                    let name = &candidate.name;
                    let cure = format!(
                        "the controller may not change {name}'s gateway label: run `kubectl annotate node \
                         {name} {CHOSEN_ANNOTATION}-`, and set or remove the label yourself"
                    );
                    return Ok(Some(Verdict::bad("Forbidden", cure)));
                }
                patched => patched?,
            };
        }
        Ok(None)
    }

    /// Gives each node an address and each gateway a slot, and lists the gateways in `cluster`.
    pub async fn allocate(&self, cluster: &mut LocalClusterSpec) -> Result<()> {
        let range = cluster.transit_ranges.iter().find(|range| range.is_ipv4());
        let nodes = self.node_facts();
        let address_of = |name| ipv4(&self.transit_nodes.get(name)?.spec.transit_addresses);
        let held = nodes.iter().map(|node| (node.name.as_str(), address_of(&node.name))).collect();
        let addresses = range.map(|r| allocation::transit_addresses(*r, &held)).unwrap_or_default();

        let labelled =
            |node: &&NodeFacts| matches!(node.as_gateway.label, Label::Chosen | Label::Gateway);
        let gateways =
            nodes.iter().filter(labelled).filter(|n| addresses.contains_key(n.name.as_str()));
        let slot_of = |name| self.gateways.get(name)?.spec.slot;
        let held: BTreeMap<_, _> = gateways.map(|n| (n.name.as_str(), slot_of(&n.name))).collect();
        let slots = allocation::slots(&held);

        let mut transit_nodes = BTreeMap::new();
        cluster.gateways.clear();
        for NodeFacts { name, address, pod_ranges, cordoned, .. } in &nodes {
            let Some(&transit) = addresses.get(name.as_str()) else { continue };
            let (address, transit_addresses) = (*address, vec![transit]);
            if let Some(&slot) = slots.get(name.as_str()) {
                let transit_addresses = transit_addresses.clone();
                cluster.gateways.push(LocalGateway {
                    slot,
                    node: name.clone(),
                    address,
                    transit_addresses,
                    draining: *cordoned,
                });
            }
            let spec =
                TransitNodeSpec { address, transit_addresses, pod_ranges: pod_ranges.clone() };
            transit_nodes.insert(name.clone(), spec);
        }
        cluster.gateways.sort_by_key(|gateway| gateway.slot);
        let gateways = held
            .keys()
            .map(|&name| (name.to_owned(), GatewayNodeSpec { slot: slots.get(name).copied() }));
        sync(&self.transit_nodes, transit_nodes, TransitNode::new).await?;
        sync(&self.gateways, gateways.collect(), GatewayNode::new).await
    }

    /// The gateways that have made their keys, as other clusters need to know them.
    pub fn advertised_gateways(&self, cluster: &LocalClusterSpec) -> Vec<Gateway> {
        let advertise = |gateway: &LocalGateway| {
            let node = self.node(&gateway.node)?;
            let keys = self.gateways.get(&gateway.node)?.status.as_ref()?.public_keys.clone();
            let lanes = (0..SLOTS).zip(keys).map(|(slot, public_key)| {
                let port = cluster.network.lane_port(slot);
                let candidates = node.candidates.iter().map(|&address| Candidate { address, port });
                Lane { slot, public_key, port, candidates: candidates.collect() }
            });
            Some(Gateway {
                slot: gateway.slot,
                node: gateway.node.clone(),
                transit_addresses: gateway.transit_addresses.clone(),
                lanes: Some(lanes.collect::<Vec<_>>()).filter(|lanes| !lanes.is_empty())?,
            })
        };
        cluster.gateways.iter().filter_map(advertise).collect()
    }

    pub fn peer_specs(&self) -> BTreeMap<String, PeerClusterSpec> {
        self.peers.list().iter().map(|peer| (peer.name_any(), peer.spec.clone())).collect()
    }

    pub async fn save_peers(&self, admitted: BTreeMap<String, Admission>) -> Result<()> {
        let specs = admitted.iter().map(|(name, admission)| (name.clone(), admission.peer.clone()));
        sync(&self.peers, specs.collect(), PeerCluster::new).await?;
        for (name, Admission { routed, ranges, .. }) in admitted {
            if let Some(peer) = self.peers.get(&name) {
                set_conditions(&self.peers, &peer, &[(ROUTED, routed), (RANGES_ACCEPTED, ranges)])
                    .await?;
            }
        }
        Ok(())
    }

    pub async fn save_cluster(&self, spec: LocalClusterSpec) -> Result<Arc<LocalCluster>> {
        self.cluster
            .save_spec(names::NAMESPACE, names::LOCAL_CLUSTER, spec, LocalCluster::new)
            .await
    }
}

/// Says what is wrong with the gateways, if anything.
pub fn gateway_verdict(cluster: &LocalClusterSpec, choice: &GatewayChoice) -> Verdict {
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

/// Makes the objects of one kind exactly those `wanted`.
pub async fn sync<K>(
    mirror: &Mirror<K>,
    wanted: BTreeMap<String, K::Spec>,
    new: fn(&str, K::Spec) -> K,
) -> Result<()>
where
    K: Object + HasSpec<Spec: PartialEq>,
{
    mirror.sync_specs(names::NAMESPACE, mirror.list(), wanted, new).await
}

pub async fn set_conditions<K>(
    mirror: &Mirror<K>,
    object: &K,
    verdicts: &[(&str, Verdict)],
) -> Result<()>
where
    K: Object + HasStatus<Status = Conditions>,
{
    let old = object.status().map_or(&[][..], |status| &status.conditions);
    let conditions = condition::updated(old, verdicts, Timestamp::now());
    if conditions != old {
        mirror.save_status(object, Conditions { conditions }).await?;
    }
    Ok(())
}
