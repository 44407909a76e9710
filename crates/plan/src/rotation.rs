//! Lets the gateways replace their keys one at a time, each while another carries its traffic.

use tombolo_api::{
    condition::{Verdict, reason},
    local::LocalGateway,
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
    let busy = |node: &str| waiting(format!("gateway {node} is replacing its keys"));
    let is_busy = |gateway: &&LocalGateway| {
        let report =
            vigil.fresh_report(&gateway.node).filter(|report| !report.public_keys.is_empty());
        report.is_some_and(|report| report.key_generation != gateway.key_generation)
    };
    if let Some(gateway) = gateways.iter().find(is_busy) {
        return busy(&gateway.node);
    }
    let Some(turn) = gateways.iter().position(|gateway| gateway.key_generation != wanted) else {
        return Verdict::good("Current", "");
    };
    let node = gateways[turn].node.clone();
    if !broker_answers {
        return waiting(format!(
            "gateway {node} keeps its old keys until the broker can pass on new ones"
        ));
    }
    let others = gateways.iter().filter(|other| other.node != node);
    let others: Vec<_> = others.filter_map(|other| vigil.fresh_report(&other.node)).collect();
    let mut needed = vigil.fresh_report(&node).map(vigil::tunnels).unwrap_or_default();
    for other in others.iter().filter(|other| vigil::state(other) == Some(reason::READY)) {
        needed = &needed - &vigil::tunnels(other);
    }
    if let Some((member, _)) = needed.first().filter(|_| !others.is_empty()) {
        return waiting(format!(
            "gateway {node} keeps its old keys until another gateway is ready, with tunnels to {member}"
        ));
    }
    gateways[turn].key_generation = wanted;
    busy(&node)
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
        vigil.observe(reports.collect(), Duration::from_secs(60), Duration::ZERO);
        let verdict = advance(&mut gateways, 1, &vigil, broker_answers);
        assert_eq!(verdict.holds, states.iter().all(|(_, held, _)| *held == 1));
        gateways.iter().map(|gateway| gateway.key_generation).collect()
    }

    #[test]
    fn the_second_gateway_waits_until_every_member_has_the_firsts_new_keys() {
        let both = &["north", "west"][..];
        assert_eq!(assigned_next(&[(0, 0, both), (0, 0, both)], true), [1, 0]);
        assert_eq!(assigned_next(&[(1, 0, both), (0, 0, both)], true), [1, 0]);
        assert_eq!(assigned_next(&[(1, 1, &["west"]), (0, 0, both)], true), [1, 0]);
        assert_eq!(assigned_next(&[(1, 1, both), (0, 0, both)], true), [1, 1]);
        assert_eq!(assigned_next(&[(1, 1, both), (1, 1, both)], true), [1, 1]);
    }

    #[test]
    fn a_sole_gateway_goes_ahead_but_not_without_the_broker() {
        assert_eq!(assigned_next(&[(0, 0, &["west"])], true), [1]);
        assert_eq!(assigned_next(&[(0, 0, &["west"])], false), [0]);
    }
}
