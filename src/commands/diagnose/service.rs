//! Follows one service from its name to its pods. No I/O, but for reading the [`Chain`].

mod chain;
mod ports;

use std::{collections::BTreeSet, net::IpAddr};

use k8s_openapi::api::{
    core::v1::{Service, ServicePort},
    discovery::v1::EndpointSlice,
};
use kube::ResourceExt;
use tombolo_api::{
    condition::{self, JOINED, READY, SERVICE_DISCOVERY, SERVICES_ACCEPTED},
    local::{Conditions, PeerMode},
    mcs::{SERVICE_NAME_LABEL, ZONE},
    names::is_managed,
    text::short_list,
};
use tombolo_services::{annotations, endpoints::ready_addresses, is_foreign};

pub use self::chain::Chain;
use self::chain::{KARMADA_PREFIX, cluster_ips};
use super::{Case, Log, access, address, dns};
use crate::{
    commands::status::findings,
    ui::finding::{self, Check, Severity},
};

/// Of each slice, and in all.
const MOST_ENDPOINTS: [usize; 2] = [3, 24];

/// Without a `case`, as for a namespace's administrator, it goes by the chain's objects alone.
pub fn follow(case: Option<Case>, chain: &Chain, log: &mut Log) {
    let Chain { name, namespace, .. } = chain;
    log.tried(Check::Namespace, "namespace");
    if !chain.has_namespace {
        let message = format!(
            "this cluster has no namespace {namespace}, and a service is imported only where its namespace exists: run `kubectl create namespace {namespace}`"
        );
        return log.add(Check::Namespace.fault(format!("namespace/{namespace}"), message));
    }
    if let Some(export) = chain.export.as_ref().filter(|export| !is_foreign(*export)) {
        log.tried(Check::Export, "export");
        // What other clusters get does not decide whether this cluster's own name works.
        let is_at_stake = chain.local_name.is_none();
        for finding in findings::of_export(export) {
            log.add(if is_at_stake { finding } else { finding.only(Severity::Warning) });
        }
    }
    let Some(service) = &chain.front else { return explain_absence(case, chain, log) };
    if let Some(target) = service.spec.as_ref().and_then(|spec| spec.external_name.as_ref()) {
        let message =
            format!("{name} is an ExternalName Service: follow {target}, which it stands for");
        return log.add(Check::Dns.fault(object(service), message).only(Severity::Unknown));
    }
    log.tried(Check::Import, "Service");

    let wanted = Vec::from_iter(
        ports::of(service)
            .filter(|port| chain.port.is_none_or(|asked| port.port == i32::from(asked))),
    );
    if let Some(asked) = chain.port.filter(|_| wanted.is_empty()) {
        let numbers = Vec::from_iter(ports::of(service).map(|port| port.port));
        log.add(Check::Ports.fault(
            object(service),
            format!(
                "the Service {} has no port {asked}: use {}",
                service.name_any(),
                short_list(&numbers)
            ),
        ));
    }
    for port in &wanted {
        log.tried(Check::Ports, "port");
        ports::mismatch(chain, service, port).into_iter().for_each(|finding| log.add(finding));
    }
    let ready: BTreeSet<IpAddr> = chain.slices.iter().flat_map(ready_addresses).collect();
    ready.iter().for_each(|_| log.tried(Check::Endpoints, "ready endpoint"));
    let is_ours = is_managed(service);
    let asked =
        chain.local_name.clone().or(is_ours.then(|| format!("{name}.{namespace}.svc.{ZONE}")));
    if let Some((case, asked)) = case.zip(asked) {
        let ips = BTreeSet::from_iter(cluster_ips(service));
        dns::check_name(case, &asked, if ips.is_empty() { &ready } else { &ips }, log);
    }
    match case {
        _ if is_ours => check_twins(chain, service, log),
        Some(case) => chain.slices.iter().for_each(|it| check_addresses(case, chain, it, log)),
        None => {}
    }
    let is_own = service.name_any() == *name;
    let is_global = chain.export.iter().any(|export| annotations::is_global(export) == Ok(true));
    if is_own && !is_global && ready.is_empty() && !chain.slices.iter().any(is_foreign) {
        let message = format!(
            "this cluster's own Service {name} has no ready endpoint: run `kubectl -n {namespace} describe service {name}`, and see its selector and its pods' readiness{}",
            way_to_others(chain)
        );
        return log.add(Check::Endpoints.fault(object(service), message));
    }

    // The endpoints of a cluster that no tunnel reaches are left out.
    let exporters =
        chain.import.iter().flat_map(|import| &import.status).flat_map(|status| &status.clusters);
    let exporters = Vec::from_iter(exporters.map(|exporter| &exporter.cluster));
    let uses_others = is_ours || (is_own && is_global);
    let reached = Vec::from_iter(exporters.iter().filter(|member| {
        case.filter(|_| uses_others).is_none_or(|case| {
            ***member == case.facts.snapshot.cluster.spec.member
                || address::check_member(case, member, log)
        })
    }));
    if ready.is_empty() && (exporters.is_empty() || !reached.is_empty()) {
        let place = if reached.is_empty() {
            "the cluster that exports it".into()
        } else {
            short_list(&reached)
        };
        let message = format!(
            "{name} has no ready endpoint. In {place}, run `kubectl -n {namespace} describe service {name}`, and see its selector and its pods' readiness. `tombolo services -n {namespace}` there says if its export is not ready{}",
            if case.is_none() {
                ". A cluster that no tunnel reaches shows no endpoints either"
            } else {
                ""
            }
        );
        log.add(Check::Endpoints.fault(object(service), message));
    }
    if let Some(case) = case
        && !ready.is_empty()
        && !log.has_fault(Check::Ports)
        && !log.has_fault(Check::Endpoints)
    {
        wanted.into_iter().for_each(|port| check_connections(case, chain, service, port, log));
    }
}

