//! Commands that could claim more than they have seen, or change another cluster than was meant.

use std::{env, fs};

use anyhow::{Context, Result};
use serde_json::json;
use tombolo_lab::{Process, Run, Signal, in_parallel};
use tombolo_scenarios::{
    IMAGE, Set, contains, equal, eventually, objects, refused, repository, stage,
};

use crate::{exports::PAIR, invitation::Invitation, scenarios, world::World};

scenarios![
    a_preference_that_an_older_export_outranks_fails_the_command,
    an_export_that_other_clusters_cannot_use_is_not_ready,
    a_name_that_was_never_a_member_is_not_revoked,
    a_revoked_invitation_is_never_called_valid,
    a_service_that_does_not_exist_is_not_unexported,
    join_names_its_context_and_asks_before_it_takes_another_contexts_name,
    broker_init_asks_before_it_makes_a_second_broker,
    an_upgrade_whose_helm_was_killed_can_be_run_again,
    of_invitations_for_one_name_at_one_moment_only_one_is_written,
    an_invitation_that_loses_a_race_sets_no_label,
    a_missing_file_in_the_list_of_kubeconfigs_is_passed_over,
];

fn create(world: &World, cluster: &str, name: &str) -> Result<()> {
    world.cluster(cluster).apply(&objects::service(name, objects::http_port()).to_string())
}

fn a_preference_that_an_older_export_outranks_fails_the_command(world: &World) -> Result<()> {
    let service = world.service("torn");
    PAIR.into_iter().try_for_each(|cluster| create(world, cluster, "torn"))?;
    world.tombolo("west", "export service torn --prefer west")?;
    service.let_export_age("west")?;
    world.tombolo("east", "export service torn")?;
    refused(world.tombolo("east", "export service torn --prefer east"), "west's export is older")?;
    world.tombolo("east", "export service torn --prefer west").map(drop)
}

fn an_export_that_other_clusters_cannot_use_is_not_ready(world: &World) -> Result<()> {
    let service = world.service("near");
    let with_policy = |policy: &str| {
        let spec = objects::with(objects::http_port(), &json!({ "internalTrafficPolicy": policy }));
        world.cluster("west").apply(&objects::service("near", spec).to_string())
    };
    with_policy("Local")?;
    refused(world.tombolo("west", "export service near"), "internalTrafficPolicy Local")?;
    with_policy("Cluster")?;
    service.condition("west", "Ready", "True/Exported")
}

fn a_name_that_was_never_a_member_is_not_revoked(world: &World) -> Result<()> {
    refused(world.tombolo("hub", "revoke wset --yes"), "nothing was revoked: choose from [east,")?;
    world.invite("wset")?;
    (0..2).try_for_each(|_| world.tombolo("hub", "revoke wset --yes").map(drop))
}

