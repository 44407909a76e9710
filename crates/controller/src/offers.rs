//! What other clusters are told of this one's gateways: their keys, and every address that may lead to them.

use std::{collections::BTreeSet, net::SocketAddr};

use anyhow::Result;
use k8s_openapi::api::{core::v1::Service, discovery::v1::EndpointSlice};
use kube::{Client, Resource, ResourceExt};
use serde_json::json;
use tombolo_api::{
    Family, SLOTS, Slot,
    broker::{Candidate, Gateway, Lane},
    condition::Verdict,
    limits,
    local::{LocalClusterSpec, LocalGateway},
    names::{GROUP, NAMESPACE, SLICE_MANAGER_LABEL, SLICE_SERVICE_LABEL, SLOT_KEY},
    settings::Network,
};
use tombolo_daemon::{Mirror, Wakeup, api};
use tombolo_plan::candidates::Host;

use crate::{nodes::NodeFacts, objects::Objects, resolver::Resolver};

pub struct Offers {
    services: Mirror<Service>,
    slices: Mirror<EndpointSlice>,
    resolver: Resolver,
}

impl Offers {
    pub fn watch(client: &Client, wakeup: &Wakeup) -> Self {
        Self {
            services: Mirror::ours(client, None, wakeup),
            slices: Mirror::ours(client, None, wakeup),
            resolver: Resolver::start(wakeup),
        }
    }

    pub fn are_loaded(&self) -> bool {
        self.services.is_loaded() && self.slices.is_loaded()
    }

    /// The gateways that have made their keys. `before` stands in while a name is being resolved.
    pub fn gateways(
        &self,
        objects: &Objects,
        cluster: &LocalClusterSpec,
        before: &[Gateway],
    ) -> Vec<Gateway> {
        let advertise = |gateway: &LocalGateway| {
            let node = objects.node(&gateway.node)?;
            let keys = objects.gateways.get(&gateway.node)?.status.as_ref()?.public_keys.clone();
            let earlier =
                before.iter().filter(|old| old.node == gateway.node).flat_map(|old| &old.lanes);
            let lanes = (0..SLOTS).zip(keys).map(|(slot, public_key)| {
                let earlier = earlier
                    .clone()
                    .filter(|lane| lane.slot == slot)
                    .flat_map(|lane| lane.candidates.clone());
                let candidates = self.candidates(
                    &node,
                    gateway.slot,
                    slot,
                    &cluster.network,
                    &Vec::from_iter(earlier),
                );
                Lane { slot, public_key, port: cluster.network.lane_port(slot), candidates }
            });
            Some(Gateway {
                slot: gateway.slot,
                node: gateway.node.clone(),
                transit_addresses: gateway.transit_addresses.clone(),
                lanes: Some(lanes.collect::<Vec<_>>()).filter(|lanes| !lanes.is_empty())?,
            })
        };
        cluster.gateways.iter().filter_map(advertise).collect()
    }

    /// Follows the gateways' DNS names, points each LoadBalancer at its slot, and says what is amiss.
    pub async fn maintain(
        &self,
        objects: &Objects,
        cluster: &LocalClusterSpec,
    ) -> Result<Option<Verdict>> {
        let (mut names, mut mistakes) = (BTreeSet::new(), Vec::new());
        for gateway in &cluster.gateways {
            let Some(node) = objects.node(&gateway.node) else { continue };
            for (host, _) in self.public_hosts(&node, gateway.slot, 0, &cluster.network) {
                let Host::Name(name) = host else { continue };
                if self.resolver.addresses(&name).is_some_and(|addresses| addresses.is_empty()) {
                    mistakes.push(format!("{}'s public name {name} does not resolve in this cluster: correct it, or its DNS record", node.name));
                }
                names.insert(name);
            }
            mistakes.extend(node.mistakes);
        }
        self.resolver.follow(names);
        for service in self.services.list() {
            let Some(slot) = slot_of(&service) else { continue };
            let holder = cluster
                .gateways
                .iter()
                .find(|gateway| gateway.slot == slot)
                .and_then(|gateway| objects.node(&gateway.node));
            match self.point(&service, holder.as_ref()).await {
                // A policy or a quota must not hold up all else that the leader does.
                Err(error) if api::is_refusal(&error) => mistakes.push(api::describe(&error)),
                pointed => pointed?,
            }
        }
        Ok((!mistakes.is_empty()).then(|| Verdict::bad("UnusableAddress", mistakes.join("\n"))))
    }

