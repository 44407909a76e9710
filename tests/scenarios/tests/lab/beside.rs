//! The broker and east begin on an older commit's command, charts and image, and west on this one's.

use anyhow::Result;
use tombolo_lab::ClusterSpec;
use tombolo_scenarios::{IMAGE, Set, eventually, flows::Flows, traffic};

use crate::{
    exports::PAIR,
    packages::{outside, run_outside},
    scenarios,
    world::{WIREGUARD, World},
};

scenarios![an_older_member_works_beside_this_one_and_upgrades_and_rolls_back_under_traffic];

pub fn start() -> Result<World> {
    let set = Set::start(&PAIR.map(|name| ClusterSpec::new(name).nodes(3)), "east")?;
    set.lab.load_image(outside("target/dist/tombolo.oci.tar")?)?;
    Ok(World::of(set, &PAIR, WIREGUARD))
}

fn an_older_member_works_beside_this_one_and_upgrades_and_rolls_back_under_traffic(
    world: &World,
) -> Result<()> {
    let older =
        |words| run_outside(world, "target/dist/tombolo", &format!("--context east {words}"));
    older("broker init")?;
    older("invite east west")?;
    older("join east.invitation --image localhost/tombolo:older")?;
    world.join("west", "")?;
    let (east, west) = (world.pod("east", 3)?, world.pod("west", 3)?);
    world.all_paths_in_use(&east, &west)?;
    traffic::flows_between(&east, &west)?;
    let flows = Flows::through(&east, &west, Flows::export(world, &east, &west)?)?;
    world.reload_dns("east")?;
    eventually("this command to diagnose the older pods", || world.tombolo("east", "diagnose"))?;

    for flags in
        [&format!("--image {IMAGE}"), "--rollback --only member", "--rollback --only broker"]
    {
        world.tombolo("east", &format!("upgrade {flags}"))?;
        world.connected(&PAIR)?;
        flows.lost_nothing()?;
    }
    older("status").map(drop)
}
