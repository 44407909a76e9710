//! Things that go wrong with a cluster.

use anyhow::{Result, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::{Cluster, containers, control_plane::API_SERVER};

impl Cluster {
    /// Cuts a node's power: its processes and all its kernel network state are lost, and its disk is kept.
    pub fn power_off(&self, node: usize) -> Result<()> {
        let node = self.find_node(node)?;
        self.lock_nodes().networked.remove(&node.number);
        node.machine.power_off(&self.site)
    }

    /// Boots a node with its pod network set up again. Its pods come back later, with new addresses.
    pub fn power_on(&self, node: usize) -> Result<()> {
        self.power_on_without_pod_network(node)?;
        self.start_pod_network(node)
    }

    /// Sets up the CNI's devices, routes and rules.
    pub fn start_pod_network(&self, node: usize) -> Result<()> {
        self.set_up_pod_network(&self.find_node(node)?)
    }

    pub fn power_on_without_pod_network(&self, node: usize) -> Result<()> {
        let node = self.find_node(node)?;
        ensure!(!node.machine.is_on(), "{} is already on", node.host().name());
        self.boot_node(&node)
    }

    pub fn reboot_node(&self, node: usize) -> Result<()> {
        self.power_off(node)?;
        self.power_on(node)
    }

    /// Takes the carrier from a node's `eth0`.
    pub fn cut_cable(&self, node: usize) -> Result<()> {
        self.site.set_carrier(self.find_node(node)?.host(), false)
    }

    pub fn mend_cable(&self, node: usize) -> Result<()> {
        self.site.set_carrier(self.find_node(node)?.host(), true)
    }

    /// Kills a node's kube-proxy for good. Its rules stay as they are.
    pub fn stop_kube_proxy(&self, node: usize) -> Result<()> {
        self.find_node(node)?.machine.stop("kube-proxy")
    }

    /// Kills the controller manager for good, so that it leaves generated nodes and pods alone.
    pub fn stop_controller_manager(&self) -> Result<()> {
        self.control_plane.stop("kube-controller-manager")
    }

    /// Kills the API server. Connections to it are refused from then on.
    pub fn stop_api_server(&self) -> Result<()> {
        self.control_plane.stop(API_SERVER)
    }

    /// Starts a stopped API server, and waits until it is ready.
    pub fn start_api_server(&self) -> Result<()> {
        self.control_plane.release(API_SERVER)?;
        self.wait_for_api_server()
    }

    /// This machine's id for the main process of the one running container whose pod's name has this prefix.
    /// It needs no API server.
    pub fn container_pid(&self, node: usize, pod_prefix: &str) -> Result<u32> {
        let host = self.find_node(node)?.host().clone();
        containers::pid(&host, &containers::find(&host, pod_prefix)?)
    }

    /// Signals the process that [`container_pid`](Self::container_pid) finds.
    pub fn signal_container(&self, node: usize, pod_prefix: &str, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.container_pid(node, pod_prefix)?.try_into()?), signal)?)
    }
}
