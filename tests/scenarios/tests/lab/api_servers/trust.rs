//! What a member does not take a peer's or the broker's word for.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tombolo_lab::Run;
use tombolo_scenarios::{contains, equal, eventually, objects, refused, stage};

use super::{both_are_joined, restart_controller};
use crate::{exports::PAIR, mallory::Mallory, scenarios, world::World};

scenarios![
    a_restore_does_not_undo_a_revocation_and_a_new_invitation_does,
    a_restore_brings_back_neither_a_replaced_credential_nor_a_former_peer,
    a_later_range_gets_an_alias_and_leaving_changes_no_meaning_and_no_block,
    an_export_is_dated_by_the_broker_whatever_it_claims,
    imports_leave_half_of_the_service_range_free_and_name_the_rest,
    a_member_cannot_fill_the_broker,
    a_mistake_in_a_selector_closes_and_is_named,
    a_rollback_to_a_dead_invitation_does_no_harm_and_a_new_one_replaces_a_stale_url,
    recovery_keeps_the_pools_the_labels_and_the_selectors,
];

fn peer(world: &World, name: &str) -> Result<Value> {
    Ok(world.json("east", &format!("-n tombolo-system get peercluster {name}"))?["spec"].take())
}

fn has(world: &World, name: &str, field: &str, expected: Value) -> Result<()> {
    eventually(&format!("{name}'s {field}"), || equal(&peer(world, name)?[field], &expected))
}

fn is_gone(world: &World, name: &str) -> Result<()> {
    eventually(&format!("{name} to go"), || refused(peer(world, name), "NotFound"))
}

fn a_restore_does_not_undo_a_revocation_and_a_new_invitation_does(world: &World) -> Result<()> {
    let (hub, mallory) = (world.cluster("hub"), Mallory::invite(world)?);
    mallory.advertise(json!({}))?;
    has(world, "mallory", "routed", json!(true))?;
    hub.back_up_etcd()?;
    world.tombolo("hub", "revoke mallory --yes")?;
    is_gone(world, "mallory")?;
    eventually("the record", || {
        contains(
            &world.kubectl(
                "east",
                "-n tombolo-system get configmap tombolo-history -o jsonpath={.data.mallory}",
            )?,
            "revoked",
        )
    })?;
    restart_controller(world, "east")?;
    hub.restore_etcd()?;
    eventually("her old credential to work again", || mallory.advertise(json!({})))?;
    world.status_says("east", "! mallory was revoked, and stays out")?;
    refused(peer(world, "mallory"), "NotFound")?;
    world.invite("mallory --replace --yes")?;
    has(world, "mallory", "routed", json!(true))?;
    drop(mallory);
    both_are_joined(world)
}

fn a_restore_brings_back_neither_a_replaced_credential_nor_a_former_peer(
    world: &World,
) -> Result<()> {
    let (hub, leaked, spoke) =
        (world.cluster("hub"), Mallory::invite(world)?, Mallory::named(world, "spoke")?);
    leaked.advertise(json!({ "version": "honest" }))?;
    spoke.advertise(json!({ "podRanges": ["10.67.0.0/16"] }))?;
    has(world, "spoke", "routed", json!(true))?;
    hub.back_up_etcd()?;
    world.invite("mallory --replace --yes")?;
    world.tombolo("hub", "label spoke --peers west --yes")?;
    is_gone(world, "spoke")?;
    hub.restore_etcd()?;
    eventually("the leaked credential to work again", || {
        leaked.advertise(json!({ "version": "forged" }))
    })?;
    world.status_says("east", "! the broker has gone back to an earlier invitation of mallory")?;
    equal(&peer(world, "mallory")?["version"], "honest")?;
    world.invite("mallory --replace --yes")?;
    has(world, "mallory", "version", json!("forged"))?;
    world.status_says("east", "! the broker has gone back to earlier labels")?;
    refused(peer(world, "spoke"), "NotFound")?;
    world.tombolo("hub", "label spoke --peers all")?;
    has(world, "spoke", "routed", json!(true))
}

