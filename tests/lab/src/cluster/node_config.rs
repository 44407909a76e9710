//! The settings of containerd, the kubelet and kube-proxy. `docs/lab.md` gives more of the reasons.

use std::path::Path;

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit};
use serde_json::{Value, json};

use super::{Cluster, node::Node, ranges::commas};
use crate::{ProxyMode, machine::quote, tools};

const RUNTIME: &str = "unix:///run/containerd/containerd.sock";

impl Cluster {
    pub(super) fn configure_node(&self, node: &Node) -> Result<()> {
        let (machine, name) = (&node.machine, node.host().name());
        let mut addresses = self.site.addresses(node.host());
        self.issue_node_certificate(node)?;
        addresses.retain(|address| address.is_ipv6() || !self.spec.ipv6_nodes);

        machine.write(
            "etc/containerd/config.toml",
            &containerd_config(&self.folder.script("runc.sh"))?,
        )?;
        machine.write("etc/lab/cni/10-pods.conflist", &self.cni_config(node).to_string())?;
        machine.write("etc/lab/kubelet.json", &self.kubelet_config(name)?.to_string())?;
        machine.write(
            "etc/lab/kube-proxy.json",
            &self.proxy_config(node, self.spec.proxy).to_string(),
        )?;

        let programs = self.with_programs()?;
        let mut kubelet = format!(
            "{programs}unshare --mount --propagation=unchanged {} --config=/etc/lab/kubelet.json --kubeconfig={name}.conf \
             --node-ip={} --housekeeping-interval=1m",
            quote(&self.folder.script("kubelet.sh")),
            commas(addresses)
        );
        if self.spec.is_oldest {
            kubelet +=
                &format!(" --container-runtime=remote --container-runtime-endpoint={RUNTIME}");
        }
        machine.add_service("containerd", self.pki.dir(), "containerd")?;
        machine.add_service("kubelet", self.pki.dir(), &kubelet)?;
        machine.add_service(
            "kube-proxy",
            self.pki.dir(),
            &format!("{programs}kube-proxy --config=/etc/lab/kube-proxy.json"),
        )
    }

    pub(super) fn issue_node_certificate(&self, node: &Node) -> Result<()> {
        let name = node.host().name();
        let subject = format!("/O=system:nodes/CN=system:node:{name}");
        let names =
            commas(self.site.addresses(node.host()).iter().map(|address| format!("IP:{address}")));
        self.pki.issue(name, &subject, Some(&format!("{names},DNS:{name}")))
    }

    pub(super) fn kubelet_config(&self, name: &str) -> Result<Value> {
        let file = |name: &str| self.pki.dir().join(name);
        let (_, most_open_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        Ok(json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": file("ca.crt")}},
            "tlsCertFile": file(&format!("{name}.crt")),
            "tlsPrivateKeyFile": file(&format!("{name}.key")),
            "clusterDNS": [self.ranges.dns_address()],
            "clusterDomain": "cluster.local",
            "containerRuntimeEndpoint": RUNTIME,
            "volumePluginDir": "/var/lib/flexvolume",
            // Make no memory cgroups.
            "cgroupDriver": "cgroupfs",
            "cgroupsPerQOS": false,
            "enforceNodeAllocatable": [],
            // Change nothing machine-wide, and need no CAP_SYS_RESOURCE.
            "protectKernelDefaults": true,
            "oomScoreAdj": 0,
            "maxOpenFiles": most_open_files,
            // The machine's swap and full disk are no concern of a node's, and a deleted image cannot be pulled again.
            "failSwapOn": false,
            "evictionHard": {"memory.available": "0%", "nodefs.available": "0%", "imagefs.available": "0%"},
            "imageGCHighThresholdPercent": 100,
        }))
    }

    pub(super) fn proxy_config(&self, node: &Node, mode: ProxyMode) -> Value {
        let mode = match mode {
            ProxyMode::Iptables => "iptables",
            ProxyMode::Nftables => "nftables",
            ProxyMode::Ipvs => "ipvs",
        };
        json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": self.pki.dir().join("kube-proxy.conf")},
            "mode": mode,
            "clusterCIDR": commas(node.shares.iter().map(|share| share.range)),
            // The size of the conntrack table is machine-wide.
            "conntrack": {"maxPerCore": 0},
            "oomScoreAdj": 0,
        })
    }
}

pub(super) fn containerd_config(runc: &Path) -> Result<String> {
    let (plugins, runc) = (json!(tools::file("cni")?), json!(runc));
    Ok(format!(
        r#"version = 2
# The first would make a folder in /opt, and the second would load a kernel module.
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:lab"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = {plugins}, conf_dir = "/etc/lab/cni" }}

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = {runc} }}
"#
    ))
}
