//! Services follow the data path, and neither they nor failover need a control plane.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tombolo_lab::{Signal, in_parallel};
use tombolo_scenarios::{
    dns::{self, RecordType},
    equal, eventually,
    flows::{self, Flows},
    losses::{self, Loss},
    objects,
    objects::clusterset_name,
    refused, stage,
    stage::{AGENT, GATEWAY},
    traffic,
};

use crate::{
    exports::{PAIR, without_affinity},
    scenarios,
    world::{WIREGUARD, World},
};

scenarios![
    a_refused_advertisement_is_named_and_can_be_corrected,
    a_clusters_backends_go_with_its_tunnels_and_not_with_its_api_server,
    without_any_api_server_restarted_containers_route_fail_over_and_answer_dns,
];

fn a_clusters_backends_go_with_its_tunnels_and_not_with_its_api_server(
    world: &World,
) -> Result<()> {
    world.members_with_dns(&PAIR)?;
    let (service, headless, west) =
        (world.service("follows"), world.service("follows-by-name"), world.cluster("west"));
    for cluster in PAIR {
        service.export(cluster, without_affinity(json!({})))?;
        headless.export(cluster, without_affinity(json!({ "clusterIP": "None" })))?;
    }
    let backends_are = |clusters: &[&str]| {
        let addresses = clusters
            .iter()
            .map(|cluster| Ok(world.worker_pod(cluster)?.ip().to_string()))
            .collect::<Result<Vec<_>>>()?;
        eventually("DNS", || {
            equal(
                world.look_up("east", &clusterset_name(headless.name), RecordType::A)?,
                &*addresses,
            )
        })?;
        service.reaches("east", 42, clusters)
    };
    backends_are(&PAIR)?;
    let cut = losses::cut_tunnels(west)?;
    backends_are(&["east"])?;
    world.status_says("east", "\neast-1 west/west-1 Down ")?;

    // They even come back while west can tell nobody.
    let _outages =
        [losses::cut_broker_link(west, world.cluster("hub"))?, losses::stop_api_server(west)?];
    drop(cut);
    backends_are(&PAIR)?;
    let _cut = losses::cut_tunnels(west)?;
    backends_are(&["east"])
}

fn without_any_api_server_restarted_containers_route_fail_over_and_answer_dns(
    world: &World,
) -> Result<()> {
    world.members_with_dns(&PAIR)?;
    let (cluster, east, west) =
        (world.cluster("east"), world.pod("east", 3)?, world.pod("west", 3)?);
    let _service = world.service(flows::SERVICE);
    let service = Flows::export(world, &east, &west)?;
    let controller = |field| {
        world.kubectl("east", &format!("-n tombolo-system get pods -l app.kubernetes.io/component=controller -o jsonpath={{.items[0].{field}}}"))
    };
    let (name, address) = (controller("metadata.name")?, controller("status.podIP")?.parse()?);
    let node = controller("spec.nodeName")?.trim_start_matches("east-").parse()?;
    let saved = format!(
        "grep flows.default /var/lib/kubelet/pods/{}/volumes/*/state/dns.json",
        controller("metadata.uid")?
    );
    eventually("the controller's file", || cluster.node(node).sh(&saved))?;
    world.all_paths_in_use(&east, &west)?;
    let flows = Flows::through(&east, &west, service)?;

    let _outages =
        [losses::stop_api_server(cluster)?, losses::stop_api_server(world.cluster("hub"))?];
    in_parallel(
        [(3, AGENT), (2, AGENT), (2, GATEWAY), (node, name.as_str())],
        |(node, daemon)| {
            let old = cluster.container_pid(node, daemon)?;
            cluster.signal_container(node, daemon, Signal::SIGKILL)?;
            eventually("a new container", || {
                equal(cluster.container_pid(node, daemon)? != old, true)
            })
        },
    )?;
    world.all_paths_in_use(&east, &west)?;
    let (before, _lost) = (flows.all_pass()?.lost, Loss::WanLost.stage(cluster, 1)?);
    ensure!(flows.all_pass()?.lost > before, "the loss touched no flow");
    let ask =
        |name| dns::ask(&east.network()?, (address, 5353), &clusterset_name(name), RecordType::A);
    eventually("the new controller", || {
        equal(dns::summary(&ask(flows::SERVICE)?), [service.to_string()])
    })?;
    equal(format!("{:?}", ask("absent")?.metadata.response_code), "ServFail")
}

fn a_refused_advertisement_is_named_and_can_be_corrected(world: &World) -> Result<()> {
    let (east, west) = world.pair(WIREGUARD)?;
    let object = |kind: &str, spec: Value| json!({ "apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": { "name": "relays" }, "spec": spec });
    let rule = json!({ "apiGroups": ["tombolo.dev"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["advertisements"] });
    let check = json!({ "expression": "has(object.spec.relays) && object.spec.relays", "message": "all must relay" });
    world.cluster("hub").apply(&objects::list([
        object(
            "ValidatingAdmissionPolicy",
            json!({ "matchConstraints": { "resourceRules": [rule] }, "validations": [check] }),
        ),
        object(
            "ValidatingAdmissionPolicyBinding",
            json!({ "policyName": "relays", "validationActions": ["Deny"] }),
        ),
    ]))?;
    let _policy = stage::until_dropped(|| {
        world
            .kubectl(
                "hub",
                "delete validatingadmissionpolicybinding,validatingadmissionpolicy relays",
            )
            .map(drop)
    });
    let trial = r#"-n tombolo-member-east patch advertisement east --dry-run=server --type merge -p {"spec":{"relays":false}}"#;
    eventually("the policy", || refused(world.kubectl("hub", trial), "all must relay"))?;

    let relay = |value: bool| {
        world.helm_chart(
            "east",
            "upgrade",
            "east.invitation",
            &format!("--reuse-values --set relay={value}"),
        )
    };
    relay(false)?;
    world.status_says("east", "all must relay")?;
    traffic::flows_between(&east, &west)?;
    relay(true)?;
    world.status_says("east", "\neast (this one) Joined ").map(drop)
}
