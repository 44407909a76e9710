use std::sync::Arc;

use kube::ResourceExt;
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, from_value, json};
use tombolo_api::{Family, condition::ConditionState, mcs::ServiceExport};

use super::{Offer, access, export, fallback, import, merge};
use crate::{Context, Peer, Places, key::Key};

pub const KEY: Key = Key { service: "web", namespace: "shop" };

fn export(extra: Value) -> ServiceExport {
    let mut export = json!({ "apiVersion": "multicluster.x-k8s.io/v1alpha1", "kind": "ServiceExport", "metadata": {} });
    export.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    from_value(export).unwrap()
}

/// `ports` is like `http:80 :443`. The pod listens on each number plus 8000.
fn offer_with(
    cluster: &str,
    export: &ServiceExport,
    ports: &str,
    ready: bool,
) -> Result<Offer, ConditionState> {
    let ports = |add: i32| -> Vec<Value> {
        let pairs = ports.split(' ').map(|port| port.split_once(':').unwrap());
        pairs
            .map(|(name, port)| json!({ "name": name, "port": port.parse::<i32>().unwrap() + add }))
            .collect()
    };
    let service =
        from_value(json!({ "spec": { "ports": ports(0), "ipFamilies": ["IPv4"] } })).unwrap();
    let endpoint = json!({ "addresses": ["10.0.0.1"], "conditions": { "ready": ready } });
    let slice = json!({ "metadata": { "name": "s" }, "addressType": "IPv4", "ports": ports(8000), "endpoints": [endpoint] });
    let slices = [Arc::new(from_value(slice).unwrap())];
    let offer = export::offer(KEY, cluster, export, Some(&service), &slices)?;
    export::check(&offer).map(|()| offer)
}

pub fn offer(cluster: &str, ports: &str, ready: bool) -> Offer {
    offer_with(cluster, &export(json!({})), ports, ready).unwrap()
}

/// Each slice's cluster and ports, as east would write them.
fn served(offers: &[Offer], preference: &str) -> Vec<String> {
    let merged = merge::merged(offers, &Family::BOTH).unwrap();
    let (import, preference) =
        (import::import(KEY, &merged, None, Vec::new()), preference.parse().unwrap());
    let slices = import::slices(
        KEY,
        &merged.shape,
        &import,
        offers,
        &import::preferred(&preference, "east"),
    );
    let describe = slices.values().map(|slice| {
        let ports = slice
            .ports
            .iter()
            .flatten()
            .map(|p| format!(" {}:{}", p.name.as_ref().unwrap(), p.port.unwrap()));
        slice.labels()["multicluster.kubernetes.io/source-cluster"].clone()
            + &ports.collect::<String>()
    });
    describe.collect()
}

#[test]
fn a_port_reaches_the_clusters_that_have_its_number_under_any_name() {
    let offers = [
        offer("east", "http:80", true),
        offer("north", "web:80", true),
        offer("west", "http:81 :443", true),
    ];
    assert_eq!(
        served(&offers, "all"),
        ["east http:8080", "north http:8080", "west tombolo-unnamed:8443"]
    );
    assert_eq!(merge::conflict(&offers).reason, "PortConflict");
}

#[test]
fn a_conflict_shows_the_ports_that_differ_with_their_names() {
    let offers = [offer("east", "http:80 dns:53", true), offer("west", ":80 dns:53", true)];
    assert_eq!(
        merge::conflict(&offers).message,
        "PortConflict between east (80/TCP named http) and west (80/TCP with no name). The older export wins; make the exports alike"
    );
}

#[test]
fn traffic_goes_to_the_first_preferred_cluster_that_is_ready_and_otherwise_to_all() {
    let offers = |east, west| {
        [offer("east", ":80", east), offer("north", ":80", true), offer("west", ":80", west)]
    };
    assert_eq!(served(&offers(true, true), "local,west"), ["east :8080", "north", "west"]);
    assert_eq!(served(&offers(false, true), "gone,local,west"), ["east", "north", "west :8080"]);
    assert_eq!(
        served(&offers(false, false), "local,west"),
        ["east :8080", "north :8080", "west :8080"]
    );
}

