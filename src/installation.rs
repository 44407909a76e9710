//! Reads what is installed in a member cluster. Anything may be missing, the CRDs too.

use anyhow::Result;
use k8s_openapi::{
    api::core::v1::ConfigMap,
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{Api, Client, CustomResourceExt, api::ListParams, core::NamespaceResourceScope};
use tombolo_api::{
    local::{GatewayNode, LocalCluster, PeerCluster, TransitNode},
    names,
};
use tombolo_daemon::{
    Object,
    api::{self, bounded, found},
};

/// Tombolo's own objects at about one moment.
pub struct Snapshot {
    pub cluster: LocalCluster,
    pub peers: Vec<PeerCluster>,
    pub gateways: Vec<GatewayNode>,
    pub nodes: Vec<TransitNode>,
}

/// Selects the daemons' pods and their workloads.
pub const POD_SELECTOR: &str =
    "app.kubernetes.io/name=tombolo,app.kubernetes.io/component!=leave-hook";

impl Snapshot {
    pub async fn take(client: &Client) -> Result<Option<Self>> {
        let (cluster, peers, gateways, nodes) = tokio::try_join!(
            cluster(client),
            list(client, ""),
            list(client, ""),
            list(client, "")
        )?;
        Ok(cluster.map(|cluster| Self { cluster, peers, gateways, nodes }))
    }
}

pub async fn cluster(client: &Client) -> Result<Option<LocalCluster>> {
    found(bounded(api::ours(client).get(names::LOCAL_CLUSTER)).await)
}

pub async fn settings_map(client: &Client) -> Result<Option<ConfigMap>> {
    found(bounded(api::ours(client).get(names::SETTINGS_CONFIG_MAP)).await)
}

/// Whoever first ran `helm install` chose the name, and the CRD of `K`, which stays, is tied to it.
pub async fn release_name<K: CustomResourceExt>(client: &Client, default: &str) -> Result<String> {
    let crds = Api::<CustomResourceDefinition>::all(client.clone());
    let crd = bounded(crds.get_metadata_opt(K::crd_name())).await?;
    let name = crd.and_then(|crd| crd.metadata.annotations?.remove("meta.helm.sh/release-name"));
    Ok(name.unwrap_or_else(|| default.to_owned()))
}

pub async fn list<K>(client: &Client, labels: &str) -> Result<Vec<K>>
where
    K: Object<Scope = NamespaceResourceScope>,
{
    let list =
        found(bounded(api::ours::<K>(client).list(&ListParams::default().labels(labels))).await)?;
    Ok(list.map(|list| list.items).unwrap_or_default())
}
