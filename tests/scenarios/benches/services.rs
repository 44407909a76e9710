//! How quickly exports take effect in another cluster, and how many DNS queries are answered.
//! The argument `first`, `weights`, `change`, `dns` or `many` runs that part alone.

use std::{
    collections::BTreeSet,
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tombolo_lab::{ClusterSpec, Host, in_parallel};
use tombolo_scenarios::{
    PATIENCE, Set,
    api::Api,
    contains,
    dns::{self, RecordType},
    equal, eventually,
    objects::{self, EXPORTS, IMPORTS, SERVICES, SLICES},
    percentile, report, time_until, traffic,
};

struct Bench {
    set: Set,
    east: Api,
    west: Api,
    client: Host,
    backend: Ipv4Addr,
}

/// Says whether its target was met.
type Part = fn(&Bench) -> Result<bool>;

fn main() -> Result<()> {
    // Every node's kube-proxy shares the machine with the API servers, so there is one gateway
    // and one worker on each side.
    let set = Set::start(&["east", "west"].map(|name| ClusterSpec::new(name).nodes(2)), "east")?;
    set.join_all(&["east", "west"].map(|member| (member, "--set gateway.count=1")))?;
    let (east, west) = (Api::open(set.cluster("east"))?, Api::open(set.cluster("west"))?);
    let (client, backend) = (set.pod("east", 2)?.network()?, set.pod("west", 2)?.ip());
    let bench = Bench { set, east, west, client, backend };
    let parts: [(&str, Part); 5] = [
        ("first", Bench::first_request),
        ("weights", Bench::weights_and_drains),
        ("change", Bench::endpoint_change),
        ("dns", Bench::dns),
        ("many", Bench::many_at_once),
    ];
    let only = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let names = parts.map(|(name, _)| name);
    ensure!(only.as_deref().is_none_or(|only| names.contains(&only)), "choose from {names:?}");
    let mut met = true;
    for (_, part) in parts.iter().filter(|(name, _)| only.as_ref().is_none_or(|only| only == name))
    {
        met &= part(&bench)?;
    }
    ensure!(met, "a target was missed");
    Ok(())
}

impl Bench {
    fn make_service(&self, name: &str) -> Result<()> {
        self.west.request("POST", SERVICES, &objects::service(name, objects::http_port()))?;
        self.west
            .request("POST", SLICES, &objects::slice(name, name, [self.backend.to_string()]))
            .map(drop)
    }

    /// From the command starting in west, until ten connections in a row from east's pod go the new way.
    fn weights_and_drains(&self) -> Result<bool> {
        let Self { set, client, .. } = self;
        for (cluster, flags) in [("west", "--weight 1000"), ("east", "--weight 20 --global")] {
            let spec = objects::with(
                objects::http_port(),
                &json!({ "selector": { "app": set.pod(cluster, 2)?.name() } }),
            );
            set.cluster(cluster).apply(&objects::service("moving", spec).to_string())?;
            set.tombolo(cluster, &format!("export service moving {flags}"))?;
        }
        let address = set.cluster_ip("east", "moving")?;
        let time = |words: &str, cluster: &str| {
            let started = Instant::now();
            set.tombolo("west", words)?;
            time_until(started, || {
                (0..10).try_for_each(|_| contains(&traffic::get(client, address, "/")?, cluster))
            })
        };
        let mut met = true;
        for (what, away, back) in [
            (
                "A changed weight",
                "export service moving --weight 1",
                "export service moving --weight 1000",
            ),
            (
                "A weight of 0, or its end",
                "export service moving --weight 0",
                "export service moving --weight 1000",
            ),
            ("A drain, or its end", "drain --yes", "undrain"),
        ] {
            time(back, "west")?;
            let trials = (0..10).flat_map(|_| [time(away, "east"), time(back, "west")]);
            met &= report(what, &trials.collect::<Result<Vec<_>>>()?, [2000; 2]);
        }
        ["east", "west"]
            .into_iter()
            .try_for_each(|it| set.kubectl(it, "delete serviceexport,service moving").map(drop))?;
        Ok(met)
    }

    fn first_request(&self) -> Result<bool> {
        let trial = |number| {
            let name = format!("first-{number}");
            self.make_service(&name)?;
            let mut imports = self.east.watch(&format!(
                "{IMPORTS}?watch=1&resourceVersion=0&fieldSelector=metadata.name={name}"
            ))?;
            let started = Instant::now();
            self.west.request("POST", EXPORTS, &objects::export(&name))?;
            let address = imports
                .find_map(|event| event.ok()?["object"]["spec"]["ips"][0].as_str()?.parse().ok());
            let address: Ipv4Addr = address.context("no import")?;
            while traffic::connect_within(&self.client, (address, 80), Duration::from_millis(20))
                .is_err()
            {
                ensure!(started.elapsed() < PATIENCE, "{address} never answers");
            }
            traffic::get(&self.client, address, "/").map(|_| started.elapsed())
        };
        let samples = (0..20).map(trial).collect::<Result<Vec<_>>>()?;
        let (median, worst) = (percentile(&samples, 0.5), percentile(&samples, 1.0));
        println!(
            "From export to the first request in east: median {median:.2?}, worst {worst:.2?} of 20 (target: median 2 s)"
        );
        Ok(median <= Duration::from_secs(2))
    }

    fn endpoint_change(&self) -> Result<bool> {
        let selector = "labelSelector=multicluster.kubernetes.io/service-name=first-0";
        let mut slices =
            self.east.watch(&format!("{SLICES}?watch=1&resourceVersion=0&{selector}"))?;
        let trial = |number| {
            let hostname = format!("h{number}");
            let change =
                json!({ "endpoints": [{ "addresses": [self.backend], "hostname": hostname }] });
            let started = Instant::now();
            self.west.request("PATCH", &format!("{SLICES}/first-0"), &change)?;
            let shows = |event: &Result<Value>| {
                event.as_ref().is_ok_and(|e| e["object"]["endpoints"][0]["hostname"] == *hostname)
            };
            slices.find(shows).context("the change never arrived").map(|_| started.elapsed())
        };
        let samples = (0..300).map(trial).collect::<Result<Vec<_>>>()?;
        let (median, p99) = (percentile(&samples, 0.5), percentile(&samples, 0.99));
        println!(
            "From an endpoint's change to east's slice: median {median:.1?}, p99 {p99:.1?} of 300 (target: p99 500 ms)"
        );
        Ok(p99 <= Duration::from_millis(500))
    }

    /// Each server is asked at its pod's address, from a pod on its own node.
    fn dns(&self) -> Result<bool> {
        let server = |namespace: &str, label: &str, port: u16, name: &'static str| {
            let pod =
                &self.set.json("east", &format!("-n {namespace} get pods -l {label}"))?["items"][0];
            let node = pod["spec"]["nodeName"]
                .as_str()
                .context("no node")?
                .trim_start_matches("east-")
                .parse()?;
            let address: Ipv4Addr =
                pod["status"]["podIP"].as_str().context("no address")?.parse()?;
            anyhow::Ok((self.set.pod("east", node)?.network()?, (address, port), name))
        };
        let ours = server(
            "tombolo-system",
            "app.kubernetes.io/component=controller",
            5353,
            "first-0.default.svc.clusterset.local.",
        )?;
        let coredns =
            server("kube-system", "k8s-app=kube-dns", 53, "kubernetes.default.svc.cluster.local.")?;
        let mut rates = [Vec::new(), Vec::new(), Vec::new()];
        for _ in 0..5 {
            for ((from, server, name), rates) in
                [&ours, &coredns, &coredns].into_iter().zip(&mut rates)
            {
                rates.push(answers_a_second(from, *server, name)?);
            }
        }
        let [ours, coredns, control] = rates.map(|mut rates| {
            rates.sort();
            rates[2]
        });
        println!(
            "DNS answers a second, median of 5: Tombolo {ours}, CoreDNS {coredns}, CoreDNS again {control} (target: as many)"
        );
        Ok(ours >= coredns)
    }

    fn many_at_once(&self) -> Result<bool> {
        const COUNT: usize = 1000;
        let for_all = |work: &(dyn Fn(&str) -> Result<()> + Sync)| {
            in_parallel(0..8, |worker| {
                (worker..COUNT).step_by(8).try_for_each(|n| work(&format!("many-{n}")))
            })
        };
        // Real nodes have cores of their own. Here their rewriting of rules would be all that is measured.
        for cluster in self.set.lab.clusters() {
            (1..=2).try_for_each(|node| cluster.stop_kube_proxy(node))?;
        }
        for_all(&|name| self.make_service(name))?;

        let imports = self.east.watch(&format!("{IMPORTS}?watch=1&resourceVersion=0"))?;
        let started = Instant::now();
        for_all(&|name| self.west.request("POST", EXPORTS, &objects::export(name)).map(drop))?;
        println!("West's API server took {COUNT} exports in {:.1?}", started.elapsed());
        let mut ready = BTreeSet::new();
        for event in imports.take_while(|_| started.elapsed() < PATIENCE) {
            let import = &event?["object"];
            let name = import["metadata"]["name"].as_str().unwrap_or_default();
            if name.starts_with("many-")
                && import["spec"]["ips"][0].is_string()
                && ready.insert(name.to_owned())
                && ready.len() == COUNT
            {
                break;
            }
        }
        let slices = format!(
            "{SLICES}?resourceVersion=0&labelSelector=multicluster.kubernetes.io/service-name"
        );
        eventually("the last slices", || {
            let count = self.east.request("GET", &slices, &Value::Null)?["items"]
                .as_array()
                .map_or(0, |all| {
                    all.iter()
                        .filter(|s| {
                            s["metadata"]["name"]
                                .as_str()
                                .is_some_and(|name| name.contains("-many-"))
                        })
                        .count()
                });
            equal(count, ready.len())
        })?;
        let taken = started.elapsed();
        println!(
            "{} of {COUNT} services exported at once are imported in east after {taken:.1?} (target: 60 s)",
            ready.len()
        );
        Ok(ready.len() == COUNT && taken <= Duration::from_secs(60))
    }
}

/// Keeps 32 queries under way for a second.
fn answers_a_second(from: &Host, server: (Ipv4Addr, u16), name: &str) -> Result<u32> {
    let (socket, question) = (dns::socket(from, server)?, dns::question(name, RecordType::A)?);
    let (mut reply, mut answers) = ([0; 512], 0);
    (0..32).try_for_each(|_| socket.send(&question).map(drop))?;
    let started = Instant::now();
    while started.elapsed() < Duration::from_secs(1) {
        socket.recv(&mut reply)?;
        ensure!(reply[3] & 0xf == 0 && reply[7] == 1, "{server:?} has no address for {name}");
        answers += 1;
        socket.send(&question)?;
    }
    Ok(answers)
}
