//! Hands out indexes, ranges, addresses and slots. What someone holds, they keep.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
};

use tombolo_api::{
    Range, SLOTS, Slot,
    broker::{MAX_MEMBERS, MembershipSpec},
    names,
};

/// The ranges that members' blocks are cut from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pools {
    pub transit: Range,
    pub alias: Range,
}

/// Room for 16,382 nodes, and for a pod range of the usual size.
pub const TRANSIT_PREFIX: u8 = 18;
pub const ALIAS_PREFIX: u8 = 16;

/// A membership with the lowest index that clashes with none of `taken`, if there is room.
pub fn membership(member: &str, taken: &[MembershipSpec], pools: Pools) -> Option<MembershipSpec> {
    let at = |index| {
        Some(MembershipSpec {
            index,
            namespace: names::member_namespace(member),
            transit_ranges: vec![block(pools.transit, TRANSIT_PREFIX, index)?],
            alias_ranges: vec![block(pools.alias, ALIAS_PREFIX, index)?],
        })
    };
    (1..=MAX_MEMBERS).map_while(at).find(|new| !taken.iter().any(|old| clash(old, new)))
}

pub fn clash(a: &MembershipSpec, b: &MembershipSpec) -> bool {
    fn blocks(spec: &MembershipSpec) -> impl Iterator<Item = &Range> {
        spec.transit_ranges.iter().chain(&spec.alias_ranges)
    }
    a.index == b.index || blocks(a).any(|x| blocks(b).any(|y| x.overlaps(*y)))
}

/// An address from `range` for each node, given the one that it has.
pub fn transit_addresses<'a>(
    range: Range,
    nodes: &BTreeMap<&'a str, Option<IpAddr>>,
) -> BTreeMap<&'a str, IpAddr> {
    assign(nodes, |address| range.contains(*address), range.addresses().skip(1))
}

/// A slot for each gateway, given the one that it has. Spares get none, until a holder is dead.
pub fn slots<'a>(
    gateways: &BTreeMap<&'a str, Option<Slot>>,
    is_dead: impl Fn(&str) -> bool,
) -> BTreeMap<&'a str, Slot> {
    let mut slots = assign(gateways, |slot| *slot < SLOTS, 0..SLOTS);
    let (holders, spares): (Vec<&str>, Vec<&str>) =
        gateways.keys().partition(|name| slots.contains_key(*name));
    let dead = holders.into_iter().filter(|name| is_dead(name));
    for (dead, spare) in dead.zip(spares.into_iter().filter(|name| !is_dead(name))) {
        let freed = slots.remove(dead);
        slots.extend(freed.map(|slot| (spare, slot)));
    }
    slots
}

fn assign<'a, T: Ord + Copy>(
    holders: &BTreeMap<&'a str, Option<T>>,
    valid: impl Fn(&T) -> bool,
    supply: impl Iterator<Item = T>,
) -> BTreeMap<&'a str, T> {
    let mut used = BTreeSet::new();
    let mut assigned = BTreeMap::new();
    let mut waiting = Vec::new();
    for (&name, held) in holders {
        match held.filter(|held| valid(held) && used.insert(*held)) {
            Some(held) => drop(assigned.insert(name, held)),
            None => waiting.push(name),
        }
    }
    assigned.extend(waiting.into_iter().zip(supply.filter(|free| !used.contains(free))));
    assigned
}

fn block(pool: Range, prefix: u8, index: u16) -> Option<Range> {
    let IpAddr::V4(first) = pool.first() else { return None };
    let first = first.to_bits().checked_add(u32::from(index) << (32 - prefix))?;
    Range::around(Ipv4Addr::from_bits(first).into(), prefix).filter(|block| pool.covers(*block))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::samples::{ip, ranges};

    fn pools(text: &str) -> Pools {
        Pools { transit: ranges(text)[0], alias: ranges(text)[1] }
    }

    #[test]
    fn the_default_pools_hold_every_index_and_a_freed_one_is_used_again() {
        let pools = pools("252.0.0.0/8 248.0.0.0/6");
        let first = membership("east", &[], pools).unwrap();
        assert_eq!(first.transit_ranges, ranges("252.0.64.0/18"));
        assert_eq!(first.alias_ranges, ranges("248.1.0.0/16"));
        let second = membership("west", std::slice::from_ref(&first), pools).unwrap();
        assert_eq!(second.index, 2);
        assert_eq!(membership("east", &[second], pools), Some(first));
        assert_eq!(block(pools.transit, 18, MAX_MEMBERS), Some(ranges("252.255.192.0/18")[0]));
        assert_eq!(block(pools.alias, 16, MAX_MEMBERS), Some(ranges("251.255.0.0/16")[0]));
    }

    #[test]
    fn a_full_pool_gives_nothing() {
        let small = pools("100.64.0.0/17 248.0.0.0/6");
        let only = membership("east", &[], small).unwrap();
        assert_eq!(membership("west", &[only], small), None);
    }

    #[test]
    fn an_address_held_twice_or_out_of_range_is_replaced() {
        let held = |address| Some(ip(address));
        let nodes = [
            ("a", None),
            ("b", held("252.0.0.1")),
            ("c", held("252.0.0.1")),
            ("d", held("10.0.0.1")),
        ];
        let assigned = transit_addresses(ranges("252.0.0.0/18")[0], &nodes.into());
        let expected = ["252.0.0.2", "252.0.0.1", "252.0.0.3", "252.0.0.4"].map(ip);
        assert_eq!(Vec::from_iter(assigned.into_values()), expected);
    }

    #[test]
    fn a_dead_gateway_yields_its_slot_only_to_a_live_spare() {
        let held =
            [("a", Some(0)), ("b", Some(1)), ("c", Some(2)), ("d", Some(3)), ("e", None)].into();
        let with_dead = |dead: &str| {
            String::from_iter(
                slots(&held, |name| dead.contains(name))
                    .iter()
                    .map(|(name, slot)| format!("{name}{slot}")),
            )
        };
        assert_eq!(["bc", "be"].map(with_dead), ["a0c2d3e1", "a0b1c2d3"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn as_gateways_come_and_go_slots_stay_put_distinct_and_in_use(
            steps in prop::collection::vec(prop::sample::subsequence(vec!["a", "b", "c", "d", "e", "f"], 0..=6), 1..20),
        ) {
            let mut before = BTreeMap::new();
            for present in steps {
                let now = slots(&present.iter().map(|&name| (name, before.get(name).copied())).collect(), |_| false);
                prop_assert_eq!(BTreeSet::from_iter(now.values()).len(), present.len().min(4));
                for name in present.iter().filter(|name| before.contains_key(*name)) {
                    prop_assert_eq!(now.get(name), before.get(name));
                }
                before = now;
            }
        }
    }
}
