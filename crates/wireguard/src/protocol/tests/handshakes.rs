use std::{ops::RangeInclusive, time::Duration};

use gotatun::noise::TimerParams;
use proptest::prelude::*;

use super::node::*;
use crate::protocol::{Change, PeerChange, Secret};

const AT_ONCE: RangeInclusive<Duration> = Duration::ZERO..=Duration::ZERO;
const SECOND: Duration = Duration::from_secs(1);

#[test]
fn a_peer_without_traffic_or_keepalive_is_left_in_peace() {
    let (mut one, _) = strangers(TimerParams::default());
    one.tick(SECOND);
    assert_eq!(one.sent(), []);
}

#[test]
fn setting_a_keepalive_starts_one_handshake_at_once() {
    let (mut one, _) = strangers(TimerParams::default());
    one.set(PeerChange { persistent_keepalive: Some(25), ..known(2) });
    one.sent_one(INITIATION);
    one.set(eager_peer(2));
    one.tick(SECOND);
    assert_eq!(one.sent(), []);
}

#[test]
fn a_new_endpoint_gets_the_handshake_without_waiting_for_the_retry() {
    let (mut one, mut two) = strangers(TimerParams::default());
    one.set(PeerChange { endpoint: Some(address(99)), ..known(2) });
    assert!(!reaches(&mut one, &mut two));
    one.set(peer(2));
    settle(&mut [&mut one, &mut two]);
    assert_eq!(two.delivered.len(), 1);
}

#[test]
fn ends_that_initiate_together_connect() {
    let (mut one, mut two) = strangers(TimerParams::default());
    one.send(&[packet(1, 2, b"first")]);
    two.send(&[packet(2, 1, b"first")]);
    settle(&mut [&mut one, &mut two]);
    assert_eq!((one.delivered.len(), two.delivered.len()), (1, 1));
    assert!(reaches(&mut one, &mut two) && reaches(&mut two, &mut one));
}

#[test]
fn an_initiation_that_came_before_its_peer_was_known_is_answered_unless_stale() {
    for (wait, answered) in [(SECOND, true), (6 * SECOND, false)] {
        let (mut one, mut two) = (Node::new(1), Node::new(2));
        one.set(eager_peer(2));
        two.hear(address(1), &one.sent_one(INITIATION));
        two.tick(wait);
        assert_eq!(two.sent(), []);
        two.set(PeerChange { endpoint: None, ..peer(1) });
        assert_eq!(reaches(&mut two, &mut one), answered);
    }
}

#[test]
fn a_responder_sends_no_data_before_the_initiator_has_proved_its_keys() {
    let (mut one, mut two) = strangers(TimerParams::default());
    one.set(eager_peer(2));
    two.hear(address(1), &one.sent_one(INITIATION));
    one.hear(address(2), &two.sent_one(RESPONSE));
    two.send(&[packet(2, 1, b"secret")]);
    assert_eq!(two.sent(), []);
    assert_eq!(two.peers()[0].last_handshake, None);

    two.hear(address(1), &one.sent_one(DATA));
    two.sent_one(DATA);
    assert!(two.peers()[0].last_handshake.is_some());
}

#[test]
fn a_responder_whose_response_was_lost_initiates_itself() {
    let (mut one, mut two) = strangers(TimerParams::default());
    one.set(eager_peer(2));
    two.hear(address(1), &one.sent_one(INITIATION));
    two.sent_one(RESPONSE);
    two.send(&[packet(2, 1, b"waiting")]);
    two.tick(SECOND);
    settle(&mut [&mut one, &mut two]);
    assert_eq!(one.delivered.len(), 1);
}

#[test]
fn an_unanswered_initiation_is_repeated() {
    let (mut one, mut two) =
        strangers(TimerParams { rekey_timeout: AT_ONCE, ..TimerParams::default() });
    one.send(&[packet(1, 2, b"waiting")]);
    one.sent_one(INITIATION);
    one.tick(SECOND);
    settle(&mut [&mut one, &mut two]);
    assert_eq!(two.delivered.len(), 1);
}

