//! The longest gap in any flow from a worker's pod to a worker's pod, when one of two gateways goes.
//! An argument sets the number of trials.

use std::time::Duration;

use anyhow::{Result, ensure};
use tombolo_lab::{ClusterSpec, in_parallel};
use tombolo_scenarios::{Set, flows::Flows, losses::Loss, percentile};

fn main() -> Result<()> {
    let trials: usize = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(20);
    let set = Set::start(&["east", "west"].map(|name| ClusterSpec::new(name).nodes(3)), "west")?;
    set.tombolo("west", "broker init")?;
    set.invite("east west")?;
    in_parallel(["east", "west"], |member| set.join(member, ""))?;
    let (client, server) = (set.pod("east", 3)?, set.pod("west", 3)?);
    let steady = || {
        set.gateways_in_use("east", &server, 2)?;
        set.connected(&["east", "west"])?;
        Flows::start(&client, &server)
    };
    let mut met = true;
    let mut report = |what: &str, gaps: &[Duration], limits: [u64; 2]| {
        let (median, worst) = (percentile(gaps, 0.5), percentile(gaps, 1.0));
        println!(
            "{what}: median {median:.0?}, worst {worst:.0?} of {} (targets: {limits:?} ms)",
            gaps.len()
        );
        met &=
            median <= Duration::from_millis(limits[0]) && worst <= Duration::from_millis(limits[1]);
    };
    for loss in Loss::ALL {
        let trial = |_| {
            let flows = steady()?;
            let _lost = loss.stage(set.cluster("east"))?;
            Ok(flows.all_pass()?.longest_gap)
        };
        report(
            &format!("{loss:?}"),
            &(0..trials).map(trial).collect::<Result<Vec<_>>>()?,
            [500, 1000],
        );
    }

    // A changed log level replaces every pod of the release.
    let upgrade = |level: &str| {
        let flows = steady()?;
        set.join("east", &format!("--set logLevel={level}"))?;
        let outcome = flows.all_pass()?;
        println!("An upgrade lost {} packets", outcome.lost);
        Ok(outcome.longest_gap)
    };
    let levels = ["warn", "info"].into_iter().cycle().take(trials.div_ceil(4));
    report("Upgrade", &levels.map(upgrade).collect::<Result<Vec<_>>>()?, [50, 50]);
    ensure!(met, "a target was missed");
    Ok(())
}
