//! What `scripts/demo` shows. Every step checks its result.

use std::{env, process::ExitCode, time::Instant};

use anyhow::{Result, ensure};
use tombolo_lab::{ClusterSpec, Pod, ProxyMode, in_parallel, wait_for};
use tombolo_scenarios::{
    IMAGE, PATIENCE, Set, contains, equal, eventually, flows::Flows, losses::Loss, traffic,
};

struct Demo {
    started: Instant,
    step: u8,
}

fn main() -> ExitCode {
    let keep = env::args().any(|argument| argument == "--keep");
    match (Demo { started: Instant::now(), step: 0 }).run(keep) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("the demo failed: {error:#}");
            ExitCode::FAILURE
        }
    }
}

impl Demo {
    fn run(&mut self, keep: bool) -> Result<()> {
        println!(
            "Starting two Kubernetes clusters of three nodes each, east and west (about 20 s)"
        );
        let west = ClusterSpec::new("west").nodes(3).proxy(ProxyMode::Nftables);
        let set = Set::start(&[ClusterSpec::new("east").nodes(3), west], "east")?;
        if keep {
            set.lab.keep()?;
        }
        let pods = in_parallel([("east", "caller"), ("west", "nginx")], |(cluster, name)| {
            set.cluster(cluster).web_pod(name, 3)
        })?;
        let (client, server) = (&pods[0], &pods[1]);
        self.join(&set, client, server)?;
        self.send_traffic(&set, client, server)?;
        self.lose_gateway(&set, client, server)?;
        self.export(&set, client)?;

        self.step("The status shows the clusters, the gateways and each tunnel");
        set.connected(&["east", "west"])?;
        tombolo(&set, "east", "status")?;

        if keep {
            println!(
                "\nThe clusters stay up. East is the broker too, so write east where the manual has hub."
            );
            println!("From the repository:\n");
            println!("export PATH=$PWD/target/dist:$PATH IMAGE={IMAGE}");
            println!("{}", set.lab.how_to_enter());
        } else {
            println!("\nDone. Removing the clusters; --keep would leave them up.");
        }
        Ok(())
    }

    fn join(&mut self, set: &Set, client: &Pod, server: &Pod) -> Result<()> {
        self.step("A pod in east cannot reach a pod in west");
        let ping = in_pod(client, &format!("ping -c1 -W1 {}", server.ip()));
        ensure!(ping.is_err(), "it can");
        println!("no answer");

        self.step("East's API server becomes the broker, and invites both clusters");
        tombolo(set, "east", "broker init")?;
        tombolo(set, "east", "invite east west")?;

        self.step("East joins with tombolo, and west with plain Helm");
        tombolo(set, "east", &format!("join east.invitation --image {IMAGE}"))?;
        println!(
            "$ helm --kube-context west install tombolo deploy/charts/tombolo -n tombolo-system --create-namespace \\\n    \
             --set-file invitation=west.invitation --set image.repository=localhost/tombolo --set image.tag=dev"
        );
        print!("{}", set.helm_chart("west", "install", "west.invitation", "")?);
        println!("Waiting for the tunnels");
        set.connected(&["east", "west"])?;
        // Any change to the pod makes the kubelet hand over CoreDNS's new ConfigMap a minute sooner.
        let nudge = "-n kube-system annotate pods -l k8s-app=kube-dns demo=nudge";
        ["east", "west"].into_iter().try_for_each(|cluster| set.kubectl(cluster, nudge).map(drop))
    }

    fn send_traffic(&mut self, set: &Set, client: &Pod, server: &Pod) -> Result<()> {
        self.step("Pods on east-3 and west-3, which are no gateways, reach each other");
        traffic::flows_between(client, server)?;
        for (from, to) in [(client, server), (server, client)] {
            in_pod(from, &format!("ping -c1 -W3 {}", to.ip()))?;
            in_pod(from, &format!("wget -qO- http://{}/", to.ip()))?;
            let seen = in_pod(from, &format!("wget -qO- http://{}/cgi-bin/client", to.ip()))?;
            equal(seen, from.ip().to_string())?;
            println!("The server saw {}'s own address.\n", from.name());
        }

        self.step("A Karmada-style Service in east leads to the pod in west");
        let address = set.derive_service("east", server)?;
        println!(
            "$ kubectl --context east get service/derived-nginx endpointslice/imported-west-nginx"
        );
        print!(
            "{}",
            set.kubectl("east", "get service/derived-nginx endpointslice/imported-west-nginx")?
        );
        eventually("kube-proxy", || traffic::get(&client.network()?, address, "/"))?;
        contains(&in_pod(client, &format!("wget -qO- http://{address}/"))?, "west/nginx")
    }

    fn lose_gateway(&mut self, set: &Set, client: &Pod, server: &Pod) -> Result<()> {
        self.step("A gateway's cable is cut under traffic, and no connection breaks");
        set.all_paths_in_use(client, server)?;
        let flows = Flows::start(client, server)?;
        let _cut = Loss::CableCut.stage(set.cluster("east"), 1)?;
        let gap = flows.all_pass()?.longest_gap;
        println!(
            "Cut east-1 off. Every TCP connection lives on, and no UDP flow paused for more than {gap:.0?}."
        );
        Ok(())
    }

    fn export(&mut self, set: &Set, client: &Pod) -> Result<()> {
        self.step("West exports a Service, and east reaches it by its clusterset name");
        println!(
            "Waiting for CoreDNS to load the block that Tombolo added (it looks about twice a minute)"
        );
        in_parallel(["east", "west"], |cluster| {
            wait_for("CoreDNS", 2 * PATIENCE, || {
                contains(&set.status(cluster)?, "clusterset.local: resolve.")
            })
        })?;
        println!("$ kubectl --context west expose pod nginx --port 80");
        print!("{}", set.kubectl("west", "expose pod nginx --port 80")?);
        tombolo(set, "west", "export service nginx")?;
        let url = "http://nginx.default.svc.clusterset.local/";
        eventually("the import", || client.exec(&["timeout", "3", "wget", "-qO-", url]))?;
        contains(&in_pod(client, &format!("wget -qO- {url}"))?, "west/nginx")
    }

    fn step(&mut self, title: &str) {
        self.step += 1;
        println!("\n== {}. {title} [{} s]\n", self.step, self.started.elapsed().as_secs());
    }
}

fn tombolo(set: &Set, cluster: &str, words: &str) -> Result<()> {
    println!("$ tombolo --context {cluster} {words}");
    ensure!(set.command(cluster, words).status()?.success(), "`tombolo {words}` failed");
    Ok(())
}

fn in_pod(pod: &Pod, words: &str) -> Result<String> {
    println!("{}$ {words}", pod.name());
    let output = pod.exec(&Vec::from_iter(words.split_whitespace()))?;
    println!("{}", output.split("\n\n").next().unwrap_or_default().trim_end());
    Ok(output)
}
