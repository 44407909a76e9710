use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnetwork::IpNetwork;
use proptest::prelude::*;

use crate::protocol::{AllowedIpChange, routes::Routes};

/// Few addresses, which differ in their first and last bits, so that prefixes often nest and collide.
fn address() -> impl Strategy<Value = IpAddr> {
    (any::<bool>(), 0..4u32, 0..4u32).prop_map(|(is_ipv4, high, low)| match is_ipv4 {
        true => Ipv4Addr::from_bits(high << 30 | low).into(),
        false => Ipv6Addr::from_bits(u128::from(high) << 126 | u128::from(low)).into(),
    })
}

fn prefix() -> impl Strategy<Value = IpNetwork> {
    (address(), 0..3u8, any::<bool>()).prop_map(|(address, bits, is_long)| {
        let length = if is_long { IpNetwork::from(address).prefix() - bits } else { bits };
        IpNetwork::new(IpNetwork::new(address, length).unwrap().network(), length).unwrap()
    })
}

fn change() -> impl Strategy<Value = AllowedIpChange> {
    prop_oneof![
        6 => prefix().prop_map(AllowedIpChange::Add),
        3 => prefix().prop_map(AllowedIpChange::Remove),
        1 => Just(AllowedIpChange::RemoveAll),
    ]
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn routes_agree_with_a_plain_list(
        changes in prop::collection::vec((0..3u8, change()), 0..60),
        addresses in prop::collection::vec(address(), 30),
    ) {
        let (mut routes, mut list) = (Routes::default(), BTreeMap::new());
        for (peer, change) in changes {
            routes.apply(&[peer; 32], change);
            match change {
                AllowedIpChange::Add(prefix) => list.extend([(prefix, peer)]),
                AllowedIpChange::Remove(prefix) => list.retain(|listed, owner| (*listed, *owner) != (prefix, peer)),
                AllowedIpChange::RemoveAll => list.retain(|_, owner| *owner != peer),
            }
        }
        let mut owner = routes.cached();
        for address in addresses {
            let longest = list.iter().filter(|(prefix, _)| prefix.contains(address)).max_by_key(|(prefix, _)| prefix.prefix());
            prop_assert_eq!(owner(address).map(|key| key[0]), longest.map(|(_, peer)| *peer));
        }
        for peer in 0..3 {
            let owned: Vec<_> = list.iter().filter(|(_, owner)| **owner == peer).map(|(prefix, _)| *prefix).collect();
            prop_assert_eq!(routes.of(&[peer; 32]), owned);
        }
    }
}
