//! The policy rules that lead to Tombolo's tables.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use netlink_packet_route::{
    IpProtocol,
    RouteNetlinkMessage::{DelRule, GetRule, NewRule},
    route::RouteProtocol,
    rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange},
};
use tombolo_api::{Family, Range};
use tombolo_plan::host::{Owner, Rule};

use crate::{
    Failures,
    netlink::{self, Netlink, attribute},
};

pub async fn apply(netlink: &Netlink, owner: Owner, wanted: &BTreeSet<Rule>) -> Result<()> {
    let mut missing = wanted.clone();
    let mut failures = Failures::default();
    for rule in present(netlink, owner).await? {
        if !missing.remove(&rule) {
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

pub async fn present(netlink: &Netlink, owner: Owner) -> Result<Vec<Rule>> {
    let mut present = Vec::new();
    for family in Family::BOTH {
        let mut request = RuleMessage::default();
        request.header.family = netlink::family(family);
        for reply in netlink.dump(GetRule(request)).await? {
            if let NewRule(message) = reply {
                present.extend(read(&message, owner).filter(|rule| rule.family == family));
            }
        }
    }
    Ok(present)
}

pub fn read(message: &RuleMessage, owner: Owner) -> Option<Rule> {
    let id = *attribute!(message.attributes, RuleAttribute::Table)?;
    Some(Rule {
        table: owner.table(id)?,
        priority: attribute!(message.attributes, RuleAttribute::Priority).copied().unwrap_or(0),
        from_device: attribute!(message.attributes, RuleAttribute::Iifname).cloned(),
        family: netlink::read_family(message.header.family)?,
        to: attribute!(message.attributes, RuleAttribute::Destination)
            .and_then(|first| Range::around(*first, message.header.dst_len)),
        to_udp_ports: attribute!(message.attributes, RuleAttribute::DestinationPortRange)
            .map(|ports| [ports.start, ports.end]),
    })
}

fn write(rule: &Rule) -> RuleMessage {
    let mut message = RuleMessage::default();
    message.header.family = netlink::family(rule.family);
    message.header.dst_len = rule.to.map_or(0, Range::prefix);
    message.header.action = RuleAction::ToTable;
    message.attributes = vec![
        RuleAttribute::Priority(rule.priority),
        RuleAttribute::Table(rule.table as u32),
        // systemd-networkd deletes the rules that it did not make, unless they are the kernel's.
        RuleAttribute::Protocol(RouteProtocol::Kernel),
    ];
    message.attributes.extend(rule.from_device.clone().map(RuleAttribute::Iifname));
    message.attributes.extend(rule.to.map(|to| RuleAttribute::Destination(to.first())));
    if let Some([start, end]) = rule.to_udp_ports {
        message.attributes.push(RuleAttribute::IpProtocol(IpProtocol::Udp));
        message.attributes.push(RuleAttribute::DestinationPortRange(RulePortRange { start, end }));
    }
    message
}
