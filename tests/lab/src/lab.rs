//! Several clusters around one WAN.

use std::{ffi::OsStr, fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

use crate::{
    Cluster, ClusterSpec, Host, KeptLab, Network,
    client::Client,
    cluster::pki::write_kubeconfig,
    command::{Run, local},
    images, in_parallel, machine, site, tools,
};

/// Running clusters. They go when this is dropped or this process dies, unless they are [kept](Self::keep).
#[derive(Debug)]
pub struct Lab {
    clusters: Vec<Cluster>,
    wan: Host,
    workstation: Host,
    client: Client,
    network: Network,
}

/// The default service ranges begin where the 101st pod range would be.
const MAX_CLUSTERS: usize = 100;
/// The WAN's device `to-NAME` must fit in 15 characters.
const MAX_NAME_LENGTH: usize = 12;

impl Lab {
    /// Starts all clusters at once, and waits until their nodes and DNS are ready. It replaces a kept lab.
    pub fn start(specs: &[ClusterSpec]) -> Result<Self> {
        check_names(specs)?;
        tools::file("images/coredns.tar")?;
        let has_bridge_filter = Path::new("/proc/sys/net/bridge").exists();
        ensure!(
            has_bridge_filter,
            "Services need the kernel module br_netfilter: run `scripts/tools`"
        );
        while let Some(kept) = KeptLab::find() {
            eprintln!("lab: removing the lab that an earlier run kept");
            kept.remove()?;
        }
        let network = Network::new()?;
        let folder = network.folder();
        machine::install_scripts(folder)?;
        let (wan, workstation) = site::create_wan(folder)?;
        let clusters = in_parallel(specs.iter().zip(1..), |(spec, number)| {
            Cluster::start(spec, number, folder, &wan)
                .with_context(|| format!("cannot start cluster {}", spec.name))
        })?;
        let lab =
            Self { clusters, wan, workstation, client: Client::on_workstation(folder), network };
        lab.write_kubeconfig().map(|()| lab)
    }

    /// Gives a cluster without nodes a new certificate authority. Its tokens stay valid.
    pub fn replace_authority(&self, cluster: &str) -> Result<()> {
        self.cluster(cluster).replace_authority()?;
        self.write_kubeconfig()
    }

    fn write_kubeconfig(&self) -> Result<()> {
        write_kubeconfig(
            self.kubeconfig(),
            &self.clusters.iter().map(Cluster::pki).collect::<Vec<_>>(),
            "admin",
        )
    }

    /// # Panics
    ///
    /// If the lab has no such cluster.
    #[track_caller]
    pub fn cluster(&self, name: &str) -> &Cluster {
        let Some(cluster) = self.clusters.iter().find(|cluster| cluster.name() == name) else {
            panic!("the lab has no cluster {name}");
        };
        cluster
    }

    pub fn clusters(&self) -> &[Cluster] {
        &self.clusters
    }

    /// The router between the sites. Its device `to-NAME` leads to the cluster of that name.
    pub fn wan(&self) -> Host {
        self.wan.clone()
    }

    /// The host on the WAN where [`command`](Self::command) runs.
    pub fn workstation(&self) -> Host {
        self.workstation.clone()
    }

    /// For hosts and cables beyond those of the clusters.
    pub fn network(&self) -> &Network {
        &self.network
    }

    /// Imports an OCI archive on every node, including those that are added or powered on later.
    pub fn load_image(&self, archive: impl AsRef<Path>) -> Result<()> {
        images::load(self.network.folder(), archive.as_ref())
    }

    /// An administrator's kubeconfig with a context for each cluster, named after it.
    pub fn kubeconfig(&self) -> &Path {
        self.client.kubeconfig()
    }

    /// A command on a user's workstation, which reaches every API server and has the lab's kubeconfig.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.client.command(program)
    }

    /// A folder for scratch files, which goes with the lab.
    pub fn dir(&self) -> &Path {
        self.network.dir()
    }

    /// Leaves the lab up after this process ends, until `lab down` or the start of another lab.
    pub fn keep(&self) -> Result<()> {
        self.network.folder().keep()
    }

    /// Copies the logs of every component and pod into `dir`, with each cluster's pods and events.
    pub fn collect_logs(&self, dir: impl AsRef<Path>) -> Result<()> {
        let (dir, folder) = (dir.as_ref(), self.network.folder());
        fs::create_dir_all(dir).with_context(|| format!("cannot make {}", dir.display()))?;
        for cluster in &self.clusters {
            let state = cluster.kubectl(&[
                "get",
                "nodes,pods,events",
                "-A",
                "-o",
                "wide",
                "--request-timeout=5s",
            ]);
            let state = state.unwrap_or_else(|error| format!("{error:#}"));
            fs::write(dir.join(format!("{}.txt", cluster.name())), state)?;
        }
        // A pod may be deleted during one copy, which must not cost the others.
        let copies = in_parallel(folder.machine_names(), |name| {
            // `containers` holds only links into `pods`.
            let copy = r#"mkdir -p "$2" && cp -RT "$1" "$2" && rm -rf "$2/containers""#;
            local("sh")
                .args(["-c", copy, "copy"])
                .arg(folder.machine(&name).join("log"))
                .arg(dir.join(&name))
                .run()
        });
        copies.map(drop)
    }

    /// Instructions for a person who wants to look around a kept lab.
    pub fn how_to_enter(&self) -> String {
        let lab = "cargo run -qp tombolo-lab --";
        let context = self.clusters.first().map_or("CLUSTER", Cluster::name);
        let machines = self.network.folder().machine_names();
        let machine = machines.first().map_or("wan", String::as_str);
        format!(
            "{lab} run bash    # a shell with kubectl and helm: try `kubectl --context {context} get pods -A`\n\
             {lab} exec {machine} ip route    # also wan, {context}-router, {}\n\
             {lab} down",
            machines.get(1..).unwrap_or_default().join(", ")
        )
    }
}

fn check_names(specs: &[ClusterSpec]) -> Result<()> {
    ensure!(specs.len() <= MAX_CLUSTERS, "a lab has room for {MAX_CLUSTERS} clusters");
    for (index, ClusterSpec { name, .. }) in specs.iter().enumerate() {
        let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        ensure!(
            (1..=MAX_NAME_LENGTH).contains(&name.len())
                && name.chars().all(is_allowed)
                && !name.starts_with('-'),
            "{name:?} is no cluster name: use up to {MAX_NAME_LENGTH} lower-case letters, digits and dashes"
        );
        ensure!(
            specs[..index].iter().all(|other| other.name != *name),
            "two clusters are named {name}"
        );
    }
    Ok(())
}
