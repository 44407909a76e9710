//! Lets the gateways replace their keys one at a time, each while another carries its traffic.

use tombolo_api::{
    condition::{Verdict, reason},
    local::{GatewayNodeStatus, LocalGateway},
    names::GATEWAY_LABEL,
};

use crate::vigil::{self, Vigil};

/// Gives the `wanted` generation to the next gateway, if its turn has come. Says how things stand.
pub fn advance(
    gateways: &mut [LocalGateway],
    wanted: u32,
    vigil: &Vigil,
    broker_answers: bool,
) -> Verdict {
    let waiting = |message| Verdict::bad(reason::PENDING, message);
    let held = |gateway: &LocalGateway| {
        let report =
            vigil.fresh_report(&gateway.node).filter(|report| !report.public_keys.is_empty());
        report.map_or(gateway.key_generation, |report| report.key_generation)
    };
    let busy = gateways.iter().position(|gateway| held(gateway) != gateway.key_generation);
    let Some(turn) =
        busy.or_else(|| gateways.iter().position(|gateway| gateway.key_generation != wanted))
    else {
        return conclusion(gateways, wanted, vigil);
    };
    let obstacle = match broker_answers {
        true => uncovered(&gateways[turn], gateways, vigil)
            .map(|member| format!("another gateway is ready, with tunnels to {member}")),
        false => Some("the broker can pass on new ones".into()),
    };
    // A turn is taken back if the other gateway begins to stop while this one drains.
    let gateway = &mut gateways[turn];
    gateway.key_generation = if obstacle.is_some() { held(gateway) } else { wanted };
    waiting(match obstacle {
        Some(obstacle) => format!("gateway {} keeps its old keys until {obstacle}", gateway.node),
        None => format!("gateway {} is replacing its keys", gateway.node),
    })
}

/// Other members trust a silent gateway's last keys for as long as it has a slot.
fn conclusion(gateways: &[LocalGateway], wanted: u32, vigil: &Vigil) -> Verdict {
    let is_old = |report: &GatewayNodeStatus| {
        !report.public_keys.is_empty() && report.key_generation != wanted
    };
    match gateways.iter().find(|gateway| vigil.last_report(&gateway.node).is_some_and(is_old)) {
        None => Verdict::good("Current", ""),
        Some(LocalGateway { node, .. }) => Verdict::bad(
            "Silent",
            format!(
                "gateway {node} does not report, and its old keys are still trusted: start it, or label its node {GATEWAY_LABEL}=false"
            ),
        ),
    }
}

/// A member that would lose a tunnel without `gateway`. A sole gateway has nobody to wait for.
fn uncovered<'a>(
    gateway: &LocalGateway,
    all: &[LocalGateway],
    vigil: &'a Vigil,
) -> Option<&'a str> {
    let others = all.iter().filter(|other| other.node != gateway.node);
    let others: Vec<_> = others.filter_map(|other| vigil.fresh_report(&other.node)).collect();
    let mut needed = vigil::tunnels(vigil.fresh_report(&gateway.node).filter(|_| all.len() > 1)?);
    for other in others.iter().filter(|other| vigil::state(other) == Some(reason::READY)) {
        needed = &needed - &vigil::tunnels(other);
    }
    needed.first().map(|(member, _)| *member)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::samples::{on_node, report};

    /// Takes each gateway's assigned generation, the one that it has, and its tunnels.
    fn assigned_next(states: &[(u32, u32, &[&str])], broker_answers: bool) -> Vec<u32> {
        let (mut gateways, mut vigil) = (on_node(1).cluster.gateways, Vigil::default());
        gateways.truncate(states.len());
        let reports =
            gateways.iter_mut().zip(states).map(|(gateway, (assigned, held, members))| {
                let mut report = report("Ready", members);
                (gateway.key_generation, report.key_generation) = (*assigned, *held);
                (gateway.node.clone(), report)
            });
        vigil.observe(reports.collect(), Duration::from_secs(60), true, Duration::ZERO);
        let verdict = advance(&mut gateways, 1, &vigil, broker_answers);
        assert_eq!(verdict.holds, states.iter().all(|(_, held, _)| *held == 1));
        gateways.iter().map(|gateway| gateway.key_generation).collect()
    }

    #[test]
    fn the_second_gateway_waits_until_every_member_has_the_firsts_new_keys() {
        let both = &["north", "west"][..];
        assert_eq!(assigned_next(&[(0, 0, both), (0, 0, both)], true), [1, 0]);
        assert_eq!(assigned_next(&[(1, 0, both), (0, 0, both)], true), [1, 0]);
        assert_eq!(assigned_next(&[(1, 0, both), (0, 0, &[])], true), [0, 0]);
        assert_eq!(assigned_next(&[(1, 1, &["west"]), (0, 0, both)], true), [1, 0]);
        assert_eq!(assigned_next(&[(1, 1, both), (0, 0, both)], true), [1, 1]);
        assert_eq!(assigned_next(&[(1, 1, both), (1, 1, both)], true), [1, 1]);
    }

    #[test]
    fn a_silent_gateway_neither_covers_for_another_nor_counts_as_done() {
        for (assigned, expected) in
            [(0, "east-1 keeps its old keys"), (1, "east-2 does not report")]
        {
            let (mut gateways, mut vigil) = (on_node(1).cluster.gateways, Vigil::default());
            gateways.iter_mut().for_each(|gateway| gateway.key_generation = assigned);
            for second in [0, 30] {
                let mut reports =
                    ["east-1", "east-2"].map(|node| (node.to_owned(), report("Ready", &["west"])));
                (reports[0].1.driver, reports[0].1.key_generation) = (second.to_string(), assigned);
                vigil.observe(
                    reports.into(),
                    Duration::from_secs(60),
                    true,
                    Duration::from_secs(second),
                );
            }
            let verdict = advance(&mut gateways, 1, &vigil, true);
            assert!(!verdict.holds && verdict.message.contains(expected), "{verdict}");
        }
    }

    #[test]
    fn a_sole_gateway_goes_ahead_but_not_without_the_broker() {
        assert_eq!(assigned_next(&[(0, 0, &["west"])], true), [1]);
        assert_eq!(assigned_next(&[(0, 0, &["west"])], false), [0]);
    }
}
