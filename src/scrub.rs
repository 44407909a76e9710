//! `tombolo scrub`: cleans the machine that it runs on, with no API server.

use anyhow::{Context, Result};
use tombolo_api::names::STATE_DIR;
use tombolo_daemon::StateDir;

use crate::terminal::{Consent, say};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    consent: Consent,
}

pub async fn run(args: Args) -> Result<()> {
    args.consent.ask(
        "Tombolo's devices, routes, rules, tables and keys will be removed from this machine.",
    )?;
    tombolo_host::scrub().await.context("run this as root, with nft and iptables on the PATH")?;
    StateDir(STATE_DIR.into()).clear()?;
    say("Nothing of Tombolo is left on this machine.");
    Ok(())
}
