//! A local copy of some objects on an API server, kept current by a watch.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result};
use futures::StreamExt;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
    core::{DeserializeGuard, NamespaceResourceScope},
    runtime::watcher::{self, Event},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;
use tokio::sync::Notify;
use tombolo_api::names;

use crate::{Task, api};

/// What a [`Mirror`] can hold.
pub trait Object:
    Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned + Send + Sync + 'static
{
}

impl<K> Object for K where
    K: Resource<DynamicType = ()>
        + Clone
        + Debug
        + Serialize
        + DeserializeOwned
        + Send
        + Sync
        + 'static
{
}

/// Wakes one loop when any of its inputs changes. Changes that come together wake it once.
pub type Wakeup = Arc<Notify>;

/// Writes go through the mirror, so that the next plan never misses the last one's effects.
/// Each names the version that it replaces, so that a stale writer fails.
pub struct Mirror<K> {
    api: Api<K>,
    objects: Arc<Mutex<Option<Objects<K>>>>,
    _watch: Task,
}

/// By name, then namespace.
type Objects<K> = BTreeMap<(String, String), Arc<K>>;

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(5);

impl<K: Object<Scope = NamespaceResourceScope>> Mirror<K> {
    /// The objects in Tombolo's namespace: all, or the one named.
    pub fn ours(client: &Client, name: Option<&str>, wakeup: &Wakeup) -> Self {
        let config = watcher::Config::default();
        let config = match name {
            Some(name) => config.fields(&format!("metadata.name={name}")),
            None => config,
        };
        let source = Api::namespaced(client.clone(), names::NAMESPACE);
        Self::start(api::ours(client), source, config, wakeup)
    }
}

impl<K: Object> Mirror<K> {
    /// Every object of the kind. Writes go to `writable`.
    pub fn all(writable: Api<K>, wakeup: &Wakeup) -> Self {
        let source = Api::all(writable.clone().into_client());
        Self::start(writable, source, watcher::Config::default(), wakeup)
    }

    /// Until this is true, an absent object proves nothing.
    pub fn is_loaded(&self) -> bool {
        lock(&self.objects).is_some()
    }

    pub fn list(&self) -> Vec<Arc<K>> {
        lock(&self.objects).iter().flat_map(Objects::values).cloned().collect()
    }

    /// For a kind without namespaces, or a mirror of one namespace.
    pub fn get(&self, name: &str) -> Option<Arc<K>> {
        let objects = lock(&self.objects);
        let (key, object) = objects.as_ref()?.range((name.to_owned(), String::new())..).next()?;
        (key.0 == name).then(|| object.clone())
    }

    pub fn get_in(&self, namespace: &str, name: &str) -> Option<Arc<K>> {
        lock(&self.objects).as_ref()?.get(&(name.to_owned(), namespace.to_owned())).cloned()
    }

    /// Creates `object`, or replaces the version that it was cloned from.
    pub async fn save(&self, object: &K) -> Result<Arc<K>> {
        let (name, params) = (object.name_any(), PostParams::default());
        let saved = match object.resource_version() {
            Some(_) => api::bounded(self.api.replace(&name, &params, object)).await,
            None => api::bounded(self.api.create(&params, object)).await,
        };
        self.record(&name, saved)
    }

    /// Merges `metadata` into that of `object`, whatever else has changed in it.
    pub async fn patch_metadata(&self, object: &K, metadata: serde_json::Value) -> Result<Arc<K>> {
        let (name, patch) = (object.name_any(), Patch::Merge(json!({ "metadata": metadata })));
        self.record(
            &name,
            api::bounded(self.api.patch(&name, &PatchParams::default(), &patch)).await,
        )
    }

    pub async fn save_status(&self, object: &K, status: impl Serialize) -> Result<Arc<K>> {
        let (name, params) = (object.name_any(), PatchParams::default());
        let version = json!({ "resourceVersion": object.resource_version() });
        let patch = Patch::Merge(json!({ "metadata": version, "status": status }));
        self.record(&name, api::bounded(self.api.patch_status(&name, &params, &patch)).await)
    }

