//! `tombolo label`: changes a member's labels, and whom it admits as peers.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use kube::ResourceExt;
use tombolo_api::{names, text};

use crate::{
    cluster::{
        membership,
        target::Target,
        topology::{self, Edit, Label},
    },
    commands::broker::Broker,
    ui::terminal::{Consent, say},
};

#[derive(clap::Args)]
pub struct Args {
    /// The member's name
    name: String,
    /// A label to set, like env=prod, or to remove, like env-
    #[arg(value_name = "KEY=VALUE", value_delimiter = ',', value_parser = topology::parse_label)]
    labels: Vec<Label>,
    /// The members that it admits: names, labels like env=shared, or all
    #[arg(long, value_name = "SELECTOR", value_parser = topology::parse_selector)]
    peers: Option<String>,
    #[command(flatten)]
    consent: Consent,
}

pub async fn run(Args { name, labels, peers, consent }: Args, target: &Target) -> Result<()> {
    names::check_member_name(&name)?;
    let client = target.connect().await?;
    Broker::find(&client).await?;
    let edit = Edit { labels: &labels, selector: peers.as_deref() };
    let (all, unreadable) = membership::list(&client).await?;
    if let Some(why) = unreadable.get(&name) {
        bail!(membership::unreadable(&name, why));
    }
    let own = all.iter().find(|membership| membership.name_any() == name).cloned();
    let own = own.with_context(|| format!("{name} is not a member: see `tombolo status`"))?;
    ensure!(
        edit.is_empty() || !own.labels().contains_key(names::DECLARED_LABEL),
        "{name} is declared in the broker chart's values: change its labels and peers there"
    );
    let previews = edit.preview(&all, &[&name])?;
    edit.doubts(&name, &previews[1]).iter().for_each(|doubt| say(&format!("warning: {doubt}")));
    let [before, after] = previews.map(|mut peers| peers.remove(&name).unwrap_or_default());
    let list = |names: BTreeSet<String>| text::short_list(&Vec::from_iter(names));
    if !before.is_subset(&after) {
        consent.ask(&format!(
            "All traffic between {name} and {} will stop, and the services that they import from each other will go.",
            list(&before - &after)
        ))?;
    }
    let peering = edit.make(&client, own).await?;
    say(&format!(
        "{name} has the labels [{}], and admits {}. Its peers are [{}].",
        text::list(peering.labels.iter().map(|(key, value)| format!("{key}={value}"))),
        peering.selector.as_deref().unwrap_or(names::ALL),
        list(after)
    ));
    Ok(())
}
