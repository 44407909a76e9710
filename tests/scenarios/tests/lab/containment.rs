//! A member publishes what it should not. Each reader sets that aside, and all else keeps working.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tombolo_lab::Run;
use tombolo_scenarios::{
    contains, equal, eventually, flows::Flows, kernel, losses, objects, refused, stage,
};

use crate::{
    exports::{PAIR, tcp, without_affinity},
    mallory::Mallory,
    scenarios,
    world::{WIREGUARD, World},
};

scenarios![
    a_member_takes_no_range_or_name_that_is_not_its_own,
    a_copied_key_gains_nothing_and_costs_its_owner_nothing,
    a_bad_export_is_set_aside_and_a_cluster_limits_what_it_exports_and_imports,
];

fn a_member_takes_no_range_or_name_that_is_not_its_own(world: &World) -> Result<()> {
    let (east, west) = world.pair(WIREGUARD)?;
    let (mallory, flows, gateway) =
        (Mallory::invite(world)?, Flows::start(&east, &west)?, world.cluster("east").node(1));
    let routed = |expected: &str| {
        world.status_says("east", &format!("\nmallory Unreachable {expected} "))?;
        eventually("the route", || {
            contains(
                &kernel::state(&gateway)?,
                &format!("unreachable {} ", expected.trim_end_matches(" -")),
            )
        })
    };
    // The default route, a public, a loopback and a link-local range, west's, and east's nodes, API server and broker.
    for range in [
        "0.0.0.0/0",
        "192.0.2.0/24",
        "127.0.0.0/24",
        "169.254.169.0/24",
        "10.2.0.0/23",
        "10.102.0.0/16",
        "172.18.1.12/30",
        "172.18.1.10/32",
        "172.18.4.10/32",
    ] {
        mallory.advertise(json!({ "podRanges": [range], "serviceRanges": [range] }))?;
        world.status_says("east", &format!("- mallory's service range {range} "))?;
        routed(&format!("{} -", mallory.alias_block))?;
    }
    let upgrade = |flags| world.helm_chart("west", "upgrade", "west.invitation", flags).map(drop);
    upgrade("--set allowedCIDRs={10.0.0.0/8,192.0.2.0/24}")?;
    let _narrowed = stage::until_dropped(|| upgrade(""));
    mallory.advertise(json!({ "serviceRanges": ["192.0.2.0/24"] }))?;
    world.status_says(
        "west",
        &format!("\nmallory Unreachable {} 192.0.2.0/24 ", mallory.alias_block),
    )?;

    mallory.publish(
        "Advertisement",
        "west",
        json!({ "podRanges": ["10.77.0.0/16"], "revision": i64::MAX }),
    )?;
    mallory.advertise(
        json!({ "gateways": [mallory.gateway("\u{1b}[2J\"; flush ruleset; $(reboot)", "")] }),
    )?;
    world.status_says("east", "has a name that no node can have")?;

    let too_many = Vec::from_iter(
        (0..=1024).map(|number| format!("10.{}.{}.0/25", 200 + number / 256, number % 256)),
    );
    refused(mallory.advertise(json!({ "podRanges": too_many })), "must have at most 1024 items")?;
    let mut unreadable = mallory.gateway("a", "");
    unreadable["transitAddresses"] = json!(["\u{1b}[2J"]);
    mallory.advertise(json!({ "gateways": [unreadable] }))?;
    world.status_says("east", "! mallory's advertisement is set aside")?;
    contains(&world.status("hub")?, "\nwest Joined ")?;
    world.invite("mallory --replace --yes")?;
    let status = world.status("east")?;
    ensure!(
        !status.contains('\u{1b}') && status.contains("\nwest Routed 10.2.0.0/23, "),
        "{status}"
    );
    flows.lost_nothing()
}

fn a_copied_key_gains_nothing_and_costs_its_owner_nothing(world: &World) -> Result<()> {
    let (east, west) = world.pair(WIREGUARD)?;
    let mallory = Mallory::invite(world)?;
    let wests = world.json("hub", "-n tombolo-member-west get advertisement west")?["spec"].take();
    let mut copy = mallory.gateway("copy", "");
    (0..2).for_each(|lane| {
        copy["lanes"][lane]["publicKey"] = wests["gateways"][0]["lanes"][lane]["publicKey"].clone()
    });
    // The second gateway's copy is another spelling of the same key.
    copy["lanes"][1]["publicKey"] =
        copy["lanes"][1]["publicKey"].as_str().map(|key| key.trim_end_matches('=')).into();
    world.all_paths_in_use(&east, &west)?;
    let flows = Flows::start(&east, &west)?;
    mallory.advertise(json!({ "gateways": [copy] }))?;
    world.status_says("east", "! mallory, west offer the same key")?;
    world.status_says("east", "\neast-1 mallory/copy Connecting ")?;
    flows.carry(200)?;
    flows.lost_nothing()?;
    // A new process meets both claims at once.
    losses::replace_pods(world.cluster("east"), 1)?;
    world.all_paths_in_use(&east, &west)?;
    flows.lost_nothing()
}

