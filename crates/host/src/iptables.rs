//! Lets Tombolo's devices through a DROP policy, which no other table can override.

use std::fs;

use anyhow::Result;
use tombolo_api::names::DEVICE_PREFIX;

use crate::{nftables, program};

#[derive(Clone, Copy)]
pub enum Backend {
    Legacy,
    Nft,
}

/// What reaches INPUT has passed the agent's own input chain.
const OPENINGS: [[&str; 2]; 3] = [["FORWARD", "-i"], ["FORWARD", "-o"], ["INPUT", "-i"]];

impl Backend {
    /// `state` is what was last applied, while that is trusted.
    pub async fn apply(self, open: bool, state: &mut Option<bool>) -> Result<()> {
        if *state == Some(open) {
            return Ok(());
        }
        match self.apply_if_in_use(open).await {
            // Most hosts forward without these rules, so failing to add them stops nothing.
            Err(error) if open => tracing::warn!("cannot update the host's iptables: {error:#}"),
            applied => applied?,
        }
        *state = Some(open);
        Ok(())
    }

    /// Merely asking a back end could create its tables, so look first.
    async fn apply_if_in_use(self, open: bool) -> Result<()> {
        let legacy_tables = || fs::read_to_string("/proc/net/ip_tables_names").unwrap_or_default();
        match self {
            Self::Legacy if legacy_tables().lines().any(|table| table == "filter") => {
                apply_with("iptables-legacy", open).await
            }
            Self::Nft if nftables::has_table("ip filter").await? => {
                apply_with("iptables-nft", open).await
            }
            _ => Ok(()),
        }
    }
}

async fn apply_with(iptables: &str, open: bool) -> Result<()> {
    let devices = format!("{DEVICE_PREFIX}+");
    for [chain, direction] in OPENINGS {
        let rule = |verb| ["-w", "5", verb, chain, direction, &devices, "-j", "ACCEPT"];
        // Checking one rule stays cheap where listing them all would not.
        let check = program::output(iptables, &rule("-C"), "").await?;
        match (check.status.code(), open) {
            // Appended, never inserted: NetworkPolicy's rules must still come first.
            (Some(1), true) => program::run(iptables, &rule("-A"), "").await?,
            (Some(0), false) => program::run(iptables, &rule("-D"), "").await?,
            (Some(0 | 1), _) => continue,
            _ => anyhow::bail!("{iptables}: {}", String::from_utf8_lossy(&check.stderr).trim()),
        };
    }
    Ok(())
}
