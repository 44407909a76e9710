//! Node number n has the private key [n; 32], listens at 192.0.2.n, and owns 10.0.0.n in the tunnel.

use std::{
    cell::RefCell,
    net::SocketAddr,
    time::{Duration, Instant},
};

use bytes::BytesMut;
use etherparse::PacketBuilder;
use gotatun::{noise::TimerParams, packet::Packet, x25519};

use crate::protocol::*;

pub const INITIATION: u8 = 1;
pub const RESPONSE: u8 = 2;
pub const COOKIE: u8 = 3;
pub const DATA: u8 = 4;

pub struct Node {
    pub number: u8,
    pub now: Instant,
    /// What came out of the tunnel.
    pub delivered: Vec<Vec<u8>>,
    device: Device,
    outbox: Outbox,
}

#[derive(Default)]
struct Outbox(RefCell<Vec<(SocketAddr, Vec<u8>)>>);

impl Wire for Outbox {
    fn send(&self, to: Endpoint, datagrams: &[Packet]) {
        self.0.borrow_mut().extend(datagrams.iter().map(|datagram| (to.remote, datagram.to_vec())));
    }
}

impl Node {
    pub fn new(number: u8) -> Node {
        Node::with_timers(number, TimerParams::default())
    }

    pub fn with_timers(number: u8, timers: TimerParams) -> Node {
        let (device, outbox) = (Device::new(timers), Outbox::default());
        let mut node = Node { number, now: Instant::now(), delivered: Vec::new(), device, outbox };
        node.apply(Change { private_key: Some(Secret([number; 32])), ..Change::default() });
        node
    }

    pub fn apply(&mut self, change: Change) {
        self.device.apply(change, false, self.now, &self.outbox);
    }

    pub fn set(&mut self, peer: PeerChange) {
        self.apply(Change { peers: vec![peer], ..Change::default() });
    }

    pub fn peers(&self) -> Vec<PeerStatus> {
        self.device.status().peers
    }

    /// Moves the device's clock. The timers within gotatun keep to the real one.
    pub fn tick(&mut self, later: Duration) {
        self.now += later;
        self.device.tick(self.now, &self.outbox);
    }

    pub fn send(&self, packets: &[Vec<u8>]) {
        self.device.send(
            packets.iter().map(|packet| BytesMut::from(&packet[..])),
            1420,
            self.now,
            &self.outbox,
        );
    }

    pub fn hear(&mut self, from: SocketAddr, bytes: &[u8]) {
        let datagram = Datagram {
            from: Endpoint { remote: from, local: None },
            bytes: Packet::copy_from(bytes),
        };
        let mut packets = Vec::new();
        match MessageKind::of(bytes) {
            Some(MessageKind::Data) => {
                self.device.receive([datagram].into_iter(), &mut packets, self.now, &self.outbox)
            }
            Some(MessageKind::Handshake) => {
                self.device.handle_handshake(datagram, self.now, &self.outbox)
            }
            None => {}
        }
        self.delivered.extend(packets.iter().map(|packet| packet.to_vec()));
    }

    /// Takes the datagrams off the wire.
    pub fn sent(&self) -> Vec<(SocketAddr, Vec<u8>)> {
        self.outbox.0.take()
    }

    /// Takes the one datagram off the wire, which must be of type `kind`.
    #[track_caller]
    pub fn sent_one(&self, kind: u8) -> Vec<u8> {
        let mut sent = self.sent();
        assert_eq!(sent.iter().map(|(_, bytes)| bytes[0]).collect::<Vec<_>>(), [kind]);
        sent.remove(0).1
    }
}

/// Carries datagrams until there are no more. No time passes, so nothing is retried.
pub fn settle(nodes: &mut [&mut Node]) {
    loop {
        let flying: Vec<_> = nodes.iter().map(|node| (address(node.number), node.sent())).collect();
        if flying.iter().all(|(_, sent)| sent.is_empty()) {
            return;
        }
        for (from, sent) in flying {
            for (to, bytes) in sent {
                if let Some(node) = nodes.iter_mut().find(|node| address(node.number) == to) {
                    node.hear(from, &bytes);
                }
            }
        }
    }
}

/// Nodes 1 and 2, which know each other but have not spoken.
pub fn strangers(timers: TimerParams) -> (Node, Node) {
    let (mut one, mut two) = (Node::with_timers(1, timers.clone()), Node::with_timers(2, timers));
    one.set(peer(2));
    two.set(peer(1));
    (one, two)
}

/// Nodes 1 and 2, after a handshake that node 1 began.
pub fn connected(timers: TimerParams) -> (Node, Node) {
    let (mut one, mut two) = strangers(timers);
    assert!(reaches(&mut one, &mut two));
    (one, two)
}

pub fn reaches(from: &mut Node, to: &mut Node) -> bool {
    let probe = packet(from.number, to.number, b"probe");
    from.send(std::slice::from_ref(&probe));
    settle(&mut [from, to]);
    std::mem::take(&mut to.delivered).contains(&probe)
}

pub fn address(number: u8) -> SocketAddr {
    ([192, 0, 2, number], 51820).into()
}

/// A change that changes nothing.
pub fn known(number: u8) -> PeerChange {
    let public_key = x25519::PublicKey::from(&x25519::StaticSecret::from([number; 32])).to_bytes();
    PeerChange { public_key, ..PeerChange::default() }
}

pub fn peer(number: u8) -> PeerChange {
    let allowed_ips = vec![AllowedIpChange::Add(std::net::IpAddr::from([10, 0, 0, number]).into())];
    PeerChange { endpoint: Some(address(number)), allowed_ips, ..known(number) }
}

pub fn eager_peer(number: u8) -> PeerChange {
    PeerChange { persistent_keepalive: Some(25), ..peer(number) }
}

pub fn packet(from: u8, to: u8, payload: &[u8]) -> Vec<u8> {
    let mut packet = Vec::new();
    PacketBuilder::ipv4([10, 0, 0, from], [10, 0, 0, to], 64)
        .udp(1, 2)
        .write(&mut packet, payload)
        .unwrap();
    packet
}
