//! What the daemons of two idle clusters take, and the size of the image.

use std::{fs, thread, time::Duration};

use anyhow::{Result, ensure};
use tombolo_scenarios::{Set, repository, traffic};

const SPAN: Duration = Duration::from_secs(60);
/// With the most MiB for each.
const COMPONENTS: [(&str, f64); 3] =
    [("route-agent", 15.0), ("gateway", 25.0), ("controller", 30.0)];

fn main() -> Result<()> {
    let set = Set::joined(&[("east", 3), ("west", 3)], "")?;
    traffic::flows_between(&set.pod("east", 3)?, &set.pod("west", 3)?)?;
    let mut daemons = Vec::new();
    for (component, _) in COMPONENTS {
        for usage in [set.daemons("east", component)?, set.daemons("west", component)?].concat() {
            daemons.push((component, usage, usage.cpu()?));
        }
    }
    thread::sleep(SPAN);

    let megabytes = fs::metadata(repository("target/dist/tombolo.oci.tar"))?.len() as f64 / 1e6;
    println!("The image: {megabytes:.1} MB (target: 40)");
    let mut is_met = megabytes <= 40.0;
    for (component, limit) in COMPONENTS {
        let mut most = [0.0_f64; 3];
        for (_, usage, before) in daemons.iter().filter(|(name, ..)| *name == component) {
            let now = [
                usage.mebibytes("VmRSS")?,
                usage.mebibytes("RssAnon")?,
                100.0 * (usage.cpu()? - *before).div_duration_f64(SPAN),
            ];
            most.iter_mut().zip(now).for_each(|(most, now)| *most = most.max(now));
        }
        let [resident, private, percent] = most;
        println!(
            "The largest {component}: {resident:.1} MiB resident (target: {limit}), {private:.1} of it not the binary's; {percent:.2} % of a core (target: 1)"
        );
        is_met &= resident <= limit && percent < 1.0;
    }
    ensure!(is_met, "a target was missed");
    Ok(())
}
