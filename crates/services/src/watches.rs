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
    pub remote: Arc<Remote>,
}

pub async fn run(client: Client, mut contexts: watch::Receiver<Arc<Context>>) {
    // Two queues, so that writes to a slow broker never hold up local ones.
    let queues = [Queue::default(), Queue::default()];
    let wakeup = Wakeup::default();
    let local = Arc::new(Local::watch(&client, &queues, &wakeup));
    let current: Mutex<Option<View>> = Mutex::default();
    let view = || lock(&current).clone();

    let follow = async {
        let mut newest = Arc::new(Remote::watch(&contexts.borrow().broker, &queues, &wakeup));
        let mut namespaces = BTreeSet::new();
        loop {
            let context = contexts.borrow_and_update().clone();
            if newest.broker != context.broker {
                newest = Arc::new(Remote::watch(&context.broker, &queues, &wakeup));
            }
            let before = view();
            let remote = Some(&newest)
                .filter(|remote| remote.is_loaded())
                .or(before.as_ref().map(|v| &v.remote));
            if let Some(remote) = remote.filter(|_| local.is_loaded()) {
                let now = View { context, local: local.clone(), remote: remote.clone() };
                let old_namespaces = std::mem::replace(&mut namespaces, local.namespace_names());
                let is_new = |key: &String| {
                    Key::parse(key).is_some_and(|key| {
                        namespaces.contains(key.namespace)
                            && !old_namespaces.contains(key.namespace)
                    })
                };
                let everything = before.is_none_or(|old| {
                    old.context != now.context || !Arc::ptr_eq(&old.remote, &now.remote)
                });
                for key in now.keys().into_iter().filter(|key| everything || is_new(key)) {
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
        queues[0].serve(|key| async move {
            let Some((view, key)) = view().zip(Key::parse(&key)) else { return Ok(()) };
            exporter::reconcile(key, &view).await
        }),
        queues[1].serve(|key| async move {
            let Some((view, key)) = view().zip(Key::parse(&key)) else { return Ok(()) };
            importer::reconcile(key, &view).await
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

    /// Every cluster's offer, the oldest first.
    pub fn offers(&self, key: Key, own: Option<Offer>) -> Vec<Offer> {
        let group = key.to_string();
        let slices = self.remote.slices.group(&group);
        let services =
            self.remote.services.group(&group).into_iter().filter(|s| s.name_any() == group);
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
        offers
    }

    fn keys(&self) -> BTreeSet<String> {
        let (local, remote) = (&self.local, &self.remote);
        let derived =
            local.services.list().into_iter().filter_map(|service| key::of_derived(&*service));
        let slices = local.slices.list().into_iter().filter_map(|slice| key::of_derived(&*slice));
        let groups = [
            local.exports.groups(),
            local.imports.groups(),
            remote.services.groups(),
            remote.slices.groups(),
        ];
        groups.into_iter().flatten().chain(derived).chain(slices).collect()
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
