//! The settings of containerd, the kubelet and kube-proxy. `docs/lab.md` gives more of the reasons.

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit};
use serde_json::{Value, json};

use super::Cluster;
use super::node::Node;
use super::ranges::commas;
use crate::machine::quote;
use crate::{ProxyMode, tools};

impl Cluster {
    pub(super) fn configure_node(&self, node: &Node) -> Result<()> {
        let (machine, name) = (&node.machine, node.host().name());
        let mut addresses = self.site.addresses(node.host());
        let subject = format!("/O=system:nodes/CN=system:node:{name}");
        let names = commas(addresses.iter().map(|address| format!("IP:{address}")));
        self.pki.issue(name, &subject, Some(&format!("{names},DNS:{name}")))?;
        addresses.retain(|address| address.is_ipv6() || !self.spec.ipv6_nodes);

        machine.write("etc/containerd/config.toml", &self.containerd_config()?)?;
        machine.write("etc/lab/cni/10-pods.conflist", &self.cni_config(node).to_string())?;
        machine.write("etc/lab/kubelet.json", &self.kubelet_config(name)?.to_string())?;
        machine.write("etc/lab/kube-proxy.json", &self.proxy_config(node).to_string())?;

        let kubelet = format!(
            "unshare --mount --propagation=unchanged {} --config=/etc/lab/kubelet.json --kubeconfig={name}.conf \
             --node-ip={} --housekeeping-interval=1m",
            quote(&self.folder.script("kubelet.sh")),
            commas(addresses)
        );
        machine.add_service("containerd", self.pki.dir(), "containerd")?;
        machine.add_service("kubelet", self.pki.dir(), &kubelet)?;
        machine.add_service(
            "kube-proxy",
            self.pki.dir(),
            "kube-proxy --config=/etc/lab/kube-proxy.json",
        )
    }

    fn containerd_config(&self) -> Result<String> {
        let (plugins, runc) = (json!(tools::file("cni")?), json!(self.folder.script("runc.sh")));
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

    fn kubelet_config(&self, name: &str) -> Result<Value> {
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
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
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

    fn proxy_config(&self, node: &Node) -> Value {
        let mode = match self.spec.proxy {
            ProxyMode::Iptables => "iptables",
            ProxyMode::Nftables => "nftables",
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
