//! Watches everything that a service depends on, and queues the service when any of it changes.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use k8s_openapi::api::{
    core::v1::{Namespace, Service},
    discovery::v1::EndpointSlice,
};
use kube::{Client, ResourceExt};
use tokio::sync::watch;
use tombolo_api::{
    condition::Verdict,
    mcs::{ServiceExport, ServiceImport},
    shared::{SharedService, SharedSlice},
};
use tombolo_daemon::{Grouping, Mirror, Queue, Wakeup, lock};

use crate::{
    Broker, Context, exporter, importer,
    key::{self, Key, OWNER_LABEL},
    plan::{Offer, export, merge},
};

/// Everything is grouped by [`Key`].
pub struct Local {
    pub exports: Mirror<ServiceExport>,
    pub imports: Mirror<ServiceImport>,
    pub services: Mirror<Service>,
    pub slices: Mirror<EndpointSlice>,
    namespaces: Mirror<Namespace>,
}

pub struct Remote {
    pub broker: Broker,
    pub services: Mirror<SharedService>,
    pub slices: Mirror<SharedSlice>,
}

/// What one job works from.
#[derive(Clone)]
pub struct View {
    pub context: Arc<Context>,
    pub local: Arc<Local>,
    /// The broker as last seen. It outlives the session, so local changes go on without it.
    pub remote: Option<Arc<Remote>>,
}

pub async fn run(client: Client, mut contexts: watch::Receiver<Arc<Context>>) {
    // Two queues, so that writes to a slow broker never hold up local ones.
    let queues = [Queue::default(), Queue::default()];
    let wakeup = Wakeup::default();
    let local = Arc::new(Local::watch(&client, &queues, &wakeup));
    let current: Mutex<Option<View>> = Mutex::default();
    let view = || lock(&current).clone();
    let [exports, imports] = &queues;
    let reports = &exporter::Reports::default();

    let follow = async {
        let (mut newest, mut namespaces) = (None::<Arc<Remote>>, BTreeSet::new());
        loop {
            let context = contexts.borrow_and_update().clone();
            if newest.as_ref().map(|remote| &remote.broker) != context.broker.as_ref() {
                newest = context
                    .broker
                    .as_ref()
                    .map(|broker| Remote::watch(broker, &queues, &wakeup).into());
            }
            if local.is_loaded() {
                let before = view();
                let loaded = newest.clone().filter(|remote| remote.is_loaded());
                let remote = loaded.or_else(|| before.as_ref()?.remote.clone());
                let now = View { context, local: local.clone(), remote };
                let everything = before
                    .is_none_or(|old| old.context != now.context || old.broker() != now.broker());
                let old_namespaces = std::mem::replace(&mut namespaces, local.namespace_names());
                let is_new = |key: Key| {
                    namespaces.contains(key.namespace) && !old_namespaces.contains(key.namespace)
                };
                for key in now
                    .keys()
                    .into_iter()
                    .filter(|key| everything || Key::parse(key).is_some_and(is_new))
                {
                    queues.iter().for_each(|queue| queue.add(key.clone()));
                }
                *lock(&current) = Some(now);
            }
            tokio::select! {
                () = wakeup.notified() => {}
                Ok(()) = contexts.changed() => {}
            }
        }
    };
    // Until everything has loaded, nothing is done; then every key is queued.
    tokio::join!(
        follow,
        exports.serve(|key| async move {
            let Some((view, key)) = view().zip(Key::parse(&key)) else { return Ok(()) };
            exporter::reconcile(key, &view, exports, reports).await
        }),
        imports.serve(|key| async move {
            let Some((view, key)) = view().zip(Key::parse(&key)) else { return Ok(()) };
            importer::reconcile(key, &view, imports).await
        }),
    );
}

impl View {
    /// This cluster's export and what it comes to, unless another controller manages it.
    pub fn own_export(&self, key: Key) -> Option<(Arc<ServiceExport>, Result<Offer, Verdict>)> {
        let (local, group) = (&self.local, key.to_string());
        let export = local.exports.group(&group).pop();
        let export = export
            .filter(|e| !export::is_foreign(&**e) && e.metadata.deletion_timestamp.is_none())?;
        let service =
            local.services.group(&group).into_iter().find(|service| !key::is_ours(&**service));
        let mut slices = local.slices.group(&group);
        slices.retain(|slice| !key::is_ours(&**slice));
        let offer = export::offer(key, &self.context.member, &export, service.as_deref(), &slices);
        Some((export, offer))
    }