fn a_bad_export_is_set_aside_and_a_cluster_limits_what_it_exports_and_imports(
    world: &World,
) -> Result<()> {
    world.members_with_dns(&PAIR)?;
    let (mallory, service) = (Mallory::invite(world)?, world.service("shared"));
    mallory.advertise(json!({}))?;
    service.export("west", without_affinity(json!({ "ports": [tcp("http", 80)] })))?;
    service.reaches("east", 80, &["west"])?;
    let export = |name: &str, changes: Value| {
        let spec = json!({ "exportedAt": 0, "type": "ClusterSetIP", "ipFamilies": ["IPv4"], "ports": [{ "name": "http", "port": 80 }] });
        let spec = objects::with(spec, &changes);
        mallory.publish("SharedService", name, spec)
    };
    // As the oldest export, it would decide the ports.
    export(
        "shared.default",
        json!({ "ports": [{ "name": "http", "port": 80, "protocol": "}; drop" }] }),
    )?;
    world.status_says(
        "east",
        "! mallory's export of shared.default is set aside, because one of its ports is not valid",
    )?;
    mallory.publish("SharedSlice", "shared.default.a", json!({ "ports": [], "endpoints": [{ "address": "here", "ready": true, "serving": true, "terminating": false }] }))?;
    world.status_says(
        "east",
        "mallory's shared.default.a is set aside, because it cannot be read",
    )?;
    service.reaches("east", 80, &["west"])?;

    let steering = json!({ "kubernetes.io/service-name": "kubernetes", "tombolo.dev/managed": "no", "work.karmada.io/name": "a" });
    export(
        "hers.default",
        json!({ "labels": steering, "annotations": { "multicluster.kubernetes.io/derived-service": "kubernetes" } }),
    )?;
    export("kube-dns.kube-system", json!({}))?;
    export("tombolo-dns.tombolo-system", json!({}))?;
    let import = eventually("her import", || world.json("east", "get serviceimport hers"))?;
    equal(
        &import["metadata"]["labels"],
        &json!({ "kubernetes.io/service-name": "kubernetes", "tombolo.dev/managed": "true" }),
    )?;
    contains(&import["metadata"]["annotations"].to_string(), "tombolo-hers-")?;
    equal(
        world.kubectl(
            "east",
            "get services,endpointslices -l kubernetes.io/service-name=kubernetes -o name",
        )?,
        "endpointslice.discovery.k8s.io/kubernetes\n",
    )?;

    // West's own exports are checked like hers, and its tunnels work.
    let outside = world.service("outside");
    outside.export("west", json!({ "selector": null, "ports": [tcp("http", 80)] }))?;
    let addresses = [
        "172.18.1.11".into(),
        world.pod("east", 3)?.ip().to_string(),
        world.pod("west", 3)?.ip().to_string(),
    ];
    world.cluster("west").apply(
        &tombolo_scenarios::objects::slice("outside", "outside", addresses.clone()).to_string(),
    )?;
    eventually("only west's pod", || {
        equal(world.kubectl("east", "get endpointslices -l multicluster.kubernetes.io/service-name=outside -o jsonpath={..addresses[0]}")?, &*addresses[2])
    })?;
    world.kubectl("west", "delete endpointslice outside")?;
    let imports =
        |cluster| world.kubectl(cluster, "get serviceimports -A -o jsonpath={..metadata.name}");
    equal(imports("east")?, "hers outside shared")?;

    let upgrade = |flags| world.helm_chart("west", "upgrade", "west.invitation", flags).map(drop);
    let _reset = stage::until_dropped(|| upgrade(""));
    upgrade("--set services.import.maxPerMember=4 --set services.export.namespaces={shop}")?;
    service.condition("west", "Valid", "False/NamespaceNotAllowed")?;
    export("fifth.default", json!({}))?;
    world.status_says(
        "west",
        "mallory exports more services than the value services.import.maxPerMember, 4",
    )?;
    eventually("east alone to take it", || {
        equal([imports("east")?, imports("west")?], ["fifth hers", "hers"])
    })?;
    upgrade("--set services.import.namespaces={shop}")?;
    eventually("west to import nothing", || equal(imports("west")?, ""))?;
    mallory
        .invitation
        .kubectl(world, "delete sharedservice/shared.default sharedslice/shared.default.a")?
        .run()?;
    eventually("the condition to go", || equal(world.status("east")?.contains("set aside"), false))
}
