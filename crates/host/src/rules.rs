//! The policy rules that lead to Tombolo's tables.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use netlink_packet_route::{
    AddressFamily,
    RouteNetlinkMessage::{DelRule, GetRule, NewRule},
    route::RouteProtocol,
    rule::{RuleAction, RuleAttribute, RuleMessage},
};
use tombolo_plan::host::{Owner, Rule};

use crate::{
    Failures,
    netlink::{Netlink, attribute},
};

pub async fn apply(netlink: &Netlink, owner: Owner, wanted: &BTreeSet<Rule>) -> Result<()> {
    let mut request = RuleMessage::default();
    request.header.family = AddressFamily::Inet;
    let mut missing = wanted.clone();
    let mut failures = Failures::default();
    for reply in netlink.dump(GetRule(request)).await? {
        if let NewRule(message) = reply
            && let Some(rule) = read(&message, owner)
            && !missing.remove(&rule)
        {
            let deleted = netlink.delete(DelRule(write(&rule))).await;
            failures.note(deleted.with_context(|| format!("deleting {rule:?}")));
        }
    }
    for rule in missing {
        tracing::debug!("adding {rule:?}");
        let added = netlink.create(NewRule(write(&rule))).await;
        failures.note(added.with_context(|| format!("adding {rule:?}")));
    }
    failures.into_result()
}

pub fn read(message: &RuleMessage, owner: Owner) -> Option<Rule> {
    let id = *attribute!(message.attributes, RuleAttribute::Table)?;
    Some(Rule {
        table: owner.tables().into_iter().find(|table| *table as u32 == id)?,
        priority: attribute!(message.attributes, RuleAttribute::Priority).copied().unwrap_or(0),
        from_device: attribute!(message.attributes, RuleAttribute::Iifname).cloned(),
    })
}

fn write(rule: &Rule) -> RuleMessage {
    let mut message = RuleMessage::default();
    message.header.family = AddressFamily::Inet;
    message.header.action = RuleAction::ToTable;
    message.attributes = vec![
        RuleAttribute::Priority(rule.priority),
        RuleAttribute::Table(rule.table as u32),
        // systemd-networkd deletes the rules that it did not make, unless they are the kernel's.
        RuleAttribute::Protocol(RouteProtocol::Kernel),
    ];
    message.attributes.extend(rule.from_device.clone().map(RuleAttribute::Iifname));
    message
}