    /// Every cluster's offer, the oldest first, once the broker has been seen.
    pub fn offers(&self, key: Key, own: Option<Offer>) -> Option<Vec<Offer>> {
        let (group, shared) = (key.to_string(), self.remote.as_ref()?);
        let slices = shared.slices.group(&group);
        let services = shared.services.group(&group).into_iter().filter(|s| s.name_any() == group);
        let remote = services.filter_map(|service| {
            let peer = self.context.peers.get(service.metadata.namespace.as_ref()?)?;
            let own_slices = slices
                .iter()
                .filter(|s| peer.reachable && s.metadata.namespace == service.metadata.namespace);
            let slices = own_slices.map(|slice| {
                let mut spec = slice.spec.clone();
                // Nothing else is routed there, and a member must not steer traffic elsewhere.
                spec.endpoints.retain(|endpoint| {
                    peer.pod_ranges.iter().any(|r| r.contains(endpoint.address))
                });
                (slice.name_any(), spec)
            });
            Some(Offer {
                cluster: peer.name.clone(),
                service: service.spec.clone(),
                slices: slices.collect(),
            })
        });
        let mut offers: Vec<Offer> = remote.chain(own).collect();
        merge::sort(&mut offers);
        Some(offers)
    }

    /// Why this cluster makes no import of a service, whoever exports it.
    pub fn obstacle(&self, key: Key) -> Option<&'static str> {
        let import = self.local.imports.group(&key.to_string()).pop();
        if import.is_some_and(|import| !key::is_ours(&*import) || export::is_foreign(&*import)) {
            return Some("its ServiceImport here is someone else's");
        }
        let excluded = &self.context.settings.import.exclude_namespaces;
        excluded
            .iter()
            .any(|name| name == key.namespace)
            .then_some("its namespace is in services.import.excludeNamespaces")
    }

    fn broker(&self) -> Option<&Broker> {
        self.remote.as_ref().map(|remote| &remote.broker)
    }

    fn keys(&self) -> BTreeSet<String> {
        let local = &self.local;
        let derived =
            local.services.list().into_iter().filter_map(|service| key::of_derived(&*service));
        let slices = local.slices.list().into_iter().filter_map(|slice| key::of_derived(&*slice));
        let shared = self
            .remote
            .iter()
            .flat_map(|remote| [remote.services.groups(), remote.slices.groups()]);
        [local.exports.groups(), local.imports.groups()]
            .into_iter()
            .chain(shared)
            .flatten()
            .chain(derived)
            .chain(slices)
            .collect()
    }
}

impl Local {
    pub fn has_namespace(&self, name: &str) -> bool {
        self.namespaces
            .get(name)
            .is_some_and(|namespace| namespace.metadata.deletion_timestamp.is_none())
    }

    fn namespace_names(&self) -> BTreeSet<String> {
        let names = self.namespaces.list().into_iter().map(|namespace| namespace.name_any());
        names.filter(|name| self.has_namespace(name)).collect()
    }

    fn watch(client: &Client, queues: &[Queue], loaded: &Wakeup) -> Self {
        let grouping = Grouping { client, labels: "", queues, loaded };
        Self {
            exports: grouping.mirror(key::by_name),
            imports: grouping.mirror(key::by_name),
            services: grouping
                .mirror(|service| key::of_derived(service).or_else(|| key::by_name(service))),
            slices: grouping.mirror(|slice| {
                key::of_derived(slice).or_else(|| key::by_label(slice, OWNER_LABEL))
            }),
            namespaces: Mirror::all(client, loaded),
        }
    }

    fn is_loaded(&self) -> bool {
        self.exports.is_loaded()
            && self.imports.is_loaded()
            && self.services.is_loaded()
            && self.slices.is_loaded()
            && self.namespaces.is_loaded()
    }
}

impl Remote {
    fn watch(broker: &Broker, queues: &[Queue], loaded: &Wakeup) -> Self {
        let grouping = Grouping { client: &broker.client, labels: "", queues, loaded };
        Self {
            broker: broker.clone(),
            services: grouping.mirror(key::of_shared),
            slices: grouping.mirror(key::of_shared),
        }
    }

    fn is_loaded(&self) -> bool {
        self.services.is_loaded() && self.slices.is_loaded()
    }
}
