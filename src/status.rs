//! `tombolo status`: the set, as this cluster sees it.

mod findings;
mod tables;

use anyhow::{Result, bail};
use jiff::Timestamp;
use kube::{Api, Client, api::ListParams};
use tombolo_api::{broker::Membership, names::NAMESPACE};
use tombolo_daemon::api::{bounded, found};

pub use self::findings::findings;
use crate::{
    installation::{self, Snapshot},
    target::Target,
    terminal,
};

pub async fn run(target: &Target) -> Result<()> {
    let client = target.connect().await?;
    match Snapshot::take(&client).await? {
        Some(snapshot) => terminal::print(&tables::member(&snapshot, Timestamp::now())?),
        None if installation::settings_map(&client).await?.is_some() => {
            bail!(
                "Tombolo is installed, but its controller has not started yet. If that lasts, see `kubectl -n {NAMESPACE} get pods`"
            )
        }
        None => broker(&client).await,
    }
}

async fn broker(client: &Client) -> Result<()> {
    let all = ListParams::default();
    let Some(memberships) =
        found(bounded(Api::<Membership>::all(client.clone()).list(&all)).await)?
    else {
        bail!(
            "this cluster has not joined a set: run `tombolo join`, or choose another with --context"
        );
    };
    let advertisements = bounded(Api::all(client.clone()).list(&all)).await?;
    terminal::print(&tables::broker(&memberships.items, &advertisements.items)?)
}
