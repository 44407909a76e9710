//! One nftables table, replaced whole in one transaction when it differs.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::Value;
use tombolo_plan::host::Owner;

use crate::program;

pub struct OwnedTable {
    name: &'static str,
    applied: Option<Applied>,
    trusted: bool,
}

/// nft lists rules in its own words, so drift shows only against an earlier listing.
struct Applied {
    contents: Option<String>,
    listing: Option<String>,
}

impl OwnedTable {
    pub fn new(name: &'static str) -> Self {
        Self { name, applied: None, trusted: false }
    }

    pub fn distrust(&mut self) {
        self.trusted = false;
    }

    pub async fn apply(&mut self, contents: Option<&str>) -> Result<()> {
        let name = self.name;
        let unchanged = match &self.applied {
            Some(applied) if applied.contents.as_deref() == contents => {
                self.trusted || self.listing().await? == applied.listing
            }
            _ => contents.is_none() && self.listing().await?.is_none(),
        };
        if !unchanged {
            tracing::info!("writing nftables table {name}");
            let table = contents.map(|contents| format!("table inet {name} {{{contents}}}\n"));
            let script = format!(
                "table inet {name}\ndelete table inet {name}\n{}",
                table.unwrap_or_default()
            );
            program::run("nft", &["-f", "-"], &script).await?;
            let listing = self.listing().await?;
            // Whoever deleted it again at once must not make its absence the expected state.
            let listing = listing.or(contents.map(str::to_owned));
            self.applied = Some(Applied { contents: contents.map(str::to_owned), listing });
        } else if contents.is_none() {
            self.applied = Some(Applied { contents: None, listing: None });
        }
        self.trusted = true;
        Ok(())
    }

    pub async fn listing(&self) -> Result<Option<String>> {
        let output =
            program::output("nft", &["--terse", "list", "table", "inet", self.name], "").await?;
        Ok(output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned()))
    }
}

/// The family and name of each of the host's tables, whoever made it.
pub async fn tables() -> Result<Vec<String>> {
    let tables = program::run("nft", &["list", "tables"], "").await?;
    Ok(tables.lines().filter_map(|line| line.strip_prefix("table ")).map(str::to_owned).collect())
}

/// The byte counter of each element of a set in `owner`'s table.
pub async fn counters(owner: Owner, set: &str) -> Result<BTreeMap<String, u64>> {
    let arguments = ["--json", "list", "set", "inet", owner.firewall_table(), set];
    let listing: Value = serde_json::from_str(&program::run("nft", &arguments, "").await?)?;
    let items = listing["nftables"].as_array().into_iter().flatten();
    let elements = items.filter_map(|item| item["set"]["elem"].as_array()).flatten();
    let counter = |element: &Value| {
        let element = &element["elem"];
        Some((element["val"].as_str()?.to_owned(), element["counter"]["bytes"].as_u64()?))
    };
    Ok(elements.filter_map(counter).collect())
}
