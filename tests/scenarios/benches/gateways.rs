//! What four gateways carry beside one, with each gateway's uplink shaped to 200 Mbit/s.

use anyhow::{Result, ensure};
use tombolo_lab::figures::Estimate;
use tombolo_scenarios::{PATIENCE, Set, equal, eventually, kernel, planned, traffic, trials};

const GATEWAYS: usize = 4;
const WORKER: usize = GATEWAYS + 1;
const TARGET: f64 = 3.4;

fn main() -> Result<()> {
    let set = Set::joined(&[("east", WORKER), ("west", WORKER)], "--set gateway.count=4")?;
    let (client, server) = (set.pod("east", WORKER)?, set.pod("west", WORKER)?);
    // Data leaves east by its router's uplink, and enters west by its router's LAN.
    for (cluster, device, field) in [("east", "wan0", "src"), ("west", "lan0", "dst")] {
        let router = set.cluster(cluster).router();
        router.sh(&format!("tc qdisc add dev {device} root handle 1: htb"))?;
        for node in 1..=GATEWAYS {
            let address = set.cluster(cluster).node(node).address();
            router.sh(&format!(
                "tc class add dev {device} parent 1: classid 1:{node} htb rate 200mbit burst 128k quantum 65536
                 tc filter add dev {device} parent 1: protocol ip u32 match ip {field} {address} flowid 1:{node}"
            ))?;
        }
    }
    let sink = server.network()?.spawn(&["iperf3", "--server", "--forceflush"])?;
    sink.wait_for_output("listening", PATIENCE)?;
    let megabits = |gateways: usize| {
        let idle = ["east", "west"]
            .into_iter()
            .flat_map(|cluster| (gateways + 1..=GATEWAYS).map(move |node| (cluster, node)));
        let _cordons = idle
            .map(|(cluster, node)| planned::cordon(&set, cluster, node))
            .collect::<Result<Vec<_>>>()?;
        for (cluster, remote) in [("east", &server), ("west", &client)] {
            eventually("the routes", || {
                equal(kernel::next_hops(&set.cluster(cluster).node(WORKER), remote)?, gateways)
            })?;
        }
        traffic::megabits(&client.network()?, server.ip(), 48, 8)
    };
    let mut ratios = Vec::new();
    for _ in 0..trials(5) {
        let (one, four) = (megabits(1)?, megabits(GATEWAYS)?);
        println!("One gateway {one:.0} Mbit/s, four {four:.0}: {:.2} times", four / one);
        ratios.push(four / one);
    }
    let median = Estimate::of(ratios);
    println!("Median: {median:.2} times (target: {TARGET})");
    ensure!(median.median >= TARGET, "the target was missed");
    Ok(())
}
