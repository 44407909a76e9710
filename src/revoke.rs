//! `tombolo revoke`: ends a membership.

use anyhow::Result;
use k8s_openapi::api::{core::v1::Namespace, rbac::v1::ClusterRoleBinding};
use kube::{Api, Client, api::DeleteParams};
use tombolo_api::{broker::Membership, names};
use tombolo_daemon::{Object, api::bounded};

use crate::{
    broker::Broker,
    target::Target,
    terminal::{Consent, say},
};

#[derive(clap::Args)]
pub struct Args {
    /// The member's name
    name: String,
    #[command(flatten)]
    consent: Consent,
}

pub async fn run(Args { name, consent }: Args, target: &Target) -> Result<()> {
    names::check_member_name(&name)?;
    let client = target.connect().await?;
    Broker::find(&client).await?;
    if bounded(Api::<Membership>::all(client.clone()).get_opt(&name)).await?.is_none() {
        say(&format!("{name} is not a member."));
        return Ok(());
    }
    consent.ask(&format!(
        "Every member will drop its tunnels to {name}, whose credentials and addresses end."
    ))?;
    // The garbage collector would do the rest, but not at once.
    let namespace = names::member_namespace(&name);
    delete::<ClusterRoleBinding>(&client, &namespace).await?;
    delete::<Namespace>(&client, &namespace).await?;
    delete::<Membership>(&client, &name).await?;
    say(&format!("Revoked {name}. `tombolo leave` in that cluster cleans its nodes."));
    Ok(())
}

async fn delete<K: Object>(client: &Client, name: &str) -> Result<()> {
    bounded(Api::<K>::all(client.clone()).delete_opt(name, &DeleteParams::default())).await?;
    Ok(())
}
