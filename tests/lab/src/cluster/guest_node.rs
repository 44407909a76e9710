//! A guest that is a whole node: containerd, the kubelet and kube-proxy on the distribution's kernel.

use std::fs;

use anyhow::{Context, Result, ensure};

use super::{Cluster, Guest, GuestSpec, cni::flannel, node::Node, node_config::containerd_config};
use crate::{Cni, PATIENCE, ProxyMode, images, machine::quote, tools, wait_for};

impl Cluster {
    /// Adds a node with the next number and the images loaded so far. It needs `scripts/tools --vm`.
    /// [`Self::web_pod`] takes its number, but it is none of [`Self::nodes`], and later nodes do not reach its pods.
    pub fn add_guest_node(&self, proxy: ProxyMode) -> Result<Guest> {
        ensure!(
            self.spec.cni == Cni::Flannel && self.spec.dual_stack.is_none(),
            "a guest has only flannel and IPv4"
        );
        let node = self.plan_node(Vec::new(), None)?;
        let peers = {
            let mut nodes = self.lock_nodes();
            nodes.present.retain(|other| other.number != node.number);
            nodes.present.clone()
        };
        self.issue_node_certificate(&node)?;
        peers.iter().try_for_each(|peer| self.add_peer(peer, &node))?;
        self.create_node_objects(std::slice::from_ref(&node))?;

        let spec = self.guest_node_files(&node, &peers, proxy)?;
        let guest = self.boot_guest_at(
            spec,
            node.host().address(),
            &["guest/root.cpio", "guest-node.cpio"],
        )?;
        guest.sh(&format!("/node.sh {} {}", quote(&tools::file("")?), quote(self.pki.dir())))?;
        wait_for(&format!("the node {}", guest.name()), PATIENCE, || {
            guest.sh("wget -qO- http://127.0.0.1:10256/healthz")?;
            self.node_is_ready(&node)
        })
        .with_context(|| guest.sh("tail -n 15 /var/log/*.log").unwrap_or_default())?;
        Ok(guest)
    }

    fn guest_node_files(&self, node: &Node, peers: &[Node], proxy: ProxyMode) -> Result<GuestSpec> {
        let (name, address) = (node.host().name(), node.host().address());
        let mut kubelet = self.kubelet_config(name)?;
        // Its kernel is its own to change, and its disk is memory.
        kubelet["cgroupsPerQOS"] = true.into();
        kubelet["protectKernelDefaults"] = false.into();
        kubelet["localStorageCapacityIsolation"] = false.into();
        let mut spec = GuestSpec::new(name)
            .file("/node.sh", include_str!("../../boot/guest-node.sh"))
            .file("/etc/hosts", format!("127.0.0.1 localhost\n{address} {name}\n"))
            .file("/etc/passwd", "root:x:0:0::/root:/bin/sh\n")
            .file("/etc/machine-id", format!("{:032x}\n", address.to_bits()))
            .file("/etc/resolv.conf", format!("nameserver {}\n", self.control_plane().address()))
            .file("/etc/containerd/config.toml", containerd_config(&tools::path("runc")?)?)
            .file("/etc/lab/cni/10-pods.conflist", self.cni_config(node).to_string())
            .file("/etc/lab/kubelet.json", kubelet.to_string())
            .file("/etc/lab/kube-proxy.json", self.proxy_config(node, proxy).to_string())
            .file("/etc/lab/pod-network.sh", flannel::script(node, peers));
        for entry in fs::read_dir(self.pki.dir())? {
            let path = entry?.path();
            spec = spec.file(&path.to_string_lossy(), fs::read(&path)?);
        }
        for (number, image) in images::all(&self.folder)?.iter().enumerate() {
            spec = spec.file(&format!("/images/{number:04}.tar"), fs::read(image)?);
        }
        Ok(spec)
    }
}