/// How a client of the cluster's own name can reach the other exporters, if there are any.
fn way_to_others(Chain { name, namespace, import, .. }: &Chain) -> String {
    let way = format!(
        ". Other clusters' pods are at {name}.{namespace}.svc.{ZONE}. With a Service {name} here, `tombolo export service {name} -n {namespace} --global` makes its own name lead to them too"
    );
    if import.is_some() { way } else { String::new() }
}

fn explain_absence(case: Option<Case>, chain: &Chain, log: &mut Log) {
    let Chain { name, namespace, .. } = chain;
    if let Some(asked) = &chain.local_name {
        let message = format!(
            "{asked} does not exist, because this cluster has no such Service{}",
            way_to_others(chain)
        );
        return log.add(Check::Dns.fault(format!("name/{asked}"), message));
    }
    let Some(case) = case else {
        let message = format!(
            "the namespace {namespace} has no working import of {name}. In the cluster that has the Service, run `tombolo export service {name} -n {namespace}`, with a --to that chooses this cluster if it has one. If it is exported, this cluster's administrator can run this command for the cause"
        );
        return log.add(Check::Import.fault(format!("serviceimport/{namespace}/{name}"), message));
    };
    let facts = case.facts;
    let failed = |kind| {
        condition::find(Conditions::of(&facts.snapshot.cluster.status), kind)
            .filter(|found| found.status != "True")
    };
    if let Some(link) = failed(JOINED) {
        log.add(
            Check::Broker
                .fault(finding::member(&facts.snapshot.cluster.spec.member), &link.message),
        );
    }
    if let Some(rule) =
        access::rule_for_service(case, name, namespace).filter(|_| chain.import.is_none())
    {
        let object = format!("serviceimport/{namespace}/{name}");
        return log.add(Check::Access.fault(object, format!("{name} is {rule}")));
    }
    let blocked = facts.snapshot.peers.iter().filter(|peer| peer.spec.mode == PeerMode::Block);
    let blocked = Vec::from_iter(blocked.map(ResourceExt::name_any));
    let message = match &chain.import {
        Some(import) if is_managed(import) => {
            let ready = import
                .status
                .as_ref()
                .and_then(|status| condition::find(&status.conditions, READY));
            format!(
                "the import of {name} has no Service yet: {}",
                ready.map_or("see the controllers' logs", |ready| &ready.message)
            )
        }
        Some(_) => format!(
            "the ServiceImport {name} is another controller's, and there is no Service {KARMADA_PREFIX}{name}: see that controller, or delete the import so that Tombolo makes its own"
        ),
        None if !facts.settings.services.enabled => {
            "service discovery is off in this cluster: set the value services.enabled=true".into()
        }
        None if let Err(why) = facts.settings.services.import.scope.check("import", namespace) => {
            format!("nothing is imported there, because {why}: change that")
        }
        None => match failed(SERVICE_DISCOVERY).or(failed(SERVICES_ACCEPTED)
            .filter(|aside| aside.message.contains(&format!(" {name}.{namespace} "))))
        {
            Some(discovery) => discovery.message.clone(),
            None if log.has_fault(Check::Export) => return,
            None if !blocked.is_empty() => format!(
                "{name} in the namespace {namespace} is exported by no member that this cluster hears, and {} is blocked here. Run `tombolo peer route` for the one that exports it, or else `tombolo export service {name} -n {namespace}` where the Service is",
                short_list(&blocked)
            ),
            None => {
                let place = if chain.original.is_some() { "Here, or in another" } else { "In the" };
                format!(
                    "no member exports {name} in the namespace {namespace}. Check the name and -n: `tombolo services -A` in the exporter lists them.\n{place} cluster that has the Service, run `tombolo export service {name} -n {namespace}`"
                )
            }
        },
    };
    log.add(Check::Import.fault(format!("serviceimport/{namespace}/{name}"), message));
}

