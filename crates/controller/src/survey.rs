//! Finds out a cluster's identity and ranges, and whether it may join.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use k8s_openapi::api::{
    core::v1::{ConfigMap, Namespace, Service},
    discovery::v1::EndpointSlice,
};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, PostParams},
};
use serde_json::{Value, json};
use tombolo_api::{
    Range, condition::Verdict, invitation::Invitation, local::LocalClusterSpec, settings::Settings,
    text,
};
use tombolo_daemon::api::{self, bounded};
use tombolo_plan::admission::{self, Local};

use crate::{broker::Roster, nodes::NodeFacts};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Survey {
    /// The UID of kube-system, which lasts as long as the cluster.
    pub cluster_uid: String,
    declared_pod_ranges: Vec<Range>,
    service_ranges: Vec<Range>,
    api_server: Vec<SocketAddr>,
}

const BAD_RANGE: &str = "InvalidRange";

impl Survey {
    /// Changes nothing. `namespace` is one in which the caller may create a Service.
    pub async fn take(client: &Client, namespace: &str) -> Result<Self> {
        let system = bounded(Api::<Namespace>::all(client.clone()).get("kube-system")).await?;
        let config_maps = Api::<ConfigMap>::namespaced(client.clone(), "kube-system");
        let kubeadm = bounded(config_maps.get_opt("kubeadm-config")).await?;
        let kubeadm = kubeadm.and_then(|map| map.data?.remove("ClusterConfiguration"));
        let declared = |key| kubeadm_ranges(kubeadm.as_deref().unwrap_or_default(), key);

        let mut service_ranges = service_cidrs(client).await?;
        if service_ranges.is_empty() {
            service_ranges = declared("serviceSubnet");
        }
        if service_ranges.is_empty() {
            service_ranges = range_in_refusal(client, namespace).await?;
        }
        Ok(Self {
            cluster_uid: system.uid().context("kube-system has no UID")?,
            declared_pod_ranges: declared("podSubnet"),
            service_ranges,
            api_server: api_server_endpoints(client).await?,
        })
    }

    /// The cluster as admission sees it. The settings replace what was found.
    pub fn local(
        &self,
        member: &str,
        settings: &Settings,
        nodes: &[NodeFacts],
        roster: Option<&Roster>,
    ) -> Local {
        let set_or = |set: &[Range], found: Vec<Range>| {
            let ranges = if set.is_empty() { found } else { set.to_vec() };
            Range::union(ranges.into_iter().filter(|range| range.is_ipv4()))
        };
        let of_nodes = nodes.iter().flat_map(|node| &node.pod_ranges);
        let pods = self.declared_pod_ranges.iter().chain(of_nodes).copied().collect();
        Local {
            member: member.to_owned(),
            cable: settings.network.cable,
            transit_ranges: roster.map(|r| r.membership.transit_ranges.clone()).unwrap_or_default(),
            pod_ranges: set_or(&settings.pod_ranges, pods),
            service_ranges: set_or(&settings.service_ranges, self.service_ranges.clone()),
            node_addresses: nodes.iter().flat_map(|node| node.candidates.clone()).collect(),
            api_server_addresses: self.api_server.iter().map(SocketAddr::ip).collect(),
            broker_addresses: roster.map(|r| r.broker_addresses.clone()).unwrap_or_default(),
        }
    }
}

/// Refuses an invitation for any member but the one that this cluster already is.
pub fn check_invitation(
    cluster: &LocalClusterSpec,
    invitation: &Invitation,
) -> Result<(), Verdict> {
    let (joined_as, invited_as) = (&cluster.member, &invitation.member);
    let same_set = cluster.cluster_set == invitation.cluster_set;
    if joined_as.is_empty() || (joined_as == invited_as && same_set) {
        return Ok(());
    }
    let whose = if same_set { invited_as.clone() } else { format!("{invited_as} in another set") };
    let recovery = match same_set {
        true => "",
        false => {
            ". If the broker was set up anew, run `tombolo broker init --recover-from CONTEXT` with this cluster's context, and invite again"
        }
    };
    let message = format!(
        "this cluster has joined as {joined_as}, and the invitation is for {whose}. Check the \
         context and the file; to change its name or set, run `tombolo leave` first{recovery}"
    );
    Err(Verdict::bad("WrongInvitation", message))
}