#[test]
fn a_preference_does_not_cut_off_a_port_that_only_another_cluster_has() {
    let offers = [offer("east", "a:1", true), offer("west", "a:1 b:2", true)];
    assert_eq!(served(&offers, "local"), ["east a:8001", "west b:8002"]);
}

#[test]
fn preferences_conflict_only_where_two_are_stated() {
    let preferring = |cluster, text| {
        let export =
            export(json!({ "metadata": { "annotations": { "tombolo.dev/prefer": text } } }));
        offer_with(cluster, &export, ":80", true).unwrap()
    };
    let offers = [
        offer("east", ":80", true),
        preferring("north", "west"),
        preferring("south", "no good"),
        preferring("west", "local"),
    ];
    assert_eq!(merge::merged(&offers, &Family::BOTH).unwrap().prefer.unwrap(), "west");
    assert!(!merge::conflict(&offers[..3]).holds);
    assert!(
        merge::conflict(&offers).message.starts_with("PreferenceConflict between north and west.")
    );
}

#[test]
fn metadata_that_is_malformed_or_would_steer_a_controller_is_refused_by_both_sides() {
    for (key, value) in [
        ("a b", ""),
        ("a", "b c"),
        ("A.b/c", ""),
        ("tombolo.dev/managed", "no"),
        ("work.karmada.io/name", "x"),
    ] {
        let labelled = export(json!({ "spec": { "exportedLabels": { key: value } } }));
        assert_eq!(
            offer_with("west", &labelled, ":80", true).unwrap_err().reason,
            "InvalidMetadata"
        );

        let mut forged = offer("west", ":80", true).service;
        forged.labels =
            [(key.into(), value.into()), ("example.com/tier".into(), "web".into())].into();
        let labels = import::import(KEY, &forged, None, Vec::new()).labels().clone();
        assert_eq!(
            json!(labels),
            json!({ "example.com/tier": "web", "tombolo.dev/managed": "true" })
        );
    }
}

#[test]
fn a_status_keeps_other_controllers_conditions_and_is_written_once() {
    let theirs = json!({ "type": "Synced", "status": "True", "reason": "X", "message": "", "lastTransitionTime": "1970-01-01T00:00:00Z" });
    let mut export = export(json!({ "status": { "conditions": [theirs] } }));
    let (condition_states, now) =
        ([("Valid", ConditionState::good("Valid", ""))], jiff::Timestamp::UNIX_EPOCH);
    export.status = export::status(&export, &condition_states, now);
    let kinds = export.status.iter().flat_map(|status| &status.conditions).map(|c| &c.type_);
    assert_eq!(Vec::from_iter(kinds), ["Valid", "Synced"]);
    assert_eq!(export::status(&export, &condition_states, now), None);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn in_whatever_order_exports_arrive_the_merged_ports_are_the_same_and_valid(
        exports in prop::collection::vec((0i64..3, "[a-c]?", 1u16..4), 1..6),
    ) {
        let mut offers = Vec::new();
        for (number, (age, name, port)) in exports.into_iter().enumerate() {
            offers.push(offer(&format!("c{number}"), &format!("{name}:{port}"), true));
            offers[number].service.exported_at = age;
        }
        let mut reversed: Vec<Offer> = offers.iter().rev().cloned().collect();
        merge::sort(&mut offers);
        merge::sort(&mut reversed);
        prop_assert_eq!(merge::merged(&offers, &Family::BOTH), merge::merged(&reversed, &Family::BOTH));
        let ports = merge::merged(&offers, &Family::BOTH).unwrap().shape.ports;
        prop_assert_eq!(&ports[0], &offers[0].service.shape.ports[0]);
        for (at, port) in ports.iter().enumerate() {
            prop_assert!(ports[..at].iter().all(|other| other.name != port.name && other.port != port.port));
        }
    }
}

