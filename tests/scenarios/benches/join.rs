//! How long a join takes, from a worker's pod to a worker's pod, with the image loaded.

use std::time::Instant;

use anyhow::{Result, ensure};
use tombolo_lab::ClusterSpec;
use tombolo_scenarios::{Set, eventually, report, traffic};

const TRIALS: usize = 5;

fn main() -> Result<()> {
    let set = Set::start(&["east", "west"].map(|name| ClusterSpec::new(name).nodes(3)), "east")?;
    let (client, server) = (set.pod("west", 3)?.network()?, set.pod("east", 3)?);
    set.tombolo("east", "broker init")?;
    set.invite("east west")?;
    set.join("east", "")?;

    let (mut from_start, mut from_return) = (Vec::new(), Vec::new());
    for _ in 0..TRIALS {
        ensure!(
            traffic::ping(&client, server.ip()).is_err(),
            "the pods are connected before the join"
        );
        let started = Instant::now();
        set.join("west", "")?;
        let returned = Instant::now();
        eventually("a ping", || traffic::ping(&client, server.ip()))?;
        from_start.push(started.elapsed());
        from_return.push(returned.elapsed());
        set.leave("west")?;
    }
    let mut met = true;
    for (since, samples, limit) in [("starting", from_start, 30), ("returning", from_return, 5)] {
        met &= report(&format!("From join {since} to the first ping"), &samples, [limit * 1000; 2]);
    }
    ensure!(met, "a limit was missed");
    Ok(())
}
