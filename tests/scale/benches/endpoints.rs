//! West exports 500 and then 5,000 services with ten endpoints each. East is also the broker.

use std::{
    net::Ipv4Addr,
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tombolo_lab::{ClusterSpec, figures::Usage, in_parallel, wait_for};
use tombolo_scenarios::{
    Set,
    api::Api,
    objects::{self, EXPORTS, SERVICES, SLICES},
    report,
};

const ENDPOINTS: u32 = 10;
const TRIALS: u32 = 200;

fn main() -> Result<()> {
    let mut set =
        Set::start(&["west", "east"].map(|name| ClusterSpec::new(name).nodes(1)), "east")?;
    set.values = "--set controller.replicas=1";
    // The endpoints' addresses must be among those that the exporter declares.
    set.join_all(&[("west", "--pod-cidr 10.1.0.0/16"), ("east", "--pod-cidr 10.2.0.0/16")])?;
    // Real nodes have cores of their own. Here their rewriting of rules would be all that is measured.
    set.lab.clusters().iter().try_for_each(|cluster| {
        cluster.stop_kube_proxy(1).and_then(|()| cluster.stop_controller_manager())
    })?;
    let (east, west) = (Api::open(set.cluster("east"))?, Api::open(set.cluster("west"))?);
    let controllers =
        [set.daemons("west", "controller")?[0], set.daemons("east", "controller")?[0]];

    let mut is_met = true;
    for numbers in [0..500, 500..5000] {
        println!("== {} services", numbers.end);
        let started = Instant::now();
        export(&west, numbers.clone())?;
        settle(&east, controllers, numbers.end)?;
        println!(
            "{} were made, exported, imported and reported on in {:.0?}",
            numbers.len(),
            started.elapsed()
        );
        is_met &= change(&east, &west, controllers, numbers.end)?;
        let peaks = [controllers[0].mebibytes("VmHWM")?, controllers[1].mebibytes("VmHWM")?];
        println!(
            "The controllers' peak MiB: exporter {:.0}, importer {:.0} (target: 300)",
            peaks[0], peaks[1]
        );
        is_met &= peaks.iter().all(|peak| *peak < 300.0);
    }
    ensure!(is_met, "a target was missed");
    Ok(())
}

fn addresses(service: u32) -> impl Iterator<Item = String> {
    (0..ENDPOINTS).map(move |at| {
        Ipv4Addr::from_bits((10 << 24 | 1 << 16 | 1 << 8) + service * ENDPOINTS + at).to_string()
    })
}

fn export(west: &Api, numbers: Range<u32>) -> Result<()> {
    let one = |number| {
        let name = format!("s{number}");
        west.request("POST", SERVICES, &objects::service(&name, objects::http_port()))?;
        west.request("POST", SLICES, &objects::slice(&name, &name, addresses(number)))?;
        west.request("POST", EXPORTS, &objects::export(&name)).map(drop)
    };
    in_parallel(0..4, |worker| numbers.clone().skip(worker).step_by(4).try_for_each(one)).map(drop)
}

/// Until the controllers are idle, and east has every endpoint.
fn settle(east: &Api, controllers: [Usage; 2], services: u32) -> Result<()> {
    wait_for("the imports", Duration::from_secs(900), || {
        let before = cpu(controllers)?;
        thread::sleep(Duration::from_secs(2));
        ensure!(
            cpu(controllers)? - before <= Duration::from_millis(30),
            "the controllers are busy"
        );
        let slices = east.request(
            "GET",
            &format!(
                "{SLICES}?resourceVersion=0&labelSelector=multicluster.kubernetes.io/service-name"
            ),
            &Value::Null,
        )?;
        let endpoints = slices["items"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|slice| slice["endpoints"].as_array())
            .flatten();
        tombolo_scenarios::equal(endpoints.count(), usize::try_from(services * ENDPOINTS)?)
    })
}

fn change(east: &Api, west: &Api, controllers: [Usage; 2], services: u32) -> Result<bool> {
    let mut slices = east.watch(&format!("{SLICES}?watch=1&resourceVersion=0&labelSelector=multicluster.kubernetes.io/service-name=s0"))?;
    let before = cpu(controllers)?;
    let trial = |number| {
        let hostname = format!("h{services}-{number}");
        let endpoints = Vec::from_iter(
            addresses(0).map(|address| json!({ "addresses": [address], "hostname": hostname })),
        );
        let started = Instant::now();
        west.request("PATCH", &format!("{SLICES}/s0"), &json!({ "endpoints": endpoints }))?;
        let shows = |event: &Result<Value>| {
            event
                .as_ref()
                .is_ok_and(|event| event["object"]["endpoints"][0]["hostname"] == *hostname)
        };
        slices.find(shows).context("the change never arrived").map(|_| started.elapsed())
    };
    let samples = (0..TRIALS).map(trial).collect::<Result<Vec<_>>>()?;
    println!(
        "Both controllers together took {:.1?} for each change",
        (cpu(controllers)? - before) / TRIALS
    );
    Ok(report("From a change in west to east's slice", &samples, [1000; 2]))
}

fn cpu([exporter, importer]: [Usage; 2]) -> Result<Duration> {
    Ok(exporter.cpu()? + importer.cpu()?)
}
