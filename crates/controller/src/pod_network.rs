//! Follows which node each pod address is on, also where the CNI ignores `spec.podCIDR`.

use std::{borrow::Cow, collections::BTreeMap, net::IpAddr, sync::Arc};

use anyhow::Result;
use k8s_openapi::{ClusterResourceScope, api::core::v1::Pod};
use kube::{
    Api, Client, Resource,
    api::{ListParams, ObjectMeta},
};
use serde::{Deserialize, Deserializer, Serialize};
use tombolo_api::{Range, settings::Settings};
use tombolo_daemon::{
    Mirror, Object, OnBreak, Wakeup,
    api::{bounded, found},
};
use tombolo_plan::layout::{ByNode, Layout};

use crate::{nodes::NodeFacts, survey::Survey};

/// Pods change far more often than the layout, so they have a wakeup of their own.
#[derive(Default)]
pub struct PodNetwork {
    pub changed: Wakeup,
    pods: Option<Mirror<PodAddresses>>,
    blocks: Option<Mirror<BlockAffinity>>,
}

/// As little of a Pod as will do, since there may be very many.
#[derive(Clone, Debug, Resource, Serialize, Deserialize)]
#[resource(inherit = Pod)]
struct PodAddresses {
    #[serde(deserialize_with = "identity")]
    metadata: ObjectMeta,
    #[serde(default)]
    spec: PodSpec,
    #[serde(default)]
    status: PodStatus,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    node_name: String,
    host_network: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct PodStatus {
    phase: String,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIp>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct PodIp {
    ip: IpAddr,
}

/// Calico's record of a block that a node has taken. It is there before the block's first pod starts.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct BlockAffinity {
    #[serde(deserialize_with = "identity")]
    metadata: ObjectMeta,
    spec: BlockSpec,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct BlockSpec {
    cidr: Range,
    node: String,
    #[serde(default)]
    state: String,
}

impl PodNetwork {
    /// Starts and stops the watches.
    pub fn follow(&mut self, client: &Client, settings: &Settings, survey: &Survey) {
        self.pods =
            settings.watch_pods.then(|| kept_or_new(self.pods.take(), client, &self.changed));
        self.blocks =
            survey.cni.is_calico.then(|| kept_or_new(self.blocks.take(), client, &self.changed));
    }

    /// Nothing until the watches have loaded.
    pub fn layout(&self, nodes: &[NodeFacts]) -> Option<Layout> {
        Some(layout(nodes, &listed(self.blocks.as_ref())?, listed(self.pods.as_ref())?))
    }

    /// The layout now, without a watch.
    pub async fn read(
        client: &Client,
        settings: &Settings,
        survey: &Survey,
        nodes: &[NodeFacts],
    ) -> Result<Layout> {
        Ok(layout(
            nodes,
            &read_all(client, survey.cni.is_calico).await?,
            read_all(client, settings.watch_pods).await?,
        ))
    }
}

impl Resource for BlockAffinity {
    type DynamicType = ();
    type Scope = ClusterResourceScope;

    fn kind(_: &()) -> Cow<'_, str> {
        "BlockAffinity".into()
    }

    fn group(_: &()) -> Cow<'_, str> {
        "crd.projectcalico.org".into()
    }

    fn version(_: &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural(_: &()) -> Cow<'_, str> {
        "blockaffinities".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

fn layout(
    nodes: &[NodeFacts],
    blocks: &[Arc<BlockAffinity>],
    mut pods: Vec<Arc<PodAddresses>>,
) -> Layout {
    let own =
        |node: &NodeFacts| if blocks.is_empty() { node.pod_ranges.clone() } else { Vec::new() };
    let mut given: ByNode = nodes.iter().map(|node| (node.name.clone(), own(node))).collect();
    for BlockSpec { cidr, node, .. } in blocks
        .iter()
        .map(|block| &block.spec)
        .filter(|block| ["", "confirmed"].contains(&block.state.as_str()))
    {
        given.get_mut(node).into_iter().for_each(|ranges| ranges.push(*cidr));
    }
    pods.retain(|pod| {
        !pod.spec.host_network && !["Succeeded", "Failed"].contains(&pod.status.phase.as_str())
    });
    // An address may still be listed for the pod that had it before.
    pods.sort_by_key(|pod| {
        (pod.metadata.deletion_timestamp.is_none(), pod.metadata.creation_timestamp.clone())
    });
    let addresses = pods.iter().flat_map(|pod| {
        pod.status.pod_ips.iter().map(|address| (address.ip, pod.spec.node_name.clone()))
    });
    Layout::new(given, &addresses.collect::<BTreeMap<_, _>>())
}

fn kept_or_new<K: Object>(
    mirror: Option<Mirror<K>>,
    client: &Client,
    wakeup: &Wakeup,
) -> Mirror<K> {
    mirror.unwrap_or_else(|| Mirror::all(client, wakeup, OnBreak::Reload))
}

fn listed<K: Object>(mirror: Option<&Mirror<K>>) -> Option<Vec<Arc<K>>> {
    mirror.map_or(Some(Vec::new()), |mirror| {
        (mirror.is_loaded() || mirror.kind_is_missing()).then(|| mirror.list())
    })
}

async fn read_all<K: Object>(client: &Client, is_wanted: bool) -> Result<Vec<Arc<K>>> {
    let (mut all, mut page) = (Vec::new(), is_wanted.then(|| ListParams::default().limit(500)));
    while let Some(params) = page.take()
        && let Some(list) = found(bounded(Api::<K>::all(client.clone()).list(&params)).await)?
    {
        page = list
            .metadata
            .continue_
            .as_ref()
            .filter(|token| !token.is_empty())
            .map(|token| params.continue_token(token));
        all.extend(list.items.into_iter().map(Arc::new));
    }
    Ok(all)
}

fn identity<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    let whole = ObjectMeta::deserialize(deserializer)?;
    Ok(ObjectMeta {
        annotations: None,
        labels: None,
        managed_fields: None,
        owner_references: None,
        ..whole
    })
}