#[test]
fn data_that_gets_no_answer_is_acknowledged_by_a_keepalive() {
    let (_, mut two) =
        connected(TimerParams { keepalive_timeout: AT_ONCE, ..TimerParams::default() });
    two.tick(SECOND);
    assert_eq!(two.sent_one(DATA).len(), 32);
}

#[test]
fn a_peer_that_lost_its_session_is_called_again() {
    let (mut one, _) =
        connected(TimerParams { new_handshake_timeout: AT_ONCE, ..TimerParams::default() });
    let mut restarted = Node::new(2);
    restarted.set(peer(1));
    assert!(!reaches(&mut one, &mut restarted));
    one.tick(SECOND);
    settle(&mut [&mut one, &mut restarted]);
    assert!(reaches(&mut one, &mut restarted));
}

#[test]
fn a_packet_of_the_old_session_still_counts_after_rekeying() {
    let (mut one, mut two) =
        connected(TimerParams { rekey_after_time: AT_ONCE, ..TimerParams::default() });
    for round in 1..=20 {
        one.tick(SECOND);
        one.send(&[packet(1, 2, b"late")]);
        let late = one.sent_one(DATA);
        one.tick(SECOND);
        two.hear(address(1), &one.sent_one(INITIATION));
        settle(&mut [&mut one, &mut two]);
        two.tick(SECOND);
        two.hear(address(1), &late);
        assert_eq!(two.delivered.len(), round);
    }
}

#[test]
fn preshared_keys_must_match() {
    for (theirs, connects) in [(7, true), (8, false), (0, false)] {
        let (mut one, mut two) = strangers(TimerParams::default());
        one.set(PeerChange { preshared_key: Some(Secret([7; 32])), ..known(2) });
        two.set(PeerChange { preshared_key: Some(Secret([theirs; 32])), ..known(1) });
        assert_eq!(reaches(&mut one, &mut two), connects);
    }
}

#[test]
fn the_same_private_key_keeps_sessions_and_any_other_ends_them() {
    for (key, survives) in [(2, true), (3, false), (0, false)] {
        let (mut one, mut two) = connected(TimerParams::default());
        two.apply(Change { private_key: Some(Secret([key; 32])), ..Change::default() });
        assert_eq!(reaches(&mut one, &mut two), survives);
    }
}

#[test]
fn a_key_that_anyone_could_pose_as_gets_no_handshake() {
    let mut one = Node::new(1);
    one.set(PeerChange { public_key: [0; 32], ..eager_peer(2) });
    assert_eq!(one.sent(), []);
}

proptest! {
    #![proptest_config(crate::seeded(64))]

    /// Without any retry: in whatever order two ends are configured and their datagrams arrive.
    #[test]
    fn two_ends_connect_in_any_order_of_events(
        choices in prop::collection::vec(any::<prop::sample::Index>(), 32),
        behind_nat: bool,
    ) {
        let mut nodes = [Node::new(1), Node::new(2)];
        let mut events: Vec<(usize, Option<Vec<u8>>)> = vec![(0, None), (1, None)];
        for choice in choices {
            if events.is_empty() {
                break;
            }
            let (here, datagram) = events.remove(choice.index(events.len()));
            let other = 2 - here as u8;
            match datagram {
                Some(bytes) => nodes[here].hear(address(other), &bytes),
                None if behind_nat && here == 1 => nodes[here].set(PeerChange { endpoint: None, ..eager_peer(other) }),
                None => nodes[here].set(eager_peer(other)),
            }
            events.extend(nodes[here].sent().into_iter().map(|(_, bytes)| (1 - here, Some(bytes))));
        }
        let [one, two] = &mut nodes;
        prop_assert!(one.peers()[0].last_handshake.is_some() && two.peers()[0].last_handshake.is_some());
        prop_assert!(reaches(one, two) && reaches(two, one));
    }
}