fn a_revoked_invitation_is_never_called_valid(world: &World) -> Result<()> {
    world.invite("again")?;
    contains(&world.invite("again")?, "is still valid")?;
    world.kubectl("hub", "delete clusterrolebinding tombolo-member-again")?;
    contains(&world.invite("again")?, "Wrote again.invitation")?;

    let hold = |finalizers: &str| {
        let patch = format!(r#"{{"metadata":{{"finalizers":{finalizers}}}}}"#);
        let words = format!(
            "-n tombolo-member-again patch secret tombolo-invitation --type merge -p {patch}"
        );
        world.kubectl("hub", &words)
    };
    hold(r#"["example.com/hold"]"#)?;
    world.tombolo("hub", "revoke again --yes")?;
    (0..2).try_for_each(|_| refused(world.invite("again"), "still deleting the namespace"))?;
    refused(world.kubectl("hub", "get membership again"), "NotFound")?;
    hold("null")?;
    contains(
        &eventually("the namespace to go", || world.invite("again"))?,
        "Wrote again.invitation",
    )?;
    world.tombolo("hub", "revoke again --yes").map(drop)
}

fn a_service_that_does_not_exist_is_not_unexported(world: &World) -> Result<()> {
    refused(world.tombolo("west", "unexport service wbe"), "neither an export nor a Service")?;
    contains(&world.tombolo("west", "unexport service kubernetes")?, "is not exported")
}

/// No kubelet starts the pods here, so a join that gets as far as installing waits in vain.
fn join_names_its_context_and_asks_before_it_takes_another_contexts_name(
    world: &World,
) -> Result<()> {
    world.invite("hub")?;
    let _undone = stage::until_dropped(|| {
        world.helm("north", "uninstall tombolo --no-hooks --ignore-not-found").run()?;
        world.tombolo("hub", "revoke hub --yes").map(drop)
    });
    let join = |flags| {
        world.tombolo("north", &format!("join hub.invitation --image {IMAGE} --timeout 1s {flags}"))
    };
    refused(join(""), "you may have meant --context hub")?;
    equal(world.helm("north", "list --short").run()?, "")?;
    contains(&join("--dry-run")?, "Context: north (https://172.18.3.10:6443)")?;
    refused(join("--yes"), "Installing the chart")
}

fn broker_init_asks_before_it_makes_a_second_broker(world: &World) -> Result<()> {
    refused(world.tombolo("west", "broker init"), "the broker of a second set")?;
    refused(world.kubectl("west", "get namespace tombolo-broker"), "NotFound")?;
    world.tombolo("hub", "broker init").map(drop)
}

fn an_upgrade_whose_helm_was_killed_can_be_run_again(world: &World) -> Result<()> {
    let state = || {
        let history = world.helm("west", "history tombolo --max 1 -o json").run()?;
        anyhow::Ok(serde_json::from_str::<serde_json::Value>(&history)?[0]["status"].take())
    };
    // It waits for pods that no kubelet starts.
    let mut helm = world.helm("west", "upgrade tombolo --reuse-values --wait");
    let helm = Process::spawn(helm.arg(repository("deploy/charts/tombolo")))?;
    eventually("Helm to begin", || equal(state()?, "pending-upgrade"))?;
    helm.signal(Signal::SIGKILL)?;
    refused(world.tombolo("west", "upgrade --timeout 1s"), "with its values applied")?;
    equal(state()?, "deployed")
}

fn of_invitations_for_one_name_at_one_moment_only_one_is_written(world: &World) -> Result<()> {
    let set: &Set = world;
    let _revoked = stage::until_dropped(|| world.tombolo("hub", "revoke twin --yes").map(drop));
    let outcomes = in_parallel(["a", "b", "c"], |file| {
        Ok((file, set.invite(&format!("twin --file twin-{file}"))))
    })?;
    let (won, lost): (Vec<_>, Vec<_>) =
        outcomes.into_iter().partition(|(_, outcome)| outcome.is_ok());
    // One that starts only when another has finished replaces it, and says so.
    let says_nothing_of_others =
        |outcome: &Result<String>| outcome.as_ref().is_ok_and(|it| !it.contains("no longer works"));
    equal(won.iter().filter(|(_, outcome)| says_nothing_of_others(outcome)).count(), 1)?;
    for (file, outcome) in lost {
        refused(outcome, "another command has just invited twin")?;
        equal(world.lab.dir().join(format!("twin-{file}")).exists(), false)?;
    }
    let works = |file: &str| {
        Invitation::read(world, &format!("twin-{file}"))?.kubectl(world, "get memberships")?.run()
    };
    equal(won.iter().filter(|(file, _)| works(file).is_ok()).count(), 1)
}

fn an_invitation_that_loses_a_race_sets_no_label(world: &World) -> Result<()> {
    let set: &Set = world;
    for name in ["racer-1", "racer-2", "racer-3"] {
        let _revoked =
            stage::until_dropped(|| set.tombolo("hub", &format!("revoke {name} --yes")).map(drop));
        let outcomes = in_parallel(["a", "b", "c"], |key| {
            Ok(set.invite(&format!("{name} --file {name}-{key} --label {key}=x")).map(|_| key))
        })?;
        let winners = String::from_iter(outcomes.into_iter().flatten());
        contains(&set.tombolo("hub", &format!("label {name}"))?, &format!("[{winners}=x]"))?;
    }
    Ok(())
}

fn a_missing_file_in_the_list_of_kubeconfigs_is_passed_over(world: &World) -> Result<()> {
    let (absent, broken) = (world.lab.dir().join("absent"), world.lab.dir().join("broken"));
    fs::write(&broken, "clusters: 3")?;
    let status = |first: &std::path::Path| {
        let list =
            env::join_paths([first, world.lab.kubeconfig()]).context("a path has a colon")?;
        world.command("hub", "status").env("KUBECONFIG", list).run()
    };
    contains(&status(&absent)?, "east")?;
    refused(status(&broken), "Give a kubeconfig")
}
