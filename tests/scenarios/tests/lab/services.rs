//! Imported services, beyond the conformance cases.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tombolo_lab::{Host, Run, tools};
use tombolo_scenarios::{
    contains,
    dns::{self, RecordType},
    equal, eventually, losses,
    objects::{self, clusterset_name},
    refused, stage, traffic,
};

use crate::{
    exports::{self, PAIR, without_affinity},
    invitation::Invitation,
    scenarios,
    world::{THREE, World},
};

scenarios![
    the_clusterset_ip_balances_over_all_exporters_and_outlives_its_service,
    export_refuses_what_cannot_work_and_an_early_export_waits_for_its_service,
    of_five_thousand_endpoints_one_change_rewrites_one_slice,
    without_the_broker_a_new_leader_keeps_remote_endpoints_and_follows_local_ones,
    every_replica_answers_over_udp_and_tcp_with_the_chosen_ttl,
    traffic_goes_to_the_first_preferred_cluster_that_is_ready_and_reachable,
    etcd_bootstraps_across_three_clusters_and_survives_a_replaced_pod,
];

fn the_clusterset_ip_balances_over_all_exporters_and_outlives_its_service(
    world: &World,
) -> Result<()> {
    world.members_with_dns(&PAIR)?;
    let service = world.service("spread");
    service.export("west", without_affinity(json!({})))?;
    service.reaches("east", 42, &["west"])?;
    let (address, client, node) =
        (service.address("east")?, world.pod("east", 1)?.network()?, world.cluster("east").node(3));
    for from in [&world.pod("east", 3)?.network()?, &node] {
        traffic::udp_echo(from, &world.pod("west", 3)?, (address, 42), 100)?;
    }
    service.export("east", without_affinity(json!({})))?;
    [&client, &node]
        .into_iter()
        .try_for_each(|from| exports::reaches(from, (address, 42), &PAIR))?;

    let import = service.import("east")?;
    let derived = import["metadata"]["annotations"]["multicluster.kubernetes.io/derived-service"]
        .as_str()
        .unwrap_or_default();
    for object in service
        .slices("east")?
        .into_iter()
        .chain([world.json("east", &format!("get service {derived}"))?])
    {
        equal(&object["metadata"]["ownerReferences"][0]["uid"], &import["metadata"]["uid"])?;
    }
    world.kubectl("east", &format!("delete service {derived} --wait=false"))?;
    eventually("the Service to be back", || equal(world.cluster_ip("east", derived)?, address))?;
    exports::reaches(&client, (address, 42), &PAIR)?;

    let set = Invitation::read(world, "east.invitation")?.field("clusterSet")?.to_owned();
    equal(world.kubectl("east", "get clusterproperty cluster.clusterset.k8s.io clusterset.k8s.io -o jsonpath={..spec.value}")?, format!("east {set}"))
}

fn export_refuses_what_cannot_work_and_an_early_export_waits_for_its_service(
    world: &World,
) -> Result<()> {
    world.members_with_dns(&PAIR)?;
    for (cluster, words, message) in [
        ("west", "export service absent", "there is no Service absent in the namespace default"),
        ("west", "export service default/web", "write NAME -n NAMESPACE"),
        ("west", "export service kubernetes --prefer West", "is no preference"),
        ("hub", "export service kubernetes", "has not joined a set"),
    ] {
        refused(world.tombolo(cluster, words), message)?;
    }
    let service = world.service("early");
    world.cluster("west").apply(&objects::export("early").to_string())?;
    service.condition("west", "Valid", "False/NoService")?;
    service.create("west", json!({ "type": "NodePort" }))?;
    world.kubectl("west", "annotate serviceexport early tombolo.dev/prefer=West")?;
    service.condition("west", "tombolo.dev/PreferenceAccepted", "False/Ignored")?;
    service.reaches("east", 42, &["west"])?;
    contains(
        &world.tombolo("west", "export service early --prefer wset")?,
        "warning: no peer is named wset",
    )?;
    contains(
        &world.tombolo("west", "export service early --prefer all --to east,nroth")?,
        "warning: no peer is named nroth",
    )?;
    world.kubectl("west", "delete service early")?;
    service.is_gone()?;
    service.unexport("west")
}

