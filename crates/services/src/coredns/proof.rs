//! Asks the cluster's DNS as any pod would.

use anyhow::{Result, ensure};
use hickory_proto::rr::{RData, RecordType};
use tombolo_api::mcs::{NAME_SERVER, PROOF_NAME};

use crate::dns::client;

/// Passes if the answer for the zone comes from Tombolo.
pub async fn ask_cluster_dns() -> Result<(), String> {
    ask().await.map_err(|error| format!("{error:#}"))
}

async fn ask() -> Result<()> {
    let server = client::name_server()?;
    let reply = client::ask(server, PROOF_NAME, RecordType::TXT).await?;
    let is_ours =
        |data: &RData| matches!(data, RData::TXT(text) if text.to_string() == NAME_SERVER);
    // How it fails varies from one query to the next, and a condition should not.
    ensure!(
        reply.is_some_and(|reply| reply.answers.iter().any(|r| is_ours(&r.data))),
        "{server} gives no answer of ours"
    );
    Ok(())
}