#[test]
fn endpoints_that_were_taken_out_of_use_come_back_as_they_were() {
    let slice = |states: [[bool; 2]; 3]| {
        let endpoints = states.map(|[ready, serving]| json!({ "addresses": [], "conditions": { "ready": ready, "serving": serving } }));
        serde_json::from_value(
            json!({ "addressType": "IPv4", "metadata": {}, "endpoints": endpoints }),
        )
        .unwrap()
    };
    let whole = slice([[true, true], [false, true], [false, false]]);
    let out_of_use = fallback::with_reach(&whole, false);
    assert_eq!(out_of_use.endpoints, slice([[false; 2]; 3]).endpoints);
    assert_eq!(fallback::with_reach(&out_of_use, false), out_of_use);
    assert_eq!(
        [&out_of_use, &whole].map(|slice| fallback::with_reach(slice, true)),
        [whole.clone(), whole]
    );
}

#[test]
fn without_the_broker_a_cluster_yields_only_to_another_that_serves() {
    let slice = |has_ports: bool,
                 ready: &[bool]|
     -> k8s_openapi::api::discovery::v1::EndpointSlice {
        let endpoints = Vec::from_iter(
            ready.iter().map(|ready| json!({ "addresses": [], "conditions": { "ready": ready } })),
        );
        let ports = has_ports.then(|| json!([{ "port": 80 }]));
        serde_json::from_value(
            json!({ "addressType": "IPv4", "endpoints": endpoints, "ports": ports }),
        )
        .unwrap()
    };
    let yields =
        |own, remote| fallback::yields_to(&[std::sync::Arc::new(own)], &[remote]).is_some();
    assert!(yields(slice(false, &[true]), slice(true, &[true])));
    assert!(!yields(slice(true, &[true]), slice(true, &[true])), "none is preferred");
    assert!(!yields(slice(false, &[true]), slice(true, &[false])), "the preferred one is gone");
    assert!(!yields(slice(false, &[]), slice(true, &[true])), "it only had no pods");
}

#[test]
fn an_offer_that_an_api_server_would_refuse_is_set_aside() {
    let spoil: [fn(&mut Offer); 8] = [
        |offer| offer.service.shape.ports[0].name = "A b".into(),
        |offer| offer.service.shape.ports[0].protocol = "ICMP".into(),
        |offer| offer.service.shape.ports[1].name = "http".into(),
        |offer| offer.service.shape.ports.clear(),
        |offer| offer.service.shape.session_affinity = Some("\n".into()),
        |offer| drop(offer.service.annotations.insert("a".into(), "x".repeat(70_000))),
        |offer| offer.slices.values_mut().for_each(|slice| slice.ports[0].port = 0),
        |offer| {
            offer
                .slices
                .values_mut()
                .for_each(|slice| slice.endpoints[0].hostname = Some("a.b".into()))
        },
    ];
    for (at, spoil) in spoil.into_iter().enumerate() {
        let mut offer = offer("west", "http:80 https:443", true);
        spoil(&mut offer);
        assert!(super::vet::check(&offer).is_err(), "case {at}");
    }
}

/// East, whose pods are in 10.0.0.0/24, beside west.
pub fn east() -> Context {
    let places = Places { pod_ranges: vec!["10.0.0.0/24".parse().unwrap()], ..Places::default() };
    let west = Peer { name: "west".into(), weighs: Some(true), ..Peer::default() };
    let peers = [("w".into(), west)].into();
    Context { member: "east".into(), places, weighs: true, peers, ..Context::default() }
}

fn annotated(key: &str, value: &str) -> ServiceExport {
    export(json!({ "metadata": { "annotations": { format!("tombolo.dev/{key}"): value } } }))
}