    pub async fn delete(&self, object: &K) -> Result<()> {
        let name = object.name_any();
        let preconditions =
            Preconditions { uid: object.uid(), resource_version: object.resource_version() };
        let params = DeleteParams::default().preconditions(preconditions);
        api::bounded(self.api.delete_opt(&name, &params))
            .await
            .with_context(|| format!("cannot delete {} {name}", K::kind(&())))?;
        lock(&self.objects).as_mut().map(|objects| objects.remove(&key(object)));
        Ok(())
    }

    fn record(&self, name: &str, written: kube::Result<K>) -> Result<Arc<K>> {
        let written = written.with_context(|| format!("cannot write {} {name}", K::kind(&())))?;
        Ok(match lock(&self.objects).as_mut() {
            Some(objects) => insert(objects, written),
            None => Arc::new(written),
        })
    }

    fn start(
        api: Api<K>,
        source: Api<DeserializeGuard<K>>,
        config: watcher::Config,
        wakeup: &Wakeup,
    ) -> Self {
        let objects = Arc::default();
        let watch = Task::spawn(follow(source, config, Arc::clone(&objects), wakeup.clone()));
        Self { api, objects, _watch: watch }
    }
}

async fn follow<K: Object>(
    source: Api<DeserializeGuard<K>>,
    config: watcher::Config,
    objects: Arc<Mutex<Option<Objects<K>>>>,
    wakeup: Wakeup,
) {
    let mut events = pin!(watcher::watcher(source, config));
    let mut listed = Objects::new();
    let mut retry = FIRST_RETRY;
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => {
                listed.clear();
                continue;
            }
            Ok(Event::InitApply(object)) => {
                apply(&mut listed, object);
                continue;
            }
            Ok(Event::InitDone) => *lock(&objects) = Some(std::mem::take(&mut listed)),
            Ok(Event::Apply(object)) => apply(lock(&objects).get_or_insert_default(), object),
            Ok(Event::Delete(object)) => remove(lock(&objects).get_or_insert_default(), &object),
            Err(error) => {
                // Watches end now and then; only a lasting failure is worth a warning.
                if (4 * FIRST_RETRY..8 * FIRST_RETRY).contains(&retry) {
                    tracing::warn!("cannot watch {}: {}", K::plural(&()), api::cause(&error));
                }
                tokio::time::sleep(retry).await;
                retry = (retry * 2).min(LONGEST_RETRY);
                continue;
            }
        }
        retry = FIRST_RETRY;
        wakeup.notify_one();
    }
}

/// An object that cannot be read is set aside, so that the others keep working.
fn apply<K: Object>(objects: &mut Objects<K>, object: DeserializeGuard<K>) {
    let key = key(&object);
    match object.0 {
        Ok(object) => drop(insert(objects, object)),
        Err(invalid) => {
            tracing::warn!("ignoring {} {key:?}: {:?}", K::kind(&()), invalid.error);
            objects.remove(&key);
        }
    }
}

/// The watch may still be reporting older versions of an object that was just written.
fn insert<K: Object>(objects: &mut Objects<K>, mut object: K) -> Arc<K> {
    object.meta_mut().managed_fields = None;
    let object = Arc::new(object);
    let held = objects.entry(key(&*object)).or_insert_with(|| object.clone());
    if !is_newer(&**held, &*object) {
        *held = object.clone();
    }
    object
}

fn remove<K: Object>(objects: &mut Objects<K>, deleted: &impl Resource) {
    if !objects.get(&key(deleted)).is_some_and(|held| is_newer(&**held, deleted)) {
        objects.remove(&key(deleted));
    }
}

fn is_newer(a: &impl Resource, b: &impl Resource) -> bool {
    let number = |version: Option<String>| version?.parse::<u128>().ok();
    number(a.resource_version()).zip(number(b.resource_version())).is_some_and(|(a, b)| a > b)
}

fn key(object: &impl Resource) -> (String, String) {
    (object.name_any(), object.namespace().unwrap_or_default())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
