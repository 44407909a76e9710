//! The guides' commands, run as they are printed. The first guide sets up the lab for the others.

mod page;

use std::fs;

use anyhow::Result;
use tombolo_lab::{ClusterSpec, Run};
use tombolo_scenarios::{Set, repository};

use crate::{
    exports::PAIR,
    scenarios,
    world::{WIREGUARD, World},
};

scenarios![
    two_clusters_and_the_readme,
    draining_a_cluster,
    moving_a_service,
    an_ingress_or_a_vm,
    with_karmada,
    a_replicated_database,
    coming_from_submariner,
    environments,
];

pub fn start() -> Result<World> {
    lab_of([("east", 3), ("west", 3), ("north", 1), ("hub", 0)])
}

pub fn start_environments() -> Result<World> {
    lab_of([("prod", 1), ("shared", 1), ("dev", 1), ("hub", 0)])
}

pub fn join_all(world: &World) -> Result<()> {
    guide(world, "two-clusters")
}

fn lab_of(clusters: [(&str, usize); 4]) -> Result<World> {
    let specs = clusters.map(|(name, nodes)| ClusterSpec::new(name).nodes(nodes));
    Ok(World::of(Set::start(&specs, "hub")?, &PAIR, WIREGUARD))
}

fn guide(world: &World, name: &str) -> Result<()> {
    page::follow(world, &format!("docs/guides/{name}.md"))
}

fn two_clusters_and_the_readme(world: &World) -> Result<()> {
    page::follow(world, "README.md")
}

fn draining_a_cluster(world: &World) -> Result<()> {
    guide(world, "draining")
}

fn moving_a_service(world: &World) -> Result<()> {
    guide(world, "moving")
}

/// West's router stands for the VM.
fn an_ingress_or_a_vm(world: &World) -> Result<()> {
    let site = world.lab.dir().join("site");
    fs::create_dir_all(&site)?;
    fs::write(site.join("index.html"), "Hello from the VM\n")?;
    let serve = ["busybox", "httpd", "-f", "-p", "8080", "-h", &site.to_string_lossy()];
    let _server = world.cluster("west").router().spawn(&serve)?;
    guide(world, "outside")
}

fn with_karmada(world: &World) -> Result<()> {
    world.derive_service("east", &world.cluster("west").web_pod("nginx", 3)?)?;
    guide(world, "karmada")
}

fn a_replicated_database(world: &World) -> Result<()> {
    world.lab.command(repository("scripts/etcd-image")).run()?;
    world.lab.load_image(repository("target/etcd.oci.tar"))?;
    guide(world, "database")
}

/// Only Tombolo's commands run here. The scenarios in `submariner` have the other network.
fn coming_from_submariner(world: &World) -> Result<()> {
    guide(world, "submariner")
}

fn environments(world: &World) -> Result<()> {
    guide(world, "environments")
}
