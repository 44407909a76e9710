//! What to start.

/// The wanted shape of a cluster.
#[derive(Clone, Debug)]
pub struct ClusterSpec {
    pub(crate) name: String,
    pub(crate) nodes: usize,
    pub(crate) proxy: ProxyMode,
    pub(crate) pod_range: Option<String>,
    pub(crate) service_range: Option<String>,
    pub(crate) service_cidr_api: bool,
}

/// How kube-proxy programs the nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyMode {
    Iptables,
    Nftables,
}

impl ClusterSpec {
    /// Two nodes with kube-proxy in iptables mode.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            nodes: 2,
            proxy: ProxyMode::Iptables,
            pod_range: None,
            service_range: None,
            service_cidr_api: true,
        }
    }

    /// With no nodes, the cluster is a control plane alone.
    pub fn nodes(self, nodes: usize) -> Self {
        Self { nodes, ..self }
    }

    pub fn proxy(self, proxy: ProxyMode) -> Self {
        Self { proxy, ..self }
    }

    /// By default, the lab's Nth cluster has 10.N.0.0/16.
    pub fn pod_range(self, range: &str) -> Self {
        Self { pod_range: Some(range.to_owned()), ..self }
    }

    /// By default, the lab's Nth cluster has 10.(100 + N).0.0/16.
    pub fn service_range(self, range: &str) -> Self {
        Self { service_range: Some(range.to_owned()), ..self }
    }

    /// Makes the control plane behave as Kubernetes 1.32, which serves no ServiceCIDR API.
    pub fn without_service_cidr_api(self) -> Self {
        Self { service_cidr_api: false, ..self }
    }
}
