//! What an invitation needs on the broker: a Membership, a namespace, an account and its rights.

use anyhow::{Result, ensure};
use k8s_openapi::api::{
    core::v1::{Namespace, Secret, ServiceAccount},
    rbac::v1::{ClusterRoleBinding, RoleBinding},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams},
    core::DeserializeGuard,
};
use serde_json::json;
use tombolo_api::{
    broker::Advertisement,
    invitation::Invitation,
    names::{self, BROKER_READER_ROLE, BROKER_WRITER_ROLE, INVITATION_SECRET},
    report::{self, MemberReport},
};
use tombolo_k8s::api::{self, apply, bounded, found};
use tombolo_member::peers::grant::Grant;

use crate::cluster::{membership, quota};

const ACCOUNT_PREFIX: &str = "member-";

pub async fn has_joined(client: &Client, member: &str) -> Result<bool> {
    let advertisement = bounded(advertisements(client, member).get_opt(member)).await?;
    let is_claimed =
        advertisement.is_some_and(|own| !own.0.is_ok_and(|own| own.spec.cluster_uid.is_empty()));
    Ok(is_claimed && membership::exists(client, member).await?)
}

/// Whether no later invitation, and no revocation, has ended this one.
pub async fn is_current(client: &Client, invitation: &Invitation) -> Result<bool> {
    let accounts = Api::<ServiceAccount>::namespaced(client.clone(), &invitation.namespace);
    let account = bounded(accounts.get_opt(&invitation.service_account)).await?;
    // A revocation takes the rights first, and may have been interrupted after that.
    let bindings = Api::<ClusterRoleBinding>::all(client.clone());
    let binding = bounded(bindings.get_metadata_opt(&invitation.namespace)).await?;
    Ok(account.and(binding).is_some() && membership::exists(client, &invitation.member).await?)
}

/// A revoked member's namespace takes some seconds to go.
pub async fn check_namespace(client: &Client, member: &str) -> Result<()> {
    let namespace = names::member_namespace(member);
    let existing = bounded(Api::<Namespace>::all(client.clone()).get_opt(&namespace)).await?;
    ensure!(
        existing.is_none_or(|existing| existing.metadata.deletion_timestamp.is_none()),
        "the broker is still deleting the namespace {namespace}: try again in a few seconds. If it lasts, remove the finalizers of the objects in it"
    );
    Ok(())
}

pub async fn is_spent(client: &Client, namespace: &str) -> Result<bool> {
    let secrets = Api::<Secret>::namespaced(client.clone(), namespace);
    Ok(bounded(secrets.get_metadata_opt(INVITATION_SECRET)).await?.is_none())
}

/// An empty Secret to bind the invitation's token to. The member deletes it once it has joined.
pub async fn seal(client: &Client, namespace: &str) -> Result<Secret> {
    let (secrets, mut secret) =
        (Api::<Secret>::namespaced(client.clone(), namespace), Secret::default());
    secret.metadata.name = Some(INVITATION_SECRET.into());
    bounded(secrets.delete_opt(INVITATION_SECRET, &DeleteParams::default())).await?;
    Ok(bounded(secrets.create(&PostParams::default(), &secret)).await?)
}

/// Makes a new account for `member`, ends its earlier ones, and returns its name.
///
/// The API server trusts a deleted account's tokens for ten seconds more. So each account has a
/// name of its own, and the rights move to it at once.
pub async fn account(client: &Client, member: &str) -> Result<String> {
    let namespace = names::member_namespace(member);
    let namespaces = Api::<Namespace>::all(client.clone());
    let membership = membership::get(client, member).await?;
    let owners = [membership.owner_ref(&())];
    apply(&namespaces, &namespace, json!({ "metadata": { "ownerReferences": owners } })).await?;
    quota::provide(client, &namespace).await?;

    let accounts = Api::<ServiceAccount>::namespaced(client.clone(), &namespace);
    let mut account = ServiceAccount::default();
    account.metadata.generate_name = Some(ACCOUNT_PREFIX.into());
    let account = bounded(accounts.create(&PostParams::default(), &account)).await?;
    let made_at = account.creation_timestamp().map_or(0, |time| time.0.as_millisecond());
    let account = account.name_any();
    let binding = |role: &str| {
        json!({
            "metadata": { "ownerReferences": owners },
            "roleRef": { "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role },
            "subjects": [{ "kind": "ServiceAccount", "name": account, "namespace": namespace }],
        })
    };
    let everywhere = Api::<ClusterRoleBinding>::all(client.clone());
    let at_home = Api::<RoleBinding>::namespaced(client.clone(), &namespace);
    apply(&everywhere, &namespace, binding(BROKER_READER_ROLE)).await?;
    apply(&at_home, BROKER_WRITER_ROLE, binding(BROKER_WRITER_ROLE)).await?;

    let all = bounded(accounts.list(&ListParams::default())).await?;
    for old in all
        .iter()
        .map(ResourceExt::name_any)
        .filter(|n| n.starts_with(ACCOUNT_PREFIX) && *n != account)
    {
        bounded(accounts.delete_opt(&old, &DeleteParams::default())).await?;
    }
    // The advertisement stays, so traffic goes on; only the claim to the name is dropped.
    let unclaim = Patch::Merge(json!({ "spec": { "clusterUid": "" } }));
    found(
        bounded(advertisements(client, member).patch(member, &PatchParams::default(), &unclaim))
            .await,
    )?;
    // The report is of whoever had the name before.
    api::delete::<MemberReport>(client, Some(&namespace), report::NAME, &DeleteParams::default())
        .await?;
    // Last, since it undoes a revocation, and the earlier accounts must be gone by then.
    let invited_at = made_at.max(Grant::of(&membership).invited_at.saturating_add(1));
    membership::stamp(client, member, invited_at).await?;
    Ok(account)
}

fn advertisements(client: &Client, member: &str) -> Api<DeserializeGuard<Advertisement>> {
    Api::namespaced(client.clone(), &names::member_namespace(member))
}
