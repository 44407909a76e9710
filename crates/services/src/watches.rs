//! Watches everything that a service depends on, and queues the service when any of it changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
};

use k8s_openapi::api::{
    core::v1::{Namespace, Service},
    discovery::v1::EndpointSlice,
};
use kube::{Client, ResourceExt};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use tombolo_api::{
    Family,
    condition::Verdict,
    mcs::{SOURCE_CLUSTER_LABEL, ServiceExport, ServiceImport},
    shared::{SharedService, SharedSlice},
};
use tombolo_daemon::{Grouping, Mirror, Object, OnBreak, Queue, Wakeup, lock};

use crate::{
    Broker, Context, exporter, importer,
    key::{self, Key, OWNER_LABEL},
    plan::{Offer, export, merge},
    settling::Settling,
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
    /// For the members in these namespaces: read instead where the broker is behind it.
    former: Arc<BTreeMap<String, Arc<Remote>>>,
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
        let mut settling = Settling::new();
        loop {
            let context = contexts.borrow_and_update().clone();
            let watching = newest.as_ref().filter(|remote| !remote.is_frozen());
            if watching.map(|remote| &remote.broker) != context.broker.as_ref() {
                newest = context
                    .broker
                    .as_ref()
                    .map(|broker| Remote::watch(broker, &queues, &wakeup).into());
            }
            if local.is_loaded() {
                let before = view();
                let loaded = newest.clone().filter(|remote| remote.is_loaded());
                let old_remote = before.as_ref().and_then(|old| old.remote.clone());
                let remote = loaded.or_else(|| old_remote.clone());
                let is_replaced =
                    old_remote.as_ref().map(Arc::as_ptr) != remote.as_ref().map(Arc::as_ptr);
                let former = settling.update(
                    old_remote.filter(|_| is_replaced),
                    &context.peers,
                    Instant::now(),
                );
                let now = View { context, local: local.clone(), remote, former: former.into() };
                let everything = before.is_none_or(|old| {
                    is_replaced
                        || old.context != now.context
                        || old.former.len() != now.former.len()
                });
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
            let settled = settling.next_change();
            tokio::select! {
                () = sleep_until(settled.unwrap_or_else(Instant::now)), if settled.is_some() => {}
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

    /// Every cluster's offer, the oldest first, if all are known.
    pub fn offers(&self, key: Key, own: Option<Offer>) -> Option<Vec<Offer>> {
        let group = key.to_string();
        let current = self.remote.as_ref().filter(|_| !self.is_orphaned(&group))?;
        let remote = self.context.peers.iter().filter_map(|(namespace, peer)| {
            let former = self
                .former
                .get(namespace)
                .filter(|former| current.is_behind(former, namespace, &group));
            let shared = former.unwrap_or(current);
            let service = shared.services.get_in(namespace, &group)?;
            let slices = shared.slices.group(&group).into_iter();
            let own_slices = slices
                .filter(|s| peer.reachable && s.metadata.namespace.as_ref() == Some(namespace));
            let slices = own_slices.map(|slice| {
                let mut spec = slice.spec.clone();
                // Nothing else is routed there, and a member must not steer traffic elsewhere.
                let family = spec.address_type;
                spec.endpoints.retain_mut(|endpoint| {
                    let seen = peer.pods.iter().find_map(|range| range.of(endpoint.address));
                    seen.inspect(|seen| endpoint.address = *seen)
                        .is_some_and(|seen| Family::of(seen) == family)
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

    /// Whether a service has endpoints here that nothing says any more: their member is forgotten,
    /// and this leader never saw it.
    fn is_orphaned(&self, group: &str) -> bool {
        let peers = self.context.peers.iter();
        let mut unknown = peers
            .filter(|(namespace, peer)| peer.is_forgotten && !self.former.contains_key(*namespace));
        unknown.any(|(_, peer)| {
            let slices = self.local.slices.group(group);
            peer.reachable
                && slices
                    .iter()
                    .any(|slice| slice.labels().get(SOURCE_CLUSTER_LABEL) == Some(&peer.name))
        })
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
        let grouping = Grouping { client, labels: "", queues, loaded, on_break: OnBreak::Reload };
        Self {
            exports: grouping.mirror(key::by_name),
            imports: grouping.mirror(key::by_name),
            services: grouping
                .mirror(|service| key::of_derived(service).or_else(|| key::by_name(service))),
            slices: grouping.mirror(|slice| {
                key::of_derived(slice).or_else(|| key::by_label(slice, OWNER_LABEL))
            }),
            namespaces: Mirror::all(client, loaded, OnBreak::Reload),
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
        let grouping = Grouping {
            client: &broker.client,
            labels: "",
            queues,
            loaded,
            on_break: OnBreak::Freeze,
        };
        Self {
            broker: broker.clone(),
            services: grouping.mirror(key::of_shared),
            slices: grouping.mirror(key::of_shared),
        }
    }

    fn is_loaded(&self) -> bool {
        self.services.is_loaded() && self.slices.is_loaded()
    }

    /// Whether it lacks, or has an earlier version of, anything that `former` has of one member's service.
    fn is_behind(&self, former: &Self, namespace: &str, group: &str) -> bool {
        fn lacks<K: Object>([now, former]: [&Mirror<K>; 2], namespace: &str, group: &str) -> bool {
            let mut old = former
                .group(group)
                .into_iter()
                .filter(|old| old.namespace().as_deref() == Some(namespace));
            old.any(|old| {
                now.get_in(namespace, &old.name_any())
                    .is_none_or(|new| new.meta().generation < old.meta().generation)
            })
        }
        lacks([&self.services, &former.services], namespace, group)
            || lacks([&self.slices, &former.slices], namespace, group)
    }

    fn is_frozen(&self) -> bool {
        self.services.is_frozen() || self.slices.is_frozen()
    }
}
