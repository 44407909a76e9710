//! The standard kinds that Tombolo implements: the Multi-Cluster Services and About APIs.
//!
//! Tombolo talks `v1alpha1`, which old and new CRDs both serve. An old CRD drops the newer fields.

use std::{collections::BTreeMap, net::IpAddr};

use k8s_openapi::{
    api::core::v1::SessionAffinityConfig,
    apiextensions_apiserver::pkg::apis::apiextensions::v1::{
        CustomResourceDefinition, CustomResourceDefinitionVersion,
    },
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{CustomResource, CustomResourceExt, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{local::Conditions, names};

pub const ZONE: &str = "clusterset.local";
/// The part of the zone that holds the services.
pub const SERVICE_ZONE: &str = "svc.clusterset.local";
pub const NAME_SERVER: &str = "tombolo.clusterset.local.";
/// Its TXT record is [`NAME_SERVER`], by which a query can tell Tombolo from another server of the zone.
pub const PROOF_NAME: &str = "_tombolo.svc.clusterset.local.";

/// On imported EndpointSlices.
pub const SERVICE_NAME_LABEL: &str = "multicluster.kubernetes.io/service-name";
pub const SOURCE_CLUSTER_LABEL: &str = "multicluster.kubernetes.io/source-cluster";
/// On a ServiceImport: the Service that has its IP.
pub const DERIVED_SERVICE_ANNOTATION: &str = "multicluster.kubernetes.io/derived-service";

/// The conditions of a ServiceExport, besides `Ready`. A true `Conflict` is the bad case.
pub const VALID: &str = "Valid";
pub const CONFLICT: &str = "Conflict";

/// Offers the Service of the same name to the other clusters.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "multicluster.x-k8s.io", version = "v1alpha1", kind = "ServiceExport", namespaced)]
#[kube(doc = "Offers the Service of the same name to the other clusters.", status = "Conditions")]
#[kube(shortname = "svcex", shortname = "svcexport", root = "GeneratedExport")]
#[kube(
    printcolumn = r#"{"name":"Valid","type":"string","jsonPath":".status.conditions[?(@.type=='Valid')].status"}"#
)]
#[kube(
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type=='Ready')].status"}"#
)]
#[kube(
    printcolumn = r#"{"name":"Conflict","type":"string","jsonPath":".status.conditions[?(@.type=='Conflict')].reason"}"#
)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceExportSpec {
    /// Put on the ServiceImport.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub exported_labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub exported_annotations: BTreeMap<String, String>,
}

/// Most exports have no `spec`, which the generated type insists on.
#[derive(kube::Resource, Clone, Debug, Default, Serialize, Deserialize)]
#[resource(inherit = GeneratedExport)]
pub struct ServiceExport {
    #[serde(flatten)]
    pub types: kube::core::TypeMeta,
    pub metadata: kube::core::ObjectMeta,
    #[serde(default)]
    pub spec: ServiceExportSpec,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<Conditions>,
}

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "multicluster.x-k8s.io", version = "v1alpha1", kind = "ServiceImport", namespaced)]
#[kube(doc = "A service that one or more clusters export.", status = "ServiceImportStatus")]
#[kube(shortname = "svcim", shortname = "svcimport", derive = "PartialEq")]
#[kube(printcolumn = r#"{"name":"Type","type":"string","jsonPath":".spec.type"}"#)]
#[kube(printcolumn = r#"{"name":"IP","type":"string","jsonPath":".spec.ips"}"#)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
pub struct ServiceImportSpec {
    #[serde(flatten)]
    pub shape: Shape,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub ips: Vec<IpAddr>,
}

/// What an import takes from the exported Services.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Shape {
    #[serde(rename = "type")]
    pub kind: ImportType,
    pub ports: Vec<Port>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ip_families: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session_affinity: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session_affinity_config: Option<SessionAffinityConfig>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub internal_traffic_policy: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traffic_distribution: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum ImportType {
    #[default]
    #[serde(rename = "ClusterSetIP")]
    ClusterSetIp,
    Headless,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Port {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(default = "tcp")]
    pub protocol: String,
    pub port: u16,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub app_protocol: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceImportStatus {
    /// The clusters that export the service.
    pub clusters: Vec<ClusterStatus>,
    pub conditions: Vec<Condition>,
    /// `Present`: the endpoints are in EndpointSlices.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint_slice_objects: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterStatus {
    pub cluster: String,
}

#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "about.k8s.io",
    version = "v1alpha1",
    kind = "ClusterProperty",
    plural = "clusterproperties"
)]
#[kube(doc = "A fact about this cluster.")]
#[kube(printcolumn = r#"{"name":"Value","type":"string","jsonPath":".spec.value"}"#)]
pub struct ClusterPropertySpec {
    pub value: String,
}

/// The CRDs that the controller installs where they are missing: first the two of the MCS API.
pub fn crds() -> [CustomResourceDefinition; 3] {
    let mut export = GeneratedExport::crd();
    let schemas = export.spec.versions.iter_mut().filter_map(|version| version.schema.as_mut());
    schemas
        .filter_map(|schema| schema.open_api_v3_schema.as_mut())
        .for_each(|root| root.required = None);
    let mut property = ClusterProperty::crd();
    // Kubernetes asks this of every CRD under k8s.io.
    let approval = "unapproved, Tombolo's own schema of the About API";
    property.annotations_mut().insert("api-approved.kubernetes.io".into(), approval.into());
    [export, ServiceImport::crd(), property].map(|mut crd| {
        let alpha = crd.spec.versions.remove(0);
        crd.spec.versions = vec![
            CustomResourceDefinitionVersion { storage: false, ..alpha.clone() },
            CustomResourceDefinitionVersion { name: "v1beta1".into(), ..alpha },
        ];
        crd.labels_mut().insert(names::MANAGED_LABEL.into(), "true".into());
        crd
    })
}

fn tcp() -> String {
    "TCP".into()
}
