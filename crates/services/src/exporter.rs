//! Puts this cluster's export of one service on the broker, and reports on it.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::Timestamp;
use kube::{ResourceExt, core::object::HasSpec};
use tombolo_api::{
    condition::{self, READY, Verdict},
    local::Conditions,
    mcs::{CONFLICT, ServiceExport, VALID},
    names::PREFER_ANNOTATION,
    shared::{SharedService, SharedSlice},
};
use tombolo_daemon::{Mirror, Object, api};

use crate::{
    key::Key,
    plan::{Offer, export, merge},
    watches::View,
};

pub async fn reconcile(key: Key<'_>, view: &View) -> Result<()> {
    let (export, offer) = view.own_export(key).unzip();
    let published = publish(key, view, offer.as_ref().and_then(|offer| offer.as_ref().ok())).await;
    let Some((export, offer)) = export.zip(offer) else { return published };

    let (valid, ready) = match (&offer, &published) {
        (Err(invalid), _) => (invalid.clone(), Verdict::bad("Failed", &invalid.message)),
        (Ok(_), Ok(())) => (Verdict::good(VALID, ""), Verdict::good("Exported", "")),
        (Ok(_), Err(error)) => {
            let message = format!("the broker lacks the latest changes: {}", api::describe(error));
            (Verdict::good(VALID, ""), Verdict::bad("Pending", message))
        }
    };
    let offers = offer.map(|own| view.offers(key, Some(own))).unwrap_or_default();
    let mut verdicts = vec![(VALID, valid), (READY, ready), (CONFLICT, merge::conflict(&offers))];
    if let Err(error) = export::preference(&export) {
        verdicts.push((PREFER_ANNOTATION, Verdict::bad("Ignored", error.to_string())));
    }
    report(view, &export, &verdicts).await.and(published)
}

/// Endpoints come before their service and go after it, so that an import is never born empty.
async fn publish(key: Key<'_>, view: &View, offer: Option<&Offer>) -> Result<()> {
    let remote = &view.remote;
    let service = offer.map(|offer| (key.to_string(), offer.service.clone())).into_iter().collect();
    let mut slices = offer.map(|offer| offer.slices.clone()).unwrap_or_default();
    slices
        .values_mut()
        .flat_map(|slice| &mut slice.endpoints)
        .for_each(|endpoint| endpoint.node = None);
    let service =
        sync(&remote.services, key, &remote.broker.namespace, service, SharedService::new);
    let slices = sync(&remote.slices, key, &remote.broker.namespace, slices, SharedSlice::new);
    if offer.is_some() {
        slices.await?;
        service.await
    } else {
        service.await?;
        slices.await
    }
}

async fn sync<K>(
    mirror: &Mirror<K>,
    key: Key<'_>,
    namespace: &str,
    wanted: BTreeMap<String, K::Spec>,
    new: fn(&str, K::Spec) -> K,
) -> Result<()>
where
    K: Object + HasSpec<Spec: PartialEq>,
{
    let mut own = mirror.group(&key.to_string());
    own.retain(|object| object.namespace().as_deref() == Some(namespace));
    mirror.sync_specs(namespace, own, wanted, new).await
}

async fn report(view: &View, export: &ServiceExport, verdicts: &[(&str, Verdict)]) -> Result<()> {
    let old = Conditions::of(&export.status);
    let mut conditions = condition::updated(old, verdicts, Timestamp::now());
    for condition in &mut conditions {
        condition.observed_generation = export.metadata.generation;
    }
    if conditions != old {
        view.local.exports.save_status(export, Conditions { conditions }).await?;
    }
    Ok(())
}