    fn candidates(
        &self,
        node: &NodeFacts,
        slot: Slot,
        lane: Slot,
        network: &Network,
        earlier: &[Candidate],
    ) -> Vec<Candidate> {
        let port = network.lane_port(lane);
        let private = node.internal_addresses.iter().map(|&address| Candidate {
            address,
            port,
            private: true,
            configured: false,
        });
        let public =
            self.public_hosts(node, slot, lane, network).into_iter().flat_map(|(host, port)| {
                let as_before = || {
                    earlier
                        .iter()
                        .filter(|old| !old.private && old.port == port)
                        .map(|old| old.address)
                        .collect()
                };
                let addresses = match host {
                    Host::Address(address) => vec![address],
                    Host::Name(name) => self.resolver.addresses(&name).unwrap_or_else(as_before),
                };
                addresses.into_iter().map(move |address| Candidate {
                    address,
                    port,
                    private: false,
                    configured: !node.external_addresses.contains(&address),
                })
            });
        let mut seen = BTreeSet::new();
        private
            .chain(public)
            .filter(|candidate| seen.insert(SocketAddr::from(*candidate)))
            .take(limits::CANDIDATES)
            .collect()
    }

    /// Where the gateway in `slot` may be reached from outside, for one `lane`.
    fn public_hosts(
        &self,
        node: &NodeFacts,
        slot: Slot,
        lane: Slot,
        network: &Network,
    ) -> Vec<(Host, u16)> {
        let port = network.lane_port(lane);

        let annotated = node
            .public_addresses
            .iter()
            .map(|public| (public.host.clone(), public.port(network, lane)));
        let services = self.services.list();
        let balancers = services.iter().filter(|service| slot_of(service) == Some(slot));
        let ingresses = balancers
            .filter_map(|service| service.status.as_ref()?.load_balancer.as_ref()?.ingress.as_ref())
            .flatten();
        let balanced = ingresses
            .filter_map(|ingress| ingress.ip.as_ref().or(ingress.hostname.as_ref())?.parse().ok());
        let external = node.external_addresses.iter().map(|&address| Host::Address(address));
        annotated.chain(balanced.chain(external).map(|host| (host, port))).collect()
    }

    /// A selector cannot tell the gateways' pods apart, so the Service has none, and its slice is ours.
    async fn point(&self, service: &Service, holder: Option<&NodeFacts>) -> Result<()> {
        let (name, spec) = (service.name_any(), service.spec.clone().unwrap_or_default());
        let family = spec
            .ip_families
            .iter()
            .flatten()
            .find_map(|name| Family::named(name))
            .unwrap_or_default();
        let endpoint = holder.and_then(|node| {
            let address = node.internal_addresses.iter().find(|address| Family::of(**address) == family)?;
            Some([json!({ "addresses": [address], "nodeName": node.name, "conditions": { "ready": true } })])
        });
        let ports = spec
            .ports
            .iter()
            .flatten()
            .map(|port| json!({ "name": port.name, "protocol": "UDP", "port": port.port }));
        let wanted: EndpointSlice = serde_json::from_value(json!({
            "metadata": {
                "name": name, "namespace": NAMESPACE, "ownerReferences": [service.owner_ref(&())],
                "labels": { SLICE_SERVICE_LABEL: name, SLICE_MANAGER_LABEL: GROUP },
            },
            "addressType": family, "endpoints": endpoint, "ports": Vec::from_iter(ports),
        }))?;
        let content = |slice: &EndpointSlice| {
            (slice.endpoints.clone().unwrap_or_default(), slice.ports.clone())
        };
        match self.slices.get(&name) {
            Some(present) if content(&present) == content(&wanted) => Ok(()),
            Some(present) => self
                .slices
                .save(&EndpointSlice { metadata: present.metadata.clone(), ..wanted })
                .await
                .map(drop),
            None => self.slices.save(&wanted).await.map(drop),
        }
    }
}

fn slot_of(service: &Service) -> Option<Slot> {
    service.labels().get(SLOT_KEY)?.parse().ok()
}
