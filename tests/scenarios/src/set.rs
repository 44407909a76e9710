//! A lab with Tombolo's image, and the commands that a user would run on it.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    net::Ipv4Addr,
    process::{Command, Stdio},
    sync::{Mutex, PoisonError},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tombolo_lab::{Cluster, ClusterSpec, Lab, Pod, Run, figures::Usage, in_parallel, trace};

use crate::{contains, equal, eventually, kernel, repository};

pub const IMAGE: &str = "localhost/tombolo:dev";

pub struct Set {
    pub lab: Lab,
    /// The cluster whose API server is the broker.
    pub broker: &'static str,
    /// Flags for every install and upgrade of a member.
    pub values: &'static str,
    pods: Mutex<BTreeMap<(String, usize), Pod>>,
}

impl Set {
    pub fn start(clusters: &[ClusterSpec], broker: &'static str) -> Result<Self> {
        let image = repository("target/dist/tombolo.oci.tar");
        ensure!(image.exists(), "there is no image: run scripts/image");
        let lab = Lab::start(clusters)?;
        lab.load_image(image)?;
        Ok(Self { lab, broker, values: "", pods: Mutex::default() })
    }

    /// Starts the clusters with `values`, and joins them all. The last is the broker too.
    pub fn joined(members: &[(&'static str, usize)], values: &'static str) -> Result<Self> {
        let specs = Vec::from_iter(
            members.iter().map(|(name, nodes)| ClusterSpec::new(name).nodes(*nodes)),
        );
        let (broker, _) = members.last().context("no members")?;
        let set = Self { values, ..Self::start(&specs, broker)? };
        set.join_all(&Vec::from_iter(members.iter().map(|(name, _)| (*name, ""))))?;
        Ok(set)
    }

    /// Installs the broker, joins each member with its own flags, and waits for the tunnels.
    pub fn join_all(&self, members: &[(&str, &str)]) -> Result<()> {
        let names = Vec::from_iter(members.iter().map(|(name, _)| *name));
        self.tombolo(self.broker, "broker init")?;
        self.invite(&names.join(" "))?;
        in_parallel(members, |(member, flags)| self.join(member, flags))?;
        self.connected(&names)
    }

    pub fn cluster(&self, name: &str) -> &Cluster {
        self.lab.cluster(name)
    }

    /// `tombolo --context CLUSTER WORDS...` on the workstation, in the lab's scratch folder.
    pub fn command(&self, cluster: &str, words: &str) -> Command {
        let mut command = self.lab.command(repository("target/dist/tombolo"));
        command.args(["--context", cluster]).args(words.split_whitespace());
        command.current_dir(self.lab.dir()).stdin(Stdio::null());
        command
    }

    /// All that the command prints. An error holds the same.
    pub fn tombolo(&self, cluster: &str, words: &str) -> Result<String> {
        let started = Instant::now();
        let output = self.command(cluster, words).output()?;
        trace(started, || format!("tombolo {words} in {cluster}"));
        let printed =
            String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
        ensure!(output.status.success(), "`tombolo {words}` failed in {cluster}: {printed}");
        Ok(printed)
    }

    pub fn kubectl(&self, cluster: &str, words: &str) -> Result<String> {
        self.cluster(cluster).kubectl(&Vec::from_iter(words.split_whitespace()))
    }

    /// `kubectl get tombolo`, with `words` appended. kubectl knows a new category only after looking afresh.
    pub fn get_ours(&self, cluster: &str, words: &str) -> Result<String> {
        self.kubectl(cluster, "api-resources")?;
        self.kubectl(cluster, &format!("-n tombolo-system get tombolo{words}"))
    }

    pub fn json(&self, cluster: &str, words: &str) -> Result<Value> {
        self.cluster(cluster).kubectl_json(&Vec::from_iter(words.split_whitespace()))
    }

    /// Helm on the workstation, in the namespace of a member's release.
    pub fn helm(&self, cluster: &str, words: &str) -> Command {
        let mut helm = self.lab.command("helm");
        helm.args(["--kube-context", cluster, "-n", "tombolo-system"])
            .args(words.split_whitespace());
        helm.current_dir(self.lab.dir());
        helm
    }

    /// `helm VERB tombolo CHART` with the lab's image and the invitation in `file`.
    pub fn helm_chart(&self, cluster: &str, verb: &str, file: &str, flags: &str) -> Result<String> {
        let values =
            "--set image.repository=localhost/tombolo --set image.tag=dev --create-namespace";
        let words =
            format!("{verb} tombolo {values} --set-file invitation={file} {} {flags}", self.values);
        self.helm(cluster, &words).arg(repository("deploy/charts/tombolo")).run()
    }

    /// kubectl's own wait fails on a CRD that is absent, or so new that it has no conditions.
    pub fn until_established(&self, cluster: &str, crds: &str) -> Result<()> {
        let wait = format!("wait --for=condition=Established {crds}");
        eventually("the CRDs", || self.kubectl(cluster, &wait).map(drop))
    }

    pub fn invite(&self, member: &str) -> Result<String> {
        self.tombolo(self.broker, &format!("invite {member}"))
    }

    pub fn join(&self, member: &str, flags: &str) -> Result<String> {
        self.tombolo(
            member,
            &format!(
                "join {member}.invitation --image {IMAGE} --timeout 90s {} {flags}",
                self.values
            ),
        )
    }

    pub fn leave(&self, member: &str) -> Result<String> {
        self.tombolo(member, "leave --yes")
    }

    /// Waits until each of `members` routes to all the others, and reports no problem.
    pub fn connected(&self, members: &[&str]) -> Result<()> {
        let check = |member: &str| {
            let status = self.status(member)?;
            let problems = status.lines().filter(|line| line.starts_with('!'));
            ensure!(problems.count() == 0, "{status}");
            let mut others = members.iter().filter(|other| **other != member);
            others.try_for_each(|other| contains(&status, &format!("\n{other} Routed ")))
        };
        in_parallel(members, |member| eventually("the tunnels", || check(member))).map(drop)
    }

    /// Waits until the worker on node 3 spreads the traffic for `server` over so many gateways.
    pub fn gateways_in_use(&self, cluster: &str, server: &Pod, count: usize) -> Result<()> {
        eventually("the worker's route", || {
            equal(kernel::next_hops(&self.cluster(cluster).node(3), server)?, count)
        })
    }

    /// Waits until both gateways of east and of west carry the pods' traffic, on every lane.
    pub fn all_paths_in_use(&self, in_east: &Pod, in_west: &Pod) -> Result<()> {
        for (cluster, server) in [("east", in_west), ("west", in_east)] {
            let check =
                |node| equal(kernel::next_hops(&self.cluster(cluster).node(node), server)?, 2);
            eventually("every path", || (1..=3).try_for_each(check))?;
        }
        Ok(())
    }

    /// What `tombolo status` prints, with single spaces between its columns.
    pub fn status(&self, member: &str) -> Result<String> {
        let status = self.tombolo(member, "status")?;
        Ok(status
            .lines()
            .map(|line| Vec::from_iter(line.split_whitespace()).join(" ") + "\n")
            .collect())
    }

    /// Waits until `tombolo status` says `expected`.
    pub fn status_says(&self, member: &str, expected: &str) -> Result<()> {
        eventually(&format!("the status {expected:?}"), || {
            contains(&self.status(member)?, expected)
        })
    }

    /// The pod `web-NODE` on that node. It is started on first use.
    pub fn pod(&self, cluster: &str, node: usize) -> Result<Pod> {
        let mut pods = self.pods.lock().unwrap_or_else(PoisonError::into_inner);
        match pods.entry((cluster.to_owned(), node)) {
            Entry::Occupied(known) => Ok(known.get().clone()),
            Entry::Vacant(place) => Ok(place
                .insert(self.cluster(cluster).web_pod(&format!("web-{node}"), node)?)
                .clone()),
        }
    }

    /// After a reboot, pods have new containers and addresses.
    pub fn forget_pods(&self) {
        self.pods.lock().unwrap_or_else(PoisonError::into_inner).clear();
    }

    /// The processes of one component in `cluster`, by node.
    pub fn daemons(&self, cluster: &str, component: &str) -> Result<Vec<Usage>> {
        let pods = self.json(cluster, &format!("-n tombolo-system get pods -l app.kubernetes.io/component={component} --field-selector status.phase=Running --sort-by .spec.nodeName"))?;
        let usage = |pod: &Value| {
            let node = pod["spec"]["nodeName"]
                .as_str()
                .and_then(|name| name.rsplit('-').next())
                .context("no node")?;
            self.cluster(cluster)
                .container_pid(node.parse()?, pod["metadata"]["name"].as_str().context("no name")?)
                .map(Usage)
        };
        pods["items"].as_array().into_iter().flatten().map(usage).collect()
    }

    /// A node's address on Tombolo's devices.
    pub fn transit_address(&self, cluster: &str, node: usize) -> Result<Ipv4Addr> {
        let node =
            self.json(cluster, &format!("-n tombolo-system get transitnode {cluster}-{node}"))?;
        Ok(node["spec"]["transitAddresses"][0].as_str().context("it has none")?.parse()?)
    }

    /// Makes the Service `derived-nginx`, as Karmada would, backed by a pod of another cluster.
    pub fn derive_service(&self, cluster: &str, backend: &Pod) -> Result<Ipv4Addr> {
        self.cluster(cluster).apply(
            &include_str!("derived-nginx.yaml").replace("POD_IP", &backend.ip().to_string()),
        )?;
        self.cluster_ip(cluster, "derived-nginx")
    }

    pub fn cluster_ip(&self, cluster: &str, service: &str) -> Result<Ipv4Addr> {
        Ok(self
            .kubectl(cluster, &format!("get service {service} -o jsonpath={{.spec.clusterIP}}"))?
            .parse()?)
    }
}