/// The endpoints are addresses in west's pod range, with no pods behind them.
fn of_five_thousand_endpoints_one_change_rewrites_one_slice(world: &World) -> Result<()> {
    world.members_with_dns(&PAIR)?;
    let (service, west) = (world.service("large"), world.cluster("west"));
    let _declared = world.with_whole_range("west")?;
    // One kube-proxy is proof enough, and six would take the machine for a minute.
    let pause = |node: &Host| {
        stage::script(
            node,
            "kill -STOP $(cat /run/kube-proxy.pid)",
            "kill -CONT $(cat /run/kube-proxy.pid)",
        )
    };
    let _paused = west
        .nodes()
        .iter()
        .chain(&world.cluster("east").nodes()[..2])
        .map(pause)
        .collect::<Result<Vec<_>>>()?;
    let _restore = stage::until_dropped(|| {
        let slices = format!("{}?labelSelector=kubernetes.io/service-name=large", objects::SLICES);
        world.kubectl("west", &format!("delete --raw {slices}"))?;
        eventually("the slices to go", || equal(service.slices("east")?.len(), 0))
    });
    let addresses = |number: u8| (1..=100).map(move |last| format!("10.2.{}.{last}", 100 + number));
    let slices = (0..50)
        .map(|number| objects::slice(&format!("large-{number}"), "large", addresses(number)));
    let foreign =
        objects::slice("large-foreign", "large", ["10.1.0.1".to_owned(), "172.18.1.10".to_owned()]);
    west.apply(&objects::list(slices.chain([
        foreign,
        objects::service("large", objects::http_port()),
        objects::export("large"),
    ])))?;
    let count = |slices: &[Value]| {
        slices.iter().filter_map(|slice| slice["endpoints"].as_array()).map(Vec::len).sum::<usize>()
    };
    let imported = |expected| {
        eventually("the endpoints", || {
            service
                .slices("east")
                .and_then(|all| equal((all.len(), count(&all)), (51, expected)).map(|()| all))
        })
    };
    let before = imported(5000)?;
    let shared = || {
        world.kubectl("hub", "get sharedslices -A -o jsonpath={.items[*].metadata.resourceVersion}")
    };
    let shared_before = shared()?;

    west.apply(&objects::slice("large-7", "large", addresses(7).skip(1)).to_string())?;
    equal(imported(4999)?.iter().filter(|slice| !before.contains(slice)).count(), 1)?;
    equal(
        shared()?
            .split(' ')
            .filter(|version| !shared_before.split(' ').any(|old| old == *version))
            .count(),
        1,
    )?;
    let rules = "iptables-save -t nat | grep -c 'to-destination 10[.]2[.]1[0-4][0-9][.]'";
    eventually("kube-proxy to have them all", || {
        ensure!(
            world.cluster("east").node(3).sh(rules)?.trim().parse::<usize>()? >= 4999,
            "it has fewer"
        );
        Ok(())
    })
}

fn without_the_broker_a_new_leader_keeps_remote_endpoints_and_follows_local_ones(
    world: &World,
) -> Result<()> {
    world.members_with_dns(&PAIR)?;
    let service = world.service("held");
    PAIR.into_iter()
        .try_for_each(|cluster| service.export(cluster, without_affinity(json!({}))))?;
    service.reaches("east", 42, &PAIR)?;
    let outage = losses::stop_api_server(world.cluster("hub"))?;
    world.kubectl(
        "east",
        "-n tombolo-system delete pods -l app.kubernetes.io/component=controller",
    )?;
    world.status_says("east", "! cannot reach the broker")?;
    service.reaches("east", 42, &PAIR)?;
    let cut = losses::cut_tunnels(world.cluster("west"))?;
    service.reaches("east", 42, &["east"])?;
    drop(cut);
    service.create("east", without_affinity(json!({ "selector": { "app": "none" } })))?;
    service.reaches("east", 42, &["west"])?;
    drop(outage);
    service.reaches("west", 42, &["west"])
}

