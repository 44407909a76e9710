//! Cases that the lab does not stage, on made-up outcomes.

use jiff::Timestamp;
use serde_json::{Value, from_value, json};
use tombolo_api::condition::reason::{BROKER_UNREACHABLE, REJECTED};
use tombolo_inspect::{Outcome, Trial};

use super::{
    facts::{Controller, Host},
    report::ConditionState,
    *,
};
use crate::cluster::installation::Snapshot;

/// East has one node, and sees west's pods, which have its own range, under an alias.
fn facts() -> Facts {
    let west = json!({
        "transitRanges": ["252.0.128.0/18"],
        "routed": true, "routedAliasRanges": ["248.2.0.0/16"], "aliases": [{ "real": "10.244.0.0/24", "alias": "248.2.0.0/24" }],
        "gateways": [{ "slot": 0, "node": "west-1", "transitAddresses": ["252.0.128.1"], "lanes": [] }],
    });
    let tunnel =
        json!({ "member": "west", "slot": 0, "node": "west-1", "state": "Up", "mtu": 1420 });
    let gateway = json!({ "metadata": { "name": "east-1" }, "spec": { "slot": 0 }, "status": { "observedAt": "1970-01-01T00:00:00Z", "tunnels": [tunnel] } });
    let daemon = |pod: &str| Some((pod.to_owned(), 1));
    Facts {
        node_addresses: Default::default(),
        snapshot: Snapshot {
            cluster: from_value(json!({ "metadata": {}, "spec": { "member": "east", "podRanges": ["10.244.0.0/16"] } })).unwrap(),
            peers: vec![from_value(json!({ "metadata": { "name": "west" }, "spec": west })).unwrap()],
            gateways: vec![from_value(gateway).unwrap()],
            nodes: Vec::new(),
            led_at: Some(Timestamp::UNIX_EPOCH), now: Timestamp::UNIX_EPOCH,
        },
        settings: Default::default(),
        cni: Default::default(),
        has_karmada: false,
        hosts: vec![Host {
            name: "east-1".into(),
            transit: [252, 0, 64, 1].into(),
            is_ready: true,
            is_gateway: true,
            is_chosen: true,
            agent: daemon("agent"),
            gateway: daemon("gateway"),
            pod_ips: Vec::new(),
        }],
        controllers: vec![Controller { pod: "controller".into(), node: "east-1".into(), address: [10, 244, 0, 2].into(), port: 1 }],
        pod_faults: Vec::new(),
        dns_server: None,
        upstreams: Vec::new(),
    }
}

async fn diagnose(world: fn(&Trial) -> Option<Outcome>, checks: impl Fn(Case, &mut Log)) -> Report {
    let facts = facts();
    let run = async |_: &str, trials: &[Trial]| {
        trials.iter().map(|trial| world(trial).unwrap_or(Outcome::Passed(Vec::new()))).collect()
    };
    Evidence::gather(run, |evidence| judge(&facts, evidence, &checks)).await
}

async fn karmadas(ports: Value, slice: &str, offered: Value) -> Report {
    let chain = Chain {
        name: "web".into(),
        namespace: "shop".into(),
        has_namespace: true,
        front: from_value(json!({ "metadata": { "name": "derived-web" }, "spec": { "ports": ports } })).unwrap(),
        slices: vec![from_value(json!({ "metadata": { "name": slice }, "addressType": "IPv4", "ports": offered, "endpoints": [{ "addresses": ["10.244.0.9"] }] })).unwrap()],
        ..Chain::default()
    };
    diagnose(|_| None, |case, log| service::follow(Some(case), &chain, log)).await
}

#[tokio::test]
async fn trials_that_cannot_be_made_are_never_a_clean_bill() {
    assert_eq!(diagnose(|_| None, check_all).await.result, ConditionState::Ok);
    let report = diagnose(|_| Some(Outcome::Untried("forbidden".into())), check_all).await;
    assert_eq!(report.result, ConditionState::Unknown);
    assert!(
        report
            .checks
            .iter()
            .all(|summary| ![Check::Tunnels, Check::Kernel].contains(&summary.check))
    );
}

#[tokio::test]
async fn a_lane_that_loses_only_large_packets_is_a_fault_of_the_mtu() {
    let report = diagnose(
        |trial| {
            matches!(trial, Trial::Lane { size: 1420, .. }).then_some(Outcome::Failed(Vec::new()))
        },
        check_all,
    )
    .await;
    assert_eq!(
        (report.first_broken_hop, &*report.findings[0].object),
        (Some(Check::Mtu), "tunnel/east-1/west/west-1")
    );
}