/// The reasons of the conditions that are false, but for `Conflict`. East's offer is the last.
fn complaints(export: &ServiceExport, context: &Context, offers: &[Offer]) -> String {
    let states =
        export::conditions(export, context, Ok(offers.last().unwrap()), [None, None], offers);
    let bad = states.iter().filter(|(kind, state)| !state.holds && *kind != "Conflict");
    Vec::from_iter(bad.map(|(_, state)| state.reason)).join(" ")
}

#[test]
fn a_preference_that_an_older_export_outranks_is_not_accepted() {
    let prefers =
        |cluster, text| offer_with(cluster, &annotated("prefer", text), ":80", true).unwrap();
    let beside = |older| {
        complaints(&annotated("prefer", "east"), &east(), &[older, prefers("east", "east")])
    };
    assert_eq!(beside(prefers("west", "west")), "Overruled");
    assert_eq!([prefers("west", "east"), offer("west", ":80", true)].map(beside), ["", ""]);
}

#[test]
fn an_export_says_where_its_weight_is_not_honoured() {
    let with = |weight, change: fn(&mut Context, &mut Offer)| {
        let (export, mut context) = (annotated("weight", weight), east());
        let mut own = offer_with("east", &export, ":80", true).unwrap();
        change(&mut context, &mut own);
        complaints(&export, &context, &[own])
    };
    assert_eq!(with(" 10 ", |_, _| {}), "");
    assert_eq!(["1001", "-1", "10%", ""].map(|weight| with(weight, |_, _| {})), ["Ignored"; 4]);
    let sticky: fn(&mut Context, &mut Offer) =
        |_, own| own.service.shape.session_affinity = Some("ClientIP".into());
    assert_eq!([with("10", sticky), with("0", sticky)], ["Ignored", ""]);
    let cilium: fn(&mut Context, &mut Offer) = |context, _| context.weighs = false;
    assert_eq!([with("10", cilium), with("0", cilium)], ["Limited", ""]);
    assert_eq!(
        with("0", |context, _| context.peers.values_mut().for_each(|it| it.weighs = None)),
        "Limited"
    );
}

#[test]
fn an_export_whose_pods_only_their_own_nodes_reach_is_not_ready() {
    for (policy, expected) in [("Local", "NodeLocal"), ("Cluster", "")] {
        let mut own = offer("east", ":80", true);
        own.service.shape.internal_traffic_policy = Some(policy.into());
        assert_eq!(complaints(&export(json!({})), &east(), &[own]), expected);
    }
}

#[test]
fn an_endpoint_that_is_no_pod_is_opened_and_published_only_where_it_is_allowed() {
    let (mut context, mut own) = (east(), offer("east", ":80", true));
    let vm = "172.18.1.9".parse().unwrap();
    own.slices.values_mut().for_each(|slice| slice.endpoints[0].address = vm);
    let state = |context: &Context| {
        let open = access::exported_ports(KEY, &own, &context.places, false);
        let shared = context.places.shared_slices(&own).into_values().flat_map(|it| it.endpoints);
        json!([
            complaints(&export(json!({})), context, std::slice::from_ref(&own)),
            Vec::from_iter(open.iter().map(|it| (&it.backends, it.ports[0].port))),
            Vec::from_iter(shared.map(|it| it.address)),
        ])
    };
    assert_eq!(state(&context), json!(["BackendNotAllowed", [], []]));
    context.places.backend_ranges = vec!["172.18.1.0/24".parse().unwrap()];
    assert_eq!(state(&context), json!(["Pending", [[[vm], 8080]], []]));
    context.places.stand_ins.insert(vm, "252.0.96.9".parse().unwrap());
    assert_eq!(state(&context), json!(["", [[[vm], 8080]], ["252.0.96.9"]]));
    context.places.backend_ranges.clear();
    assert_eq!(state(&context), json!(["BackendNotAllowed", [], []]));
}
