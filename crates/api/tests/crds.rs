//! Keeps the charts' CRDs equal to the types. `UPDATE_CRDS=1 cargo test -p tombolo-api` writes them.
#![cfg(test)]

use std::{env, fs, path::Path};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{CustomResourceExt, ResourceExt};
use tombolo_api::{broker::*, local::*, shared::*};

fn check(chart: &str, crds: Vec<CustomResourceDefinition>) {
    let mut expected = String::from("# Generated from crates/api. Do not edit.\n");
    for mut crd in crds {
        // Uninstalling must delete no CRD.
        crd.annotations_mut().insert("helm.sh/resource-policy".into(), "keep".into());
        expected += &format!("---\n{}", serde_saphyr::to_string(&crd).unwrap());
    }
    let file = format!("../../deploy/charts/{chart}/templates/crds.yaml");
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join(file);
    if env::var_os("UPDATE_CRDS").is_some() {
        fs::write(&file, &expected).unwrap();
    }
    assert!(
        fs::read_to_string(&file).unwrap() == expected,
        "{chart}'s CRDs are out of date: run UPDATE_CRDS=1 cargo test -p tombolo-api"
    );
}

#[test]
fn the_broker_chart_holds_the_current_crds() {
    check(
        "tombolo-broker",
        vec![Membership::crd(), Advertisement::crd(), SharedService::crd(), SharedSlice::crd()],
    );
}

#[test]
fn the_member_chart_holds_the_current_crds() {
    let crds = [LocalCluster::crd(), PeerCluster::crd(), TransitNode::crd(), GatewayNode::crd()];
    check("tombolo", crds.into());
}
