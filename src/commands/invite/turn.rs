//! Lets one of several commands that invite a name at the same moment do so. A later invitation ends an earlier one.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use kube::{Api, Client, ResourceExt, api::Patch};
use serde_json::json;
use tokio::time::{Instant, sleep};
use tombolo_api::{
    broker::Membership,
    names::{EXPIRES_ANNOTATION, INVITED_AT_ANNOTATION, INVITING_ANNOTATION},
};
use tombolo_k8s::api::{self, bounded};

use crate::cluster::membership;

/// The members' last invitations, as they were when this command began.
pub struct Turns(BTreeMap<String, Mark>);

type Mark = [Option<String>; 2];

/// A command that holds its turn for so long was killed.
const PATIENCE: Duration = Duration::from_secs(15);

impl Turns {
    pub fn of(all: &[Membership]) -> Self {
        Self(all.iter().map(|it| (it.name_any(), mark(it))).collect())
    }

    /// Fails if another command has invited `member` since this one began.
    pub async fn take(&self, client: &Client, member: &str) -> Result<()> {
        let (mut holder, mut since) = (None, Instant::now());
        loop {
            let membership = membership::get(client, member).await?;
            ensure!(
                mark(&membership) == self.0.get(member).cloned().unwrap_or_default(),
                "another command has just invited {member}, so this one wrote no invitation: use that one's, and see `tombolo label {member}` if the two gave different labels or peers"
            );
            let now_held = membership.annotations().get(INVITING_ANNOTATION).cloned();
            if std::mem::replace(&mut holder, now_held) != holder {
                since = Instant::now();
            }
            if holder.is_some() && since.elapsed() < PATIENCE {
                sleep(Duration::from_millis(200)).await;
                continue;
            }
            let claim =
                json!({ "metadata": { "annotations": { INVITING_ANNOTATION: Timestamp::now() } } });
            let (memberships, claim) =
                (Api::<Membership>::all(client.clone()), api::patch_of(&membership, claim));
            match bounded(memberships.patch(member, &api::as_manager(), &claim)).await {
                Err(error) if api::status_code(&error) == Some(409) => {}
                claimed => return Ok(claimed.map(drop)?),
            }
        }
    }
}

/// `expires` is that of the invitation, if one was written.
pub async fn end(client: &Client, member: &str, expires: Option<Timestamp>) -> Result<()> {
    let mut annotations = json!({ INVITING_ANNOTATION: null });
    if let Some(expires) = expires {
        annotations[EXPIRES_ANNOTATION] = json!(expires);
    }
    let patch = Patch::Merge(json!({ "metadata": { "annotations": annotations } }));
    bounded(Api::<Membership>::all(client.clone()).patch(member, &api::as_manager(), &patch))
        .await?;
    Ok(())
}

fn mark(membership: &Membership) -> Mark {
    [INVITED_AT_ANNOTATION, EXPIRES_ANNOTATION]
        .map(|key| membership.annotations().get(key).cloned())
}