#[tokio::test]
async fn the_patch_names_the_port_that_differs_and_the_field() {
    let ports = json!([{ "name": "http", "port": 80 }, { "name": "dns", "port": 53 }]);
    let offered =
        json!([{ "name": "dns", "port": 53, "protocol": "UDP" }, { "name": "http", "port": 8080 }]);
    let message = &karmadas(ports, "imported-east-web", offered).await.findings[0].message;
    assert!(message.ends_with(r#"kubectl -n shop patch service derived-web --type json -p '[{"op":"add","path":"/spec/ports/1/protocol","value":"UDP"}]'"#), "{message}");
}

#[tokio::test]
async fn only_a_slice_from_an_aliased_member_points_into_its_range() {
    let from =
        async |slice| karmadas(json!([{ "port": 80 }]), slice, json!([{ "port": 80 }])).await;
    assert_eq!(from("imported-east-web").await.result, ConditionState::Ok);
    assert!(
        from("imported-west-web").await.findings[0].message.contains("that pod is 248.2.0.9 here")
    );
}

#[tokio::test]
async fn a_stand_in_that_does_not_answer_is_explained() {
    let refuse = |trial: &Trial| {
        matches!(trial, Trial::Connect { .. })
            .then(|| Outcome::Failed(vec!["Connection refused".into()]))
    };
    let cure = async |address: [u8; 4]| {
        let to = (address.into(), Some(8080));
        let report = diagnose(refuse, |case, log| address::reach(case, to, true, log)).await;
        report.findings.into_iter().find(|it| it.check == Check::Connection).unwrap().message
    };
    assert!(cure([252, 0, 162, 1]).await.contains("stands for a VM"));
    assert!(cure([248, 2, 0, 9]).await.contains("check the pod's port"));
}

#[test]
fn a_refused_cluster_is_called_revoked_only_while_no_tunnel_works() {
    let blames_revocation = |reason: &str, other_tunnel: &str| {
        let mut snapshot = facts().snapshot;
        let joined = json!({ "type": "Joined", "status": "False", "reason": reason, "message": "", "lastTransitionTime": "1970-01-01T00:00:00Z" });
        snapshot.cluster.status = from_value(json!({ "conditions": [joined] })).unwrap();
        let tunnel = |member, state| json!({ "member": member, "slot": 0, "node": "west-1", "state": state, "mtu": 1420 });
        snapshot.gateways[0].status.as_mut().unwrap().tunnels =
            from_value(json!([tunnel("west", "Down"), tunnel("north", other_tunnel)])).unwrap();
        crate::commands::status::findings::findings(&snapshot)
            .iter()
            .any(|finding| finding.message.contains("revoked"))
    };
    assert!(blames_revocation(REJECTED, "Down"));
    assert!(!blames_revocation(REJECTED, "Up"));
    assert!(!blames_revocation(BROKER_UNREACHABLE, "Down"));
}

#[test]
fn karmada_beside_an_alias_is_named_unless_it_is_allowed() {
    let mut facts = facts();
    assert_eq!(check_karmada(&facts), None);
    facts.has_karmada = true;
    assert!(check_karmada(&facts).unwrap().message.contains("sees pods of west under an alias"));
    facts.settings.karmada.allow_aliases = true;
    assert_eq!(check_karmada(&facts), None);
}

#[tokio::test]
async fn a_name_in_the_clusters_own_domain_is_followed_to_its_own_service() {
    let follow = async |front: Value, addresses: Value| {
        let slice =
            json!({ "addressType": "IPv4", "ports": [{ "port": 80 }], "endpoints": addresses });
        let chain = Chain {
            name: "web".into(),
            namespace: "shop".into(),
            has_namespace: true,
            local_name: Some("web.shop.svc.cluster.local".into()),
            import: from_value(
                json!({ "metadata": {}, "spec": { "type": "ClusterSetIP", "ports": [] } }),
            )
            .unwrap(),
            front: from_value(front).unwrap(),
            slices: vec![from_value(slice).unwrap()],
            ..Chain::default()
        };
        let report = diagnose(|_| None, |case, log| service::follow(Some(case), &chain, log)).await;
        (report.first_broken_hop, report.findings.iter().any(|it| it.message.contains("--global")))
    };
    let own = json!({ "metadata": { "name": "web" }, "spec": { "ports": [{ "port": 80 }] } });
    assert_eq!(follow(Value::Null, json!([])).await, (Some(Check::Dns), true));
    assert_eq!(follow(own.clone(), json!([])).await, (Some(Check::Endpoints), true));
    assert_eq!(follow(own, json!([{ "addresses": ["10.244.0.9"] }])).await, (None, false));
}

#[test]
fn a_block_at_the_other_end_is_named_and_no_port_is_blamed() {
    let messages = |blocked_there: bool, state: &str| {
        let mut snapshot = facts().snapshot;
        snapshot.peers[0].spec.blocked_there = blocked_there;
        snapshot.gateways[0].status.as_mut().unwrap().tunnels[0].state =
            from_value(json!(state)).unwrap();
        let findings = crate::commands::status::findings(&snapshot);
        let says = |words: &str| findings.iter().any(|it| it.message.contains(words));
        (says("west has blocked this cluster"), says("has gone silent"))
    };
    assert_eq!(messages(true, "Down"), (true, false));
    assert_eq!(messages(false, "Down"), (false, true));
    assert_eq!(messages(true, "Up"), (false, false));
}
