//! Everything that can be known to be wrong before the cluster is changed.

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, Client, ResourceExt, api::ListParams};
use tombolo_api::{
    condition::reason, invitation::Invitation, names::GATEWAY_LABEL, settings::Settings, text,
};
use tombolo_controller::{
    broker::{Credential, Session, check_expiry},
    nodes::NodeFacts,
    survey::{self, Survey},
};
use tombolo_daemon::api::bounded;
use tombolo_plan::{admission::Local, choice::Label};

use crate::{installation, terminal::say};

/// Most are the controller's own checks, so `helm install` is held to the same rules.
pub async fn run(
    client: &Client,
    invitation: &Invitation,
    settings: &Settings,
    skip_broker: bool,
) -> Result<Local> {
    if let Some(cluster) =
        installation::cluster(client).await?.filter(|cluster| !cluster.spec.leaving)
    {
        survey::check_invitation(&cluster.spec, invitation)?;
    }
    let survey =
        Survey::take(client, "default").await.context("cannot find the cluster's ranges")?;
    let nodes = Api::<Node>::all(client.clone()).list(&ListParams::default()).await?;
    let nodes: Vec<NodeFacts> = nodes.iter().filter_map(NodeFacts::of).collect();
    check_gateways(&settings.gateway.nodes, &nodes)?;

    let credential = Credential::load(client, invitation).await?;
    if credential.is_none() {
        check_expiry(invitation)?;
    }
    let mut roster = None;
    if !skip_broker {
        let session =
            Session::open(invitation, credential.as_ref()).await.map_err(
                |problem| match problem.reason {
                    reason::BROKER_UNREACHABLE => anyhow!(
                        "{problem}. If only this machine cannot reach it, give --skip-broker-check"
                    ),
                    _ => problem.into(),
                },
            )?;
        roster = Some(session.roster(&survey.cluster_uid)?);
    }
    let local = survey.local(&invitation.member, settings, &nodes, roster.as_ref());
    survey::check_ranges(&local, &nodes, roster.as_ref())?;
    check_pod_addresses(client, &nodes).await?;
    let others = roster.iter().flat_map(|roster| &roster.listing.others);
    let unlike: Vec<&String> =
        others.filter(|m| m.advertisement.cable != local.cable).map(|m| &m.name).collect();
    if !unlike.is_empty() {
        say(&format!(
            "warning: no traffic will pass to {}, whose cable is not {}",
            text::short_list(&unlike),
            local.cable
        ));
    }
    Ok(local)
}

fn check_gateways(wanted: &[String], nodes: &[NodeFacts]) -> Result<()> {
    for name in wanted {
        let Some(node) = nodes.iter().find(|node| node.name == *name) else {
            let names: Vec<&String> = nodes.iter().map(|node| &node.name).collect();
            bail!(
                "there is no node {name:?} to make a gateway: choose from {}",
                text::short_list(&names)
            );
        };
        ensure!(
            node.as_gateway.label != Label::Never,
            "node {name}'s label {GATEWAY_LABEL} rules it out as a gateway: remove the label, or choose another"
        );
    }
    Ok(())
}

/// Some CNIs ignore `spec.podCIDR`. A sample of pods shows it.
async fn check_pod_addresses(client: &Client, nodes: &[NodeFacts]) -> Result<()> {
    let sample = ListParams::default().fields("status.phase=Running").limit(200);
    for pod in bounded(Api::<Pod>::all(client.clone()).list(&sample)).await? {
        let Some(spec) = pod.spec.as_ref().filter(|spec| spec.host_network != Some(true)) else {
            continue;
        };
        let node = nodes.iter().find(|node| spec.node_name.as_ref() == Some(&node.name));
        let address = pod.status.as_ref().and_then(|status| status.pod_ip.as_ref()?.parse().ok());
        if let Some((node, address)) = node.zip(address.filter(std::net::IpAddr::is_ipv4)) {
            ensure!(
                node.pod_ranges.iter().any(|range| range.contains(address)),
                "pod {} has the address {address}, outside its node's spec.podCIDR [{}]. Gateways find \
                 pods by that range: set the CNI to take addresses from it",
                pod.name_any(),
                text::list(&node.pod_ranges)
            );
        }
    }
    Ok(())
}