fn every_replica_answers_over_udp_and_tcp_with_the_chosen_ttl(world: &World) -> Result<()> {
    world.members_with_dns(&PAIR)?;
    let (service, client) = (world.service("everywhere"), world.pod("east", 3)?.network()?);
    service.export("west", json!({}))?;
    let (address, name) = (service.address("east")?.to_string(), clusterset_name("everywhere"));
    let each_replica_answers = |ttl: u32| {
        let replicas = "-n tombolo-system get pods -l app.kubernetes.io/component=controller -o jsonpath={..status.podIP}";
        let replicas = world.kubectl("east", replicas)?;
        equal(replicas.split(' ').count(), 2)?;
        replicas.split(' ').try_for_each(|replica| {
            let server = (replica.parse()?, 5353);
            for reply in [
                dns::ask(&client, server, &name, RecordType::A)?,
                dns::ask_over_tcp(&client, server, &name, RecordType::A)?,
            ] {
                equal(
                    (dns::summary(&reply).concat(), reply.answers.first().map(|a| a.ttl)),
                    (address.clone(), Some(ttl)),
                )?;
            }
            Ok(())
        })
    };
    eventually("both replicas", || each_replica_answers(5))?;
    world.join("east", "--set services.dns.ttl=7")?;
    eventually("the new replicas", || each_replica_answers(7))?;
    world.join("east", "--set services.dns.ttl=5").map(drop)
}

fn traffic_goes_to_the_first_preferred_cluster_that_is_ready_and_reachable(
    world: &World,
) -> Result<()> {
    world.members_with_dns(&THREE)?;
    let service = world.service("preferred");
    THREE
        .into_iter()
        .try_for_each(|cluster| service.export(cluster, without_affinity(json!({}))))?;
    service.reaches("east", 42, &["east", "north", "west"])?;
    world.helm_chart("west", "upgrade", "west.invitation", "--set services.prefer=local")?;
    service.reaches("west", 42, &["west"])?;
    world.helm_chart("west", "upgrade", "west.invitation", "")?;

    world.tombolo("north", "export service preferred --prefer local,north,west")?;
    service.reaches("east", 42, &["east"])?;
    service.create("east", without_affinity(json!({ "selector": { "app": "none" } })))?;
    service.reaches("east", 42, &["north"])?;
    let cut = losses::cut_tunnels(world.cluster("north"))?;
    service.reaches("east", 42, &["west"])?;
    drop(cut);
    service.reaches("east", 42, &["north"])
}

fn etcd_bootstraps_across_three_clusters_and_survives_a_replaced_pod(world: &World) -> Result<()> {
    world.members_with_dns(&THREE)?;
    let _service = world.service("etcd");
    let name = |cluster: &str| format!("etcd-0.{cluster}.etcd.default.svc.clusterset.local");
    let peers = THREE.map(|cluster| format!("{cluster}=http://{}:2380", name(cluster))).join(",");
    let program = tools::path("etcd")?.canonicalize()?.display().to_string();
    for cluster in THREE {
        let node = format!("{cluster}-{}", world.cluster(cluster).nodes().len().min(3));
        let manifest =
            include_str!("etcd.yaml").replace("PEERS", &peers).replace("OWN_NAME", &name(cluster));
        world.cluster(cluster).apply(
            &manifest
                .replace("MEMBER", cluster)
                .replace("NODE", &node)
                .replace("PROGRAM", &program),
        )?;
    }
    // etcd's JSON gateway takes base64: the key is "k", and the values are "1" and "2".
    let call = |cluster: &str, method: &str, body: &str| {
        let url = format!("http://{}:2379/v3/kv/{method}", name(cluster));
        world.pod("east", 3)?.exec(&["timeout", "5", "wget", "-qO-", "--post-data", body, &url])
    };
    let replicates = |writer: &str, value: &str| {
        eventually("a write", || {
            call(writer, "put", &format!(r#"{{"key":"aw==","value":"{value}"}}"#))
        })?;
        THREE.into_iter().try_for_each(|reader| {
            eventually("a read", || contains(&call(reader, "range", r#"{"key":"aw=="}"#)?, value))
        })
    };
    replicates("east", "MQ==")?;

    let old_address = world.cluster("west").pod("etcd-0")?.ip();
    world.lab.command("kubectl").args(["--context=west", "delete", "pod", "etcd-0"]).run()?;
    ensure!(
        world.cluster("west").pod("etcd-0")?.ip() != old_address,
        "the pod has its old address"
    );
    replicates("west", "Mg==")
}