fn a_later_range_gets_an_alias_and_leaving_changes_no_meaning_and_no_block(
    world: &World,
) -> Result<()> {
    // The one with the lower index comes second, so only memory gives the other the range again.
    let (second, first) = (Mallory::named(world, "second")?, Mallory::named(world, "first")?);
    let pods = |ranges: &[&str]| json!({ "podRanges": ranges });
    first.advertise(pods(&["10.77.0.0/16"]))?;
    has(world, "first", "podRanges", json!(["10.77.0.0/16"]))?;
    second.advertise(pods(&["10.77.0.0/16"]))?;
    has(world, "second", "routedAliasRanges", json!([second.alias_block]))?;
    first.advertise(pods(&["10.77.0.0/16", "192.168.50.0/24"]))?;
    has(world, "first", "routedAliasRanges", json!([first.alias_block]))?;
    has(world, "first", "podRanges", json!(["10.77.0.0/16"]))?;
    first.advertise(pods(&["10.77.0.0/16"]))?;

    world.tombolo("east", "peer block west --yes")?;
    world.tombolo("east", "peer standby second")?;
    let _ended = stage::until_dropped(|| {
        world.kubectl("east", "-n tombolo-system delete configmap tombolo-peers").map(drop)
    });
    world.helm_chart("east", "upgrade", "east.invitation", "--set leave=true")?;
    world.kubectl(
        "east",
        "-n tombolo-system wait --for=condition=Left localcluster/local --timeout=90s",
    )?;
    world.helm_chart("east", "upgrade", "east.invitation", "")?;
    has(world, "first", "podRanges", json!(["10.77.0.0/16"]))?;
    has(world, "second", "podRanges", json!([]))?;
    has(world, "second", "mode", json!("route"))?;
    has(world, "west", "mode", json!("block"))
}

fn an_export_is_dated_by_the_broker_whatever_it_claims(world: &World) -> Result<()> {
    let (mallory, service) = (Mallory::invite(world)?, world.service("dated"));
    mallory.advertise(json!({}))?;
    world.cluster("west").apply(&objects::list([
        objects::service("dated", objects::http_port()),
        objects::export("dated"),
    ]))?;
    service.let_export_age("west")?;
    let forged =
        json!({ "exportedAt": 0, "type": "Headless", "ipFamilies": ["IPv4"], "ports": [] });
    mallory.publish("SharedService", "dated.default", forged)?;
    service
        .import_has("/status/clusters", json!([{ "cluster": "west" }, { "cluster": "mallory" }]))?;
    service.import_has("/spec/type", json!("ClusterSetIP"))?;
    service.unexport("west")?;
    service.import_has("/spec/type", json!("Headless"))
}

fn imports_leave_half_of_the_service_range_free_and_name_the_rest(world: &World) -> Result<()> {
    // Only the controller's idea of the range is small: 14 addresses.
    world.helm_chart("east", "upgrade", "east.invitation", "--set serviceCIDRs={10.101.0.0/28}")?;
    let _reset = stage::until_dropped(|| {
        world.helm_chart("east", "upgrade", "east.invitation", "").map(drop)
    });
    world.status_says("east", " 10.101.0.0/28 ")?;
    let mallory = Mallory::invite(world)?;
    mallory.advertise(json!({}))?;
    let spec = json!({ "exportedAt": 0, "type": "ClusterSetIP", "ipFamilies": ["IPv4"], "ports": [{ "port": 80 }] });
    let shared = (0..20).map(|number| {
        json!({ "apiVersion": "tombolo.dev/v1alpha1", "kind": "SharedService", "metadata": { "name": format!("many-{number}.default") }, "spec": spec })
    });
    mallory
        .invitation
        .kubectl(world, "create --validate=false -f-")?
        .run_with_input(&objects::list(shared))?;
    let count = |cluster, what| {
        anyhow::Ok(world.kubectl(cluster, &format!("get {what} -A -o name"))?.lines().count())
    };
    eventually("all in west", || equal(count("west", "services -l tombolo.dev/managed")?, 20))?;
    eventually("a word on each", || {
        let states =
            world.kubectl("east", "get serviceimports -o jsonpath={..conditions[0].status}")?;
        equal((states.split(' ').count(), count("east", "services")?), (20, 7))
    })?;
    world.status_says(
        "east",
        ".default is not imported: imports leave half of the Service range 10.101.0.0/28 free",
    )?;
    let imported = count("east", "services -l tombolo.dev/managed")?;
    contains(&world.status("east")?, &format!(" {imported} imported"))?;
    drop(mallory);
    eventually("the note to go", || equal(world.status("east")?.contains("not imported"), false))
}

fn a_member_cannot_fill_the_broker(world: &World) -> Result<()> {
    let mallory = Mallory::invite(world)?;
    let quota = || world.json("hub", "-n tombolo-member-mallory get resourcequota tombolo");
    eventually("the quota to count", || {
        equal(&quota()?["status"]["hard"], &quota()?["spec"]["hard"])
    })?;
    let create = |numbers: std::ops::Range<u8>| {
        let all = numbers.map(|number| json!({ "apiVersion": "tombolo.dev/v1alpha1", "kind": "Advertisement", "metadata": { "name": format!("a{number}") }, "spec": {} }));
        mallory
            .invitation
            .kubectl(world, "create --validate=false -f-")?
            .run_with_input(&objects::list(all))
    };
    create(0..90)?;
    refused(create(90..120), "exceeded quota")?;
    // A member of an earlier release has none, until the broker is upgraded.
    world.kubectl("hub", "-n tombolo-member-mallory delete resourcequota tombolo")?;
    world.tombolo("hub", "upgrade")?;
    quota().map(drop)
}