fn check_twins(chain: &Chain, service: &Service, log: &mut Log) {
    if !chain.slices.is_empty()
        && chain.slices.iter().all(|slice| slice.labels().contains_key(SERVICE_NAME_LABEL))
    {
        let message = format!(
            "every slice of {} has the label {SERVICE_NAME_LABEL}, so Istio's sidecars see no endpoint. Controllers after 0.1.0 add a twin without it: run `tombolo upgrade`, or see their logs",
            service.name_any()
        );
        log.add(Check::Endpoints.fault(object(service), message).only(Severity::Warning));
    }
}

/// Karmada copies a pod's real address, which an alias does not change.
fn check_addresses(case: Case, chain: &Chain, slice: &EndpointSlice, log: &mut Log) {
    let (snapshot, name) = (&case.facts.snapshot, slice.name_any());
    let members = snapshot.peers.iter().map(ResourceExt::name_any).chain([snapshot
        .cluster
        .spec
        .member
        .clone()]);
    let source = members
        .filter(|member| {
            name.starts_with(&format!("imported-{member}-"))
                || (is_foreign(slice) && name.starts_with(&format!("{member}-{}-", chain.name)))
        })
        .max_by_key(String::len);
    for address in ready_addresses(slice) {
        let is_routed = address::owner(case, address).is_some()
            || snapshot.cluster.spec.pod_ranges.iter().any(|range| range.contains(address));
        let is_source = |member: &String| {
            source
                .as_ref()
                .map_or(name.starts_with("imported-") || !is_routed, |source| source == member)
        };
        let message = match address::aliases_of(case, address)
            .into_iter()
            .find(|(member, _)| is_source(member))
        {
            Some((member, alias)) => format!(
                "the slice {name} points at {address}, in a range of {member} that is seen here under an alias: that pod is {alias} here, and {address} leads elsewhere. Karmada cannot follow an alias. In {member}, run `tombolo export service {0} -n {1}`, and use {0}.{1}.svc.{ZONE}",
                chain.name, chain.namespace
            ),
            None if is_routed || !name.starts_with("imported-") => continue,
            None => format!(
                "the slice {name} points at {address}, which is in no member's pod range: join its cluster to the set, or see `tombolo status`"
            ),
        };
        return log.add(
            Check::Endpoints.fault(format!("endpointslice/{}/{name}", chain.namespace), message),
        );
    }
}

fn check_connections(
    case: Case,
    chain: &Chain,
    service: &Service,
    port: &ServicePort,
    log: &mut Log,
) {
    let protocol = ports::protocol(&port.protocol);
    let endpoints =
        chain.slices.iter().filter_map(|slice| Some((slice, ports::target(port, slice)?)));
    let endpoints = endpoints.flat_map(|(slice, target)| {
        ready_addresses(slice).take(MOST_ENDPOINTS[0]).map(move |address| (address, target))
    });
    let endpoints =
        Vec::from_iter(BTreeSet::from_iter(endpoints).into_iter().take(MOST_ENDPOINTS[1]));
    if endpoints.is_empty() {
        let message = format!(
            "no ready endpoint serves port {}: the clusters whose Service has that port have no ready pod for it",
            port.port
        );
        return log.add(Check::Endpoints.fault(object(service), message));
    }
    if protocol != "TCP" {
        endpoints
            .iter()
            .filter_map(|(address, _)| address::owner(case, *address))
            .for_each(|peer| _ = address::check_member(case, &peer.name_any(), log));
        let message = format!(
            "nothing was sent to port {}, since only the application could answer over {protocol}",
            port.port
        );
        return log.add(Check::Connection.fault(object(service), message).only(Severity::Note));
    }
    endpoints
        .into_iter()
        .for_each(|(address, target)| address::reach(case, (address, Some(target)), true, log));
    let is_explained = [Check::Members, Check::Route, Check::Tunnels, Check::Connection]
        .into_iter()
        .any(|check| log.has_fault(check));
    for to in cluster_ips(service)
        .into_iter()
        .filter_map(|ip| Some((ip, u16::try_from(port.port).ok()?).into()))
    {
        if let Some(why) = address::connect(case, to, log).filter(|_| !is_explained) {
            let node = case.facts.controllers.first().map_or("", |controller| &controller.node);
            let message = format!(
                "the endpoints answer, but the Service at {to} does not ({}): see kube-proxy on {node}, and the Service's internalTrafficPolicy. For a Service that is seconds old, run this again",
                why.to_lowercase()
            );
            log.add(Check::Connection.fault(object(service), message));
        }
    }
}

fn object(service: &Service) -> String {
    format!("service/{}/{}", service.namespace().unwrap_or_default(), service.name_any())
}
