//! A cluster of 100 and then 1,000 nodes with 30 pods each, of which a gateway and a worker are real.

use std::{
    io::{Read, Write},
    net::Ipv4Addr,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tombolo_lab::{ClusterSpec, Host, figures::Usage};
use tombolo_scenarios::{
    Set,
    api::Api,
    equal, eventually,
    kernel::{self, Routes},
    report, traffic,
};

struct Bench {
    set: Set,
    east: Api,
    controller: Usage,
    /// With the real ones.
    count: u32,
}

const PODS_A_NODE: u32 = 30;
const TRIALS: u32 = 15;

fn main() -> Result<()> {
    let mut set = Set::start(
        &[
            ClusterSpec::new("east").nodes(2).pod_range("10.8.0.0/13"),
            ClusterSpec::new("west").nodes(1),
        ],
        "west",
    )?;
    set.values = "--set gateway.count=1 --set controller.replicas=1";
    // West would see the pods of later nodes under an alias, unless east declares its whole range.
    set.join_all(&[("east", "--pod-cidr 10.8.0.0/13"), ("west", "")])?;
    let (client, server) = (set.pod("east", 2)?, set.pod("west", 1)?);
    set.cluster("east").stop_controller_manager()?;
    let mut bench = Bench {
        east: Api::open(set.cluster("east"))?,
        controller: set.daemons("east", "controller")?[0],
        count: 2,
        set,
    };

    let (mut is_met, mut states) = (true, Vec::new());
    for size in [100, 1000] {
        println!("== {size} nodes");
        bench.grow_to(size)?;
        traffic::flows_between(&client, &server)?;
        let worker = bench.set.cluster("east").node(2);
        states.push(kernel::full_state(&worker)?.lines().count());
        println!(
            "A worker has {:?} lines of kernel state and {} bytes of inputs, and its agent {:.1} MiB; the controller's peak is {:.0} MiB",
            states.last().context("none")?,
            worker.sh("wc -c </var/lib/tombolo/route-agent-inputs.json")?.trim(),
            bench.set.daemons("east", "route-agent")?[1].mebibytes("VmRSS")?,
            bench.controller.mebibytes("VmHWM")?
        );
        is_met &= bench.new_nodes(&worker)?;
        bench.pod_changes()?;
    }
    println!(
        "The worker's state {} with the cluster (target: it does not)",
        if states[1] > states[0] { "grew" } else { "did not grow" }
    );
    ensure!(is_met && states[1] <= states[0], "a target was missed");
    Ok(())
}

impl Bench {
    fn grow_to(&mut self, size: u32) -> Result<()> {
        for number in self.count..size {
            self.add_node(number)?;
            self.store_pods(number)?;
        }
        self.count = size;
        let gateway = self.set.cluster("east").node(1);
        eventually("every route", || {
            equal(
                gateway
                    .sh("ip route show table 7102 | grep -c '^10.*/24 via'")?
                    .trim()
                    .parse::<u32>()?,
                size - 1,
            )
        })
    }

    fn add_node(&self, number: u32) -> Result<()> {
        let status = json!({ "addresses": [{ "type": "InternalIP", "address": Ipv4Addr::from_bits(172 << 24 | 30 << 16 | number) }], "conditions": [{ "type": "Ready", "status": "True" }] });
        let metadata = json!({ "name": format!("generated-{number}"), "labels": { "tombolo.dev/gateway": "false" } });
        let spec = json!({ "podCIDRs": [format!("{}/24", pod_address(number, 0))] });
        self.east
            .request(
                "POST",
                "/api/v1/nodes",
                &json!({ "metadata": metadata, "spec": spec, "status": status }),
            )
            .map(drop)
    }

    /// Straight into etcd, from where the API server serves them. Through it, each would take two slow writes.
    fn store_pods(&self, node: u32) -> Result<()> {
        let put = |number| {
            let (name, address) = (format!("p-{node}-{number}"), pod_address(node, number));
            let pod = json!({
                "apiVersion": "v1", "kind": "Pod",
                "metadata": { "name": name, "namespace": "default", "uid": name, "creationTimestamp": "2026-01-01T00:00:00Z", "labels": { "app": "generated" } },
                "spec": { "nodeName": format!("generated-{node}"), "containers": [{ "name": "app", "image": "localhost/busybox:lab" }] },
                "status": { "phase": "Running", "podIP": address, "podIPs": [{ "ip": address }] },
            });
            json!({ "requestPut": { "key": BASE64_STANDARD.encode(format!("/registry/pods/default/{name}")), "value": BASE64_STANDARD.encode(pod.to_string()) } })
        };
        let body = json!({ "success": Vec::from_iter((1..=PODS_A_NODE).map(put)) }).to_string();
        let (mut etcd, mut answer) = (
            traffic::connect(
                &self.set.cluster("east").control_plane(),
                (Ipv4Addr::LOCALHOST, 2379),
            )?,
            String::new(),
        );
        etcd.write_all(
            format!("POST /v3/kv/txn HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len())
                .as_bytes(),
        )?;
        etcd.read_to_string(&mut answer)?;
        tombolo_scenarios::contains(&answer, r#""succeeded":true"#)
    }

    fn new_nodes(&mut self, worker: &Host) -> Result<bool> {
        let (here, there) = (self.set.cluster("east").node(1), self.set.pod("west", 1)?.network()?);
        let mut routes = Routes::watch(&here)?;
        let (mut samples, cpu, bytes) = (Vec::new(), self.controller.cpu()?, api_bytes(worker)?);
        for number in self.count..self.count + TRIALS {
            routes.forget();
            let started = Instant::now();
            self.add_node(number)?;
            routes.wait_for(&format!("{}/24 table 7102", pod_address(number, 0)))?;
            let west = self.set.cluster("west").node(1);
            samples.push(tombolo_scenarios::time_until(started, || {
                tombolo_scenarios::contains(
                    &west.run(&["ip", "route", "get", &pod_address(number, 1).to_string()])?,
                    "cni-tombolo-wg0",
                )
            })?);
            traffic::ping(&there, self.set.pod("east", 2)?.ip())?;
        }
        self.count += TRIALS;
        println!(
            "For each new node, the controller took {:.0?}, and the worker's agent read {} bytes from the API server",
            (self.controller.cpu()? - cpu) / TRIALS,
            (api_bytes(worker)? - bytes) / u64::from(TRIALS)
        );
        Ok(report(
            "From a new Node until both clusters' gateways route its pods",
            &samples,
            [1000; 2],
        ))
    }

    fn pod_changes(&self) -> Result<()> {
        const CHANGES: u32 = 500;
        let before = self.controller.cpu()?;
        for change in 0..CHANGES {
            let (node, address) = (
                2 + change % 50,
                pod_address(2 + change % 50, 100 + (self.count / 100 + change / 50) % 100),
            );
            let status: Value =
                json!({ "status": { "podIP": address, "podIPs": [{ "ip": address }] } });
            self.east.request(
                "PATCH",
                &format!("/api/v1/namespaces/default/pods/p-{node}-1/status"),
                &status,
            )?;
        }
        println!(
            "For each pod that gets a new address, the controller took {:.1?}",
            (self.controller.cpu()? - before) / CHANGES
        );
        Ok(())
    }
}

fn pod_address(node: u32, pod: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits((10 << 24 | 8 << 16) + (node << 8) + pod)
}

/// What the route agent's connections to the API server have received.
fn api_bytes(worker: &Host) -> Result<u64> {
    let sockets = worker.sh("ss -Htinp dport = :443 | grep -A1 '\"tombolo\"'")?;
    Ok(sockets
        .split_whitespace()
        .filter_map(|word| word.strip_prefix("bytes_received:")?.parse::<u64>().ok())
        .sum())
}
