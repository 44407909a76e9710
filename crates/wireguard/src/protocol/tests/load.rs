use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use gotatun::{
    noise::TimerParams,
    packet::{Packet, WgHandshakeInit},
};

use super::node::*;
use crate::protocol::{
    Endpoint, Secret,
    gate::{CEILING, HOST_LIMIT, LOAD_THRESHOLD},
    identity::{EarlyInitiation, Identity, MAX_EARLY},
};

/// Nodes 1 and 2, of which node 1 repeats its initiation at every tick.
fn impatient_pair() -> (Node, Node) {
    strangers(TimerParams {
        rekey_timeout: Duration::ZERO..=Duration::ZERO,
        ..TimerParams::default()
    })
}

/// Initiations from a key that is no peer, each from another address. Returns the number of answers.
fn flood(node: &mut Node, count: u32) -> usize {
    let mut stranger = Node::new(66);
    stranger.set(eager_peer(node.number));
    let initiation = stranger.sent_one(INITIATION);
    for source in 0..count {
        node.hear(SocketAddr::from((source.to_be_bytes(), 1)), &initiation);
    }
    node.sent().len()
}

#[test]
fn under_load_a_handshake_needs_a_cookie_for_its_own_address() {
    let (mut one, mut two) = impatient_pair();
    assert_eq!(flood(&mut two, LOAD_THRESHOLD), 0);
    one.set(eager_peer(2));
    two.hear(address(1), &one.sent_one(INITIATION));
    one.hear(address(66), &two.sent_one(COOKIE));
    assert_eq!(one.peers()[0].endpoint, Some(address(2)));

    one.tick(Duration::ZERO);
    let with_cookie = one.sent_one(INITIATION);
    two.hear(address(77), &with_cookie);
    two.sent_one(COOKIE);
    two.hear(address(1), &with_cookie);
    assert!(reaches(&mut one, &mut two));
}

#[test]
fn under_load_a_host_with_a_cookie_gets_only_its_share() {
    let (mut one, mut two) = impatient_pair();
    flood(&mut two, LOAD_THRESHOLD);
    one.set(eager_peer(2));
    settle(&mut [&mut one, &mut two]);
    for _ in 0..2 * HOST_LIMIT {
        one.tick(Duration::ZERO);
        two.hear(address(1), &one.sent_one(INITIATION));
    }
    assert_eq!(two.sent().len(), HOST_LIMIT as usize);
}

#[test]
fn cookies_have_a_ceiling_and_end_a_second_after_the_load() {
    let mut two = Node::new(2);
    assert_eq!(flood(&mut two, CEILING + 10), (CEILING - LOAD_THRESHOLD) as usize);
    for cookies in [1, 0] {
        two.tick(Duration::from_secs(1));
        assert_eq!(flood(&mut two, 1), cookies);
    }
}

#[test]
fn only_so_many_initiations_of_unknown_peers_are_kept() {
    let identity = Identity::new(Secret([1; 32])).unwrap();
    let sender = |number: usize| std::array::from_fn(|byte| number.to_le_bytes()[byte % 8]);
    for number in 0..=MAX_EARLY {
        identity.keep_early(EarlyInitiation {
            sender: sender(number),
            from: Endpoint { remote: address(66), local: None },
            message: Packet::copy_from(&WgHandshakeInit::new()),
            arrived: Instant::now(),
        });
    }
    assert!(identity.take_early(&sender(0)).is_none() && identity.take_early(&sender(1)).is_some());
}
