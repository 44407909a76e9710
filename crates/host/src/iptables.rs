//! Lets Tombolo's devices through a DROP policy, which no other table can override.

use std::fs;

use anyhow::Result;
use tombolo_api::names::DEVICE_PREFIX;

use crate::{Failures, nftables, program};

/// What reaches INPUT has passed the agent's own input chain.
const OPENINGS: [[&str; 2]; 3] = [["FORWARD", "-i"], ["FORWARD", "-o"], ["INPUT", "-i"]];

pub async fn apply(open: bool) -> Result<()> {
    // Merely asking a back end would create its tables, so look first.
    let legacy_tables = fs::read_to_string("/proc/net/ip_tables_names").unwrap_or_default();
    let mut failures = Failures::default();
    if legacy_tables.lines().any(|table| table == "filter") {
        failures.note(apply_with("iptables-legacy", open).await);
    }
    if nftables::has_table("ip filter").await? {
        failures.note(apply_with("iptables-nft", open).await);
    }
    failures.into_result()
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