fn a_mistake_in_a_selector_closes_and_is_named(world: &World) -> Result<()> {
    both_are_joined(world)?;
    refused(world.tombolo("hub", "label west --peers env:prod"), "is no selector")?;
    // A label takes no peer away, and may open another cluster's exports.
    for change in ["--label env=prod", "--peers north"] {
        refused(world.invite(&format!("west {change}")), "tombolo label west")?;
    }
    contains(&world.invite("west --peers all")?, "west has joined")?;
    contains(&world.tombolo("hub", "label west")?, "has the labels [], and admits all")?;
    let _revoked = stage::until_dropped(|| world.tombolo("hub", "revoke qa --yes").map(drop));
    contains(&world.invite("qa --peers env=shraed")?, "warning: qa has no peers so far")?;
    world.kubectl("hub", "annotate membership west tombolo.dev/peers=env:prod")?;
    is_gone(world, "west")?;
    PAIR.into_iter().try_for_each(|member| {
        world.status_says(member, "! west has no peers, because \"env:prod\" is no selector")
    })?;
    contains(&world.tombolo("hub", "label west --peers all")?, "Its peers are [east, north]")?;
    both_are_joined(world)
}

fn a_rollback_to_a_dead_invitation_does_no_harm_and_a_new_one_replaces_a_stale_url(
    world: &World,
) -> Result<()> {
    let account = || {
        world.kubectl(
            "hub",
            "-n tombolo-member-east get advertisement east -o jsonpath={.spec.account}",
        )
    };
    let old = account()?;
    world.invite("east --replace --yes")?;
    world.helm_chart("east", "upgrade", "east.invitation", "")?;
    eventually("the new account", || equal(account()? == old, false))?;
    eventually("its credential", || {
        equal(
            crate::credentials::credential(world, "east")?["serviceAccount"].as_str(),
            Some(&*account()?),
        )
    })?;
    world.helm("east", "rollback tombolo").run()?;
    restart_controller(world, "east")?;
    // Only a controller that the broker lets in hears of her.
    let mallory = Mallory::invite(world)?;
    mallory.advertise(json!({}))?;
    has(world, "mallory", "routed", json!(true))?;
    drop(mallory);

    let stale = "--set broker.url=https://127.0.0.1:1";
    world.helm_chart("east", "upgrade", "east.invitation", stale)?;
    world.status_says("east", "The value broker.url outranks any invitation's URL")?;
    refused(world.join("east", "--dry-run"), "cannot reach the broker at https://127.0.0.1:1")?;
    let [file, moved] =
        ["east.invitation", "moved.invitation"].map(|name| world.lab.dir().join(name));
    fs::write(&moved, fs::read_to_string(file)?.replace(":6443", ":6444"))?;
    world.helm_chart("east", "upgrade", "moved.invitation", stale)?;
    contains(&world.join("east", "--dry-run")?, "replaces the value broker.url")?;
    world.helm_chart("east", "upgrade", "east.invitation", "")?;
    both_are_joined(world)
}

fn recovery_keeps_the_pools_the_labels_and_the_selectors(world: &World) -> Result<()> {
    world.tombolo("hub", "broker init --alias-pool 248.0.0.0/7")?;
    let _reset = stage::until_dropped(|| {
        world.tombolo("hub", "broker init --alias-pool 248.0.0.0/6").map(drop)
    });
    world.invite("spoke --label env=dev --peers west")?;
    let _revoked = stage::until_dropped(|| world.tombolo("hub", "revoke spoke --yes").map(drop));
    restart_controller(world, "east")?;
    eventually("east to know both", || {
        contains(
            &world.kubectl("east", "-n tombolo-system get localcluster,configmap -o json")?,
            "248.0.0.0/7",
        )?;
        contains(
            &world.kubectl(
                "east",
                "-n tombolo-system get configmap tombolo-history -o jsonpath={.data.spoke}",
            )?,
            "selector",
        )
    })?;
    let peers = || {
        anyhow::Ok(serde_json::from_str::<Value>(&world.command("hub", "status -o json").run()?)?["members"].as_array().into_iter().flatten().map(|it| [&it["name"], &it["labels"], &it["selector"]].map(Value::clone)).collect::<Vec<_>>())
    };
    let before = peers()?;
    world.cluster("hub").wipe_etcd()?;
    world.tombolo("hub", "broker init --recover-from east")?;
    equal(
        world.kubectl(
            "hub",
            "-n tombolo-broker get configmap tombolo-broker -o jsonpath={.data.aliasPool}",
        )?,
        "248.0.0.0/7",
    )?;
    ensure!(peers()? == before, "{:?} were {before:?}", peers()?);
    world.invite("east west north")?;
    for member in PAIR {
        world.helm_chart(member, "upgrade", &format!("{member}.invitation"), "")?;
    }
    eventually("both to be back", || equal(world.status("hub")?.matches(" Joined ").count(), 2))?;
    both_are_joined(world)
}
