//! Reads the pod ranges that a cluster's CNI declares, where it has such settings.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
};
use serde_json::Value;
use tombolo_api::Range;
use tombolo_daemon::api::{bounded, found};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cni {
    pub pools: Vec<Range>,
    pub is_calico: bool,
    /// Pods' packets never meet the host's routes, and so never Tombolo's.
    pub bypasses_host_routes: bool,
}

/// What to tell the user of [`Cni::bypasses_host_routes`].
pub const BYPASS: &str = "Cilium's BPF host routing takes pods' packets past the host's routes, and so past Tombolo. Give Cilium the value bpf.hostLegacyRouting=true";

type Data = BTreeMap<String, String>;

impl Cni {
    pub async fn read(client: &Client) -> Result<Self> {
        let mut cni = Self::default();
        for namespace in ["kube-flannel", "kube-system"] {
            cni.pools
                .extend(flannel_pools(&config_map(client, namespace, "kube-flannel-cfg").await?));
        }
        for namespace in ["cilium", "kube-system"] {
            let settings = config_map(client, namespace, "cilium-config").await?;
            cni.pools.extend(cilium_pools(&settings));
            cni.bypasses_host_routes |= cilium_bypasses_host_routes(&settings);
        }
        let kind = GroupVersionKind::gvk("crd.projectcalico.org", "v1", "IPPool");
        let pools = Api::<DynamicObject>::all_with(
            client.clone(),
            &ApiResource::from_gvk_with_plural(&kind, "ippools"),
        );
        for pool in found(bounded(pools.list(&ListParams::default())).await)?.into_iter().flatten()
        {
            cni.is_calico = true;
            cni.pools.extend(calico_pool(&pool.data["spec"]));
        }
        Ok(cni)
    }
}

/// Empty if there is none.
pub async fn config_map(client: &Client, namespace: &str, name: &str) -> Result<Data> {
    let map =
        bounded(Api::<ConfigMap>::namespaced(client.clone(), namespace).get_opt(name)).await?;
    Ok(map.and_then(|map| map.data).unwrap_or_default())
}

fn flannel_pools(settings: &Data) -> Vec<Range> {
    let network: Value = settings
        .get("net-conf.json")
        .and_then(|json| serde_json::from_str(json).ok())
        .unwrap_or_default();
    ["Network", "IPv6Network"]
        .into_iter()
        .filter_map(|key| network[key].as_str()?.parse().ok())
        .collect()
}

fn cilium_pools(settings: &Data) -> Vec<Range> {
    let is_in_use = settings.get("ipam").is_none_or(|mode| mode == "cluster-pool");
    let lists = ["cluster-pool-ipv4-cidr", "cluster-pool-ipv6-cidr"]
        .into_iter()
        .filter_map(|key| settings.get(key))
        .filter(|_| is_in_use);
    lists.flat_map(|list| list.split([' ', ','])).filter_map(|range| range.parse().ok()).collect()
}

fn cilium_bypasses_host_routes(settings: &Data) -> bool {
    let is_on = |key: &str| {
        settings.get(key).is_some_and(|value| ["true", "strict"].contains(&value.as_str()))
    };
    is_on("enable-bpf-masquerade")
        && is_on("kube-proxy-replacement")
        && !is_on("enable-host-legacy-routing")
}

/// A disabled pool often names another network, only to keep Calico from masquerading toward it.
fn calico_pool(spec: &Value) -> Option<Range> {
    let is_for_pods = spec["allowedUses"]
        .as_array()
        .is_none_or(|uses| uses.is_empty() || uses.iter().any(|purpose| purpose == "Workload"));
    spec["cidr"].as_str().filter(|_| is_for_pods && spec["disabled"] != true)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tombolo_api::text::list;

    use super::*;

    fn data(value: Value) -> Data {
        serde_json::from_value(value).unwrap()
    }

    #[test]
    fn flannels_and_ciliums_pools_are_read_in_both_families() {
        let network = r#"{"Network": "10.244.0.0/16", "IPv6Network": "fd00::/56", "Backend": {"Type": "vxlan"}}"#;
        assert_eq!(
            list(flannel_pools(&data(json!({ "net-conf.json": network })))),
            "10.244.0.0/16, fd00::/56"
        );
        assert_eq!(flannel_pools(&data(json!({ "net-conf.json": "{" }))), []);
        let cilium = |ipam| {
            list(cilium_pools(&data(
                json!({ "ipam": ipam, "cluster-pool-ipv4-cidr": "10.1.0.0/16 10.2.0.0/16", "cluster-pool-ipv6-cidr": "fd00::/104" }),
            )))
        };
        assert_eq!(
            ["cluster-pool", "kubernetes"].map(cilium),
            ["10.1.0.0/16, 10.2.0.0/16, fd00::/104", ""]
        );
    }

    #[test]
    fn only_calicos_pools_for_pods_count() {
        let specs = [
            json!({}),
            json!({ "allowedUses": ["Workload", "Tunnel"] }),
            json!({ "disabled": true }),
            json!({ "allowedUses": ["LoadBalancer"] }),
        ];
        let counts = |mut spec: Value| {
            spec["cidr"] = json!("192.168.0.0/16");
            calico_pool(&spec).is_some()
        };
        assert_eq!(specs.map(counts), [true, true, false, false]);
    }

    #[test]
    fn cilium_bypasses_the_host_only_with_all_that_bpf_host_routing_needs() {
        let bypasses = |[masquerade, legacy]: [&str; 2]| {
            cilium_bypasses_host_routes(&data(
                json!({ "kube-proxy-replacement": "true", "enable-bpf-masquerade": masquerade, "enable-host-legacy-routing": legacy }),
            ))
        };
        assert_eq!(
            [["true", "false"], ["true", "true"], ["false", "false"]].map(bypasses),
            [true, false, false]
        );
    }
}