/// What must hold before a cluster advertises its ranges.
pub fn check_ranges(
    local: &Local,
    nodes: &[NodeFacts],
    roster: Option<&Roster>,
) -> Result<(), Verdict> {
    if nodes.iter().all(|node| node.pod_ranges.is_empty()) {
        let message = "no Linux node has an IPv4 spec.podCIDR, by which gateways find pods: add a \
                       node, or run the controller manager with --allocate-node-cidrs";
        return Err(Verdict::bad("NoPodRange", message));
    }
    for node in nodes {
        let covered = |range: &&Range| local.pod_ranges.iter().any(|own| own.covers(**range));
        if let Some(outside) = node.pod_ranges.iter().find(|range| !covered(range)) {
            let message = format!(
                "node {}'s pods use {outside}, which is outside the given pod ranges [{}]: \
                 correct --pod-cidr (the value podCIDRs), or leave it out",
                node.name,
                text::list(&local.pod_ranges)
            );
            return Err(Verdict::bad(BAD_RANGE, message));
        }
    }
    // A member is not to blame for the ranges of those who came after it.
    let is_news = |roster: &&Roster| {
        roster.listing.claimed().is_none_or(|own| own.pod_ranges != local.pod_ranges)
    };
    admission::check_joining(
        local,
        roster.filter(is_news).map_or(&[], |roster| &roster.listing.others),
    )
}

/// Where the API server tells its own pods to find it.
pub async fn api_server_endpoints(client: &Client) -> Result<Vec<SocketAddr>> {
    let slices = Api::<EndpointSlice>::namespaced(client.clone(), "default");
    let slice = bounded(slices.get_opt("kubernetes")).await?.unwrap_or_default();
    let port = slice.ports.iter().flatten().find_map(|port| port.port?.try_into().ok());
    let addresses = slice.endpoints.iter().flatten().flat_map(|endpoint| &endpoint.addresses);
    Ok(addresses
        .filter_map(|address| Some(SocketAddr::new(address.parse().ok()?, port?)))
        .collect())
}

async fn service_cidrs(client: &Client) -> Result<Vec<Range>> {
    for version in ["v1", "v1beta1"] {
        let kind = GroupVersionKind::gvk("networking.k8s.io", version, "ServiceCIDR");
        let resource = ApiResource::from_gvk_with_plural(&kind, "servicecidrs");
        let objects = Api::<DynamicObject>::all_with(client.clone(), &resource);
        match bounded(objects.list(&ListParams::default())).await {
            Ok(list) => {
                let cidrs =
                    list.iter().filter_map(|object| object.data["spec"]["cidrs"].as_array());
                return Ok(cidrs
                    .flatten()
                    .filter_map(|cidr| cidr.as_str()?.parse().ok())
                    .collect());
            }
            Err(error) if api::status_code(&error) == Some(404) => {}
            Err(error) => return Err(error).context("cannot list ServiceCIDRs"),
        }
    }
    Ok(Vec::new())
}

/// An API server without ServiceCIDRs names its range when it refuses a ClusterIP outside it.
async fn range_in_refusal(client: &Client, namespace: &str) -> Result<Vec<Range>> {
    let service: Service = serde_json::from_value(json!({
        "metadata": { "name": "tombolo-range-check" },
        "spec": { "clusterIP": "192.0.2.1", "ports": [{ "port": 1 }] },
    }))?;
    let dry_run = PostParams { dry_run: true, ..Default::default() };
    match bounded(Api::namespaced(client.clone(), namespace).create(&dry_run, &service)).await {
        Err(kube::Error::Api(refusal)) => {
            let range = refusal.message.split_once("The range of valid IPs is ");
            Ok(range
                .and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok())
                .into_iter()
                .collect())
        }
        Err(error) => Err(error.into()),
        Ok(_) => Ok(Vec::new()),
    }
}

fn kubeadm_ranges(configuration: &str, key: &str) -> Vec<Range> {
    let configuration: Value = serde_saphyr::from_str(configuration).unwrap_or_default();
    let ranges = configuration["networking"][key].as_str().unwrap_or_default();
    ranges.split(',').filter_map(|range| range.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubeadms_ranges_are_read_in_both_families() {
        let configuration =
            "kind: ClusterConfiguration\nnetworking:\n  podSubnet: 10.244.0.0/16, fd00::/48\n";
        assert_eq!(
            text::list(kubeadm_ranges(configuration, "podSubnet")),
            "10.244.0.0/16, fd00::/48"
        );
        assert_eq!(kubeadm_ranges(configuration, "serviceSubnet"), []);
        assert_eq!(kubeadm_ranges("{ not yaml", "podSubnet"), []);
    }
}
