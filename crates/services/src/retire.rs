//! Removes all that service discovery made, when it is turned off or the cluster leaves.

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::{core::v1::Service, discovery::v1::EndpointSlice};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams},
};
use tombolo_api::{
    mcs::{ClusterProperty, ServiceImport},
    names::MANAGED_LABEL,
    shared::{SharedService, SharedSlice},
};
use tombolo_daemon::{
    Object,
    api::{self, bounded, found},
};

use crate::{Broker, coredns, is_foreign};

/// In this cluster. Exports are the user's, and stay.
pub async fn retire(client: &Client) -> Result<()> {
    coredns::unwire(client).await?;
    // A write that was under way when the work stopped may land after the first pass.
    while delete_ours::<ServiceImport>(client).await?
        | delete_ours::<Service>(client).await?
        | delete_ours::<EndpointSlice>(client).await?
        | delete_ours::<ClusterProperty>(client).await?
    {}
    Ok(())
}

/// On the broker.
pub async fn withdraw(Broker { client, namespace }: &Broker) -> Result<()> {
    let (client, how, all) =
        (Client::clone(client), DeleteParams::default(), ListParams::default());
    found(
        Api::<SharedService>::namespaced(client.clone(), namespace)
            .delete_collection(&how, &all)
            .await,
    )?;
    found(Api::<SharedSlice>::namespaced(client, namespace).delete_collection(&how, &all).await)?;
    Ok(())
}

/// Says whether there was anything to delete.
async fn delete_ours<K: Object>(client: &Client) -> Result<bool> {
    let ours = ListParams::default().labels(MANAGED_LABEL);
    let mut objects = match bounded(Api::<K>::all(client.clone()).list_metadata(&ours)).await {
        // Without the kind, or the right to it, nothing can have been made.
        Err(error) if matches!(api::status_code(&error), Some(403 | 404)) => return Ok(false),
        listed => listed?.items,
    };
    objects.retain(|object| object.metadata.deletion_timestamp.is_none() && !is_foreign(object));
    let targets: Vec<_> =
        objects.iter().map(|object| (object.namespace(), object.name_any())).collect();
    let delete = |(namespace, name): (Option<String>, String)| async move {
        api::delete::<K>(client, namespace.as_deref(), &name, &DeleteParams::default()).await
    };
    stream::iter(targets).map(delete).buffer_unordered(16).try_collect::<()>().await?;
    Ok(!objects.is_empty())
}
