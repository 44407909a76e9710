//! What Tombolo reads from a Node.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tombolo_api::{
    Range,
    names::{CHOSEN_ANNOTATION, GATEWAY_LABEL, PUBLIC_ADDRESS_ANNOTATION},
};
use tombolo_plan::choice::{Candidate, Label};

#[derive(Clone, Debug)]
pub struct NodeFacts {
    pub name: String,
    /// Where the cluster's other nodes reach it.
    pub address: IpAddr,
    /// Where other clusters may reach it, best first.
    pub candidates: Vec<IpAddr>,
    pub pod_ranges: Vec<Range>,
    pub ready: bool,
    pub cordoned: bool,
    pub as_gateway: Candidate,
}

impl NodeFacts {
    /// Nothing for a node that cannot run Tombolo: not Linux, or without an IPv4 address.
    pub fn of(node: &Node) -> Option<Self> {
        let (labels, annotations) = (node.labels(), node.annotations());
        if labels.get("kubernetes.io/os").is_some_and(|os| os != "linux") {
            return None;
        }
        let (spec, status) = (node.spec.as_ref()?, node.status.as_ref()?);
        let ipv4 = |text: &String| text.trim().parse().ok().filter(IpAddr::is_ipv4);
        let address_of = |kind: &str| {
            let addresses = status.addresses.iter().flatten().filter(|a| a.type_ == kind);
            addresses.filter_map(|address| ipv4(&address.address)).next()
        };
        let (internal, external) = (address_of("InternalIP"), address_of("ExternalIP"));
        let annotated = annotations.get(PUBLIC_ADDRESS_ANNOTATION).and_then(ipv4);
        let mut candidates = Vec::new();
        for candidate in [annotated, internal, external].into_iter().flatten() {
            if !candidates.contains(&candidate) {
                candidates.push(candidate);
            }
        }
        let pod_ranges = spec.pod_cidrs.iter().flatten().filter_map(|r| r.parse::<Range>().ok());
        let ready =
            status.conditions.iter().flatten().any(|c| c.type_ == "Ready" && c.status == "True");
        let cordoned = spec.unschedulable == Some(true);
        let as_gateway = Candidate {
            name: node.name_any(),
            label: match labels.get(GATEWAY_LABEL).map(String::as_str) {
                None => Label::None,
                Some("true") if annotations.contains_key(CHOSEN_ANNOTATION) => Label::Chosen,
                Some("true") => Label::Gateway,
                Some(_) => Label::Never,
            },
            healthy: ready && !cordoned,
            control_plane: labels.contains_key("node-role.kubernetes.io/control-plane"),
            has_public_address: annotated.or(external).is_some(),
            zone: labels.get("topology.kubernetes.io/zone").cloned(),
            ..Candidate::default()
        };
        Some(Self {
            name: node.name_any(),
            address: internal.or(external)?,
            candidates,
            pod_ranges: pod_ranges.filter(|range| range.is_ipv4()).collect(),
            ready,
            cordoned,
            as_gateway,
        })
    }
}
