//! How long `status` and `diagnose` take, on a sound set and on one where trials run into their time limits.

use std::time::Instant;

use anyhow::{Result, ensure};
use tombolo_scenarios::{Set, equal, eventually, report, stage, trials};

fn main() -> Result<()> {
    let set = Set::joined(&[("east", 3), ("west", 3)], "")?;
    set.pod("east", 3)?;
    set.kubectl("east", "-n kube-system delete pods -l k8s-app=kube-dns --grace-period=1")?;
    eventually("no fault", || set.tombolo("east", "diagnose"))?;
    let times = |words: &str, code: i32| {
        let trial = |_| {
            let started = Instant::now();
            equal(set.command("east", words).output()?.status.code(), Some(code))
                .map(|()| started.elapsed())
        };
        (0..trials(10)).map(trial).collect::<Result<Vec<_>>>()
    };
    let mut met = report("status", &times("status", 0)?, [1000; 2]);
    met &= report("diagnose, with no fault", &times("diagnose", 0)?, [15_000; 2]);
    let closed =
        "chain closed { type filter hook input priority filter; udp dport { 4801, 8472 } drop; }";
    let _cut = stage::firewall(&set.cluster("east").node(3), closed)?;
    met &= report(
        "diagnose, with a node cut off from both overlays",
        &times("diagnose", 3)?,
        [15_000; 2],
    );
    ensure!(met, "a target was missed");
    Ok(())
}
