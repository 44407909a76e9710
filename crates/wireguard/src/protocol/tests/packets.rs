use std::time::Duration;

use gotatun::noise::TimerParams;
use proptest::prelude::*;

use super::node::*;
use crate::protocol::{Change, PeerChange, ip::IpHeader};

#[test]
fn hundreds_of_peers_each_get_their_own_packets_in_order() {
    let mut hub = Node::new(1);
    let mut spokes: Vec<Node> = (2..=251).map(Node::new).collect();
    for spoke in &mut spokes {
        hub.set(peer(spoke.number));
        spoke.set(peer(1));
    }
    for turn in 0..3 {
        hub.send(&spokes.iter().map(|spoke| packet(1, spoke.number, &[turn])).collect::<Vec<_>>());
        spokes.iter().for_each(|spoke| spoke.send(&[packet(spoke.number, 1, &[turn])]));
        settle(&mut spokes.iter_mut().chain([&mut hub]).collect::<Vec<_>>());
    }
    assert_eq!(hub.delivered.len(), 3 * 250);
    for spoke in spokes {
        assert_eq!(spoke.delivered, [0, 1, 2].map(|turn| packet(1, spoke.number, &[turn])));
    }
}

#[test]
fn a_peer_cannot_send_from_the_address_of_another_or_of_nobody() {
    let (mut one, mut two) = connected(TimerParams::default());
    two.set(peer(3));
    one.send(&[packet(3, 2, b"another's"), packet(4, 2, b"nobody's"), packet(1, 2, b"its own")]);
    settle(&mut [&mut one, &mut two]);
    assert_eq!(two.delivered, [packet(1, 2, b"its own")]);
}

#[test]
fn only_a_fresh_and_authentic_message_moves_an_endpoint() {
    let (mut one, mut two) = strangers(TimerParams::default());
    one.set(eager_peer(2));
    let initiation = one.sent_one(INITIATION);
    two.hear(address(1), &initiation);
    assert!(reaches(&mut one, &mut two));
    one.send(&[packet(1, 2, b"data")]);
    let data = one.sent_one(DATA);
    let mut forged = data.clone();
    forged[20] ^= 1;

    two.hear(address(66), &forged);
    two.hear(address(66), &initiation);
    assert_eq!(two.peers()[0].endpoint, Some(address(1)));
    two.hear(address(77), &data);
    two.hear(address(66), &data);
    assert_eq!(two.peers()[0].endpoint, Some(address(77)));
    assert_eq!(two.delivered.len(), 1);
}

#[test]
fn the_newest_packets_wait_for_a_handshake_within_limits() {
    for (size, kept) in [(1, 128), (996, 32)] {
        let (mut one, mut two) = strangers(TimerParams::default());
        let packets: Vec<_> = (0..200).map(|number| packet(1, 2, &vec![number; size])).collect();
        one.send(&packets);
        settle(&mut [&mut one, &mut two]);
        assert!(
            two.delivered == packets[200 - kept..],
            "{} packets were kept",
            two.delivered.len()
        );
    }
}

#[test]
fn a_packet_does_not_wait_for_ever() {
    let (mut one, mut two) = strangers(TimerParams::default());
    for payload in [b"stale", b"fresh"] {
        one.send(&[packet(1, 2, payload)]);
        one.tick(Duration::from_secs(20));
    }
    settle(&mut [&mut one, &mut two]);
    assert_eq!(two.delivered, [packet(1, 2, b"fresh")]);
}

#[test]
fn packets_are_padded_to_sixteen_bytes_but_not_past_the_mtu() {
    let (one, _) = connected(TimerParams::default());
    for (length, padded) in [(29, 32), (32, 32), (1409, 1420), (1420, 1420), (1501, 1501)] {
        one.send(&[packet(1, 2, &vec![0; length - 28])]);
        assert_eq!(one.sent_one(DATA).len(), padded + 32);
    }
}

#[test]
fn both_ends_count_the_same_bytes() {
    let (one, two) = connected(TimerParams::default());
    // The initiation, a keepalive and the probe one way, and the response the other.
    assert_eq!((one.peers()[0].sent_bytes, one.peers()[0].received_bytes), (148 + 32 + 80, 92));
    assert_eq!((two.peers()[0].received_bytes, two.peers()[0].sent_bytes), (148 + 32 + 80, 92));
}

#[test]
fn a_removed_peer_is_not_heard_and_keeps_no_prefix() {
    let remove =
        Change { peers: vec![PeerChange { remove: true, ..known(1) }], ..Change::default() };
    for change in [remove, Change { replace_peers: true, ..Change::default() }] {
        let (mut one, mut two) = connected(TimerParams::default());
        two.apply(change);
        assert!(!reaches(&mut one, &mut two));
        two.set(known(1));
        assert_eq!(two.peers()[0].allowed_ips, []);
    }
}

#[test]
fn neither_an_update_nor_our_own_key_makes_a_peer() {
    let mut one = Node::new(1);
    one.set(PeerChange { update_only: true, ..peer(2) });
    one.set(peer(1));
    assert!(one.peers().is_empty());
}

#[test]
fn a_packet_that_is_shorter_than_it_claims_is_no_packet() {
    let whole = packet(1, 2, b"payload");
    assert!(IpHeader::parse(&whole).is_some());
    assert!((0..whole.len()).all(|length| IpHeader::parse(&whole[..length]).is_none()));
}

proptest! {
    #![proptest_config(crate::seeded(64))]

    #[test]
    fn junk_gets_no_answer_and_disturbs_no_tunnel(
        kind in 0..6u8,
        length in prop_oneof![Just(148), Just(92), Just(64), 0..200usize],
        mut junk in prop::collection::vec(any::<u8>(), 200),
    ) {
        let (mut one, mut two) = connected(TimerParams::default());
        one.send(&[packet(1, 2, b"to learn the index")]);
        junk[..8].copy_from_slice(&one.sent_one(DATA)[..8]);
        junk[0] = kind;
        two.hear(address(66), &junk[..length]);
        prop_assert!(two.sent().is_empty() && two.delivered.is_empty());
        prop_assert!(reaches(&mut two, &mut one));
    }
}
