//! The peers together: which one a packet is for or from, and changes to the set.

use std::{collections::HashMap, iter, time::Instant};

use bytes::BytesMut;
use gotatun::{
    noise::TimerParams,
    packet::{Packet, WgKind},
};
use parking_lot::Mutex;

use super::{
    AllowedIpChange, Change, Datagram, PADDING, PeerChange, PeerStatus, PublicKey, Secret, Status,
    Wire,
    identity::{EarlyInitiation, Identity},
    ip::IpHeader,
    peer::Peer,
    routes::Routes,
};

/// Traffic needs only `&self`, and locks one peer at a time, once for each run of packets that share it.
pub struct Device {
    identity: Option<Identity>,
    peers: HashMap<PublicKey, Box<Mutex<Peer>>>,
    routes: Routes,
    timers: TimerParams,
}

impl Device {
    pub fn new(timers: TimerParams) -> Device {
        Device { identity: None, peers: HashMap::new(), routes: Routes::default(), timers }
    }

    /// Encrypts each packet for the peer that owns its destination.
    pub fn send(
        &self,
        packets: impl Iterator<Item = BytesMut>,
        mtu: usize,
        now: Instant,
        wire: &impl Wire,
    ) {
        let mut datagrams = Vec::with_capacity(packets.size_hint().0);
        let mut owner = self.routes.cached();
        let mut routed = packets
            .filter_map(|packet| {
                Some((owner(IpHeader::parse(&packet)?.destination)?, pad(packet, mtu)))
            })
            .peekable();
        while let Some((key, first)) = routed.next() {
            let Some(peer) = self.peers.get(key) else { continue };
            let rest = iter::from_fn(|| {
                routed.next_if(|(next, _)| *next == key).map(|(_, packet)| packet)
            });
            let endpoint =
                peer.lock().seal(iter::once(first).chain(rest), &mut datagrams, now, wire);
            if let Some(endpoint) = endpoint {
                wire.send(endpoint, &datagrams);
            }
            datagrams.clear();
        }
    }

    /// Decrypts data messages, and appends to `packets` those whose source address belongs to their sender.
    pub fn receive(
        &self,
        datagrams: impl Iterator<Item = Datagram>,
        packets: &mut Vec<Packet>,
        now: Instant,
        wire: &impl Wire,
    ) {
        let Some(identity) = &self.identity else { return };
        let mut owner = self.routes.cached();
        let mut messages = datagrams
            .filter_map(|Datagram { from, bytes }| match bytes.try_into_wg() {
                Ok(WgKind::Data(message)) => {
                    Some((message.header.receiver_idx.get(), from, message))
                }
                _ => None,
            })
            .peekable();
        while let Some(first @ (index, ..)) = messages.next() {
            let Some((key, peer)) =
                identity.indices.owner(index).and_then(|key| self.peers.get_key_value(&key))
            else {
                continue;
            };
            let mut peer = peer.lock();
            let rest = iter::from_fn(|| messages.next_if(|(next, ..)| *next == index));
            for (_, from, message) in iter::once(first).chain(rest) {
                let Some(mut packet) = peer.open(message, from, now, wire) else { continue };
                if let Some(header) =
                    IpHeader::parse(&packet).filter(|header| owner(header.source) == Some(key))
                {
                    packet.truncate(header.length);
                    packets.push(packet);
                }
            }
        }
    }

    pub fn handle_handshake(&self, datagram: Datagram, now: Instant, wire: &impl Wire) {
        let Some(identity) = &self.identity else { return };
        let from = datagram.from;
        let Some(message) = identity.gate.lock().admit(datagram, now, wire) else { return };
        let Some(sender) = identity.claimed_sender(&message) else { return };
        match (self.peers.get(&sender), message) {
            (Some(peer), message) => peer.lock().handle_handshake(message, from, now, wire),
            (None, WgKind::HandshakeInit(message)) => {
                identity.keep_early(EarlyInitiation { sender, from, message, arrived: now });
            }
            (None, _) => {}
        }
    }

    /// Runs the timers. Call it a few times a second.
    pub fn tick(&self, now: Instant, wire: &impl Wire) {
        for peer in self.peers.values() {
            peer.lock().tick(now, wire);
        }
        if let Some(identity) = &self.identity {
            identity.forget_the_stale(now);
        }
    }

    /// `port_changed` says that the listen port changed with this, which peers need to hear.
    pub fn apply(&mut self, change: Change, port_changed: bool, now: Instant, wire: &impl Wire) {
        if change.replace_peers {
            self.peers.clear();
            self.routes = Routes::default();
        }
        let private_key = change.private_key.filter(|key| *key != self.private_key());
        if let Some(private_key) = private_key {
            self.set_private_key(private_key);
        }
        if port_changed || private_key.is_some() {
            self.peers.values_mut().for_each(|peer| peer.get_mut().announce(wire));
        }
        for peer in &change.peers {
            self.apply_to_peer(peer, now, wire);
        }
    }

    pub fn status(&self) -> Status {
        let mut peers: Vec<_> = self
            .peers
            .iter()
            .map(|(key, peer)| PeerStatus {
                allowed_ips: self.routes.of(key),
                ..peer.lock().status.clone()
            })
            .collect();
        peers.sort_unstable_by_key(|peer| peer.public_key);
        Status { private_key: self.private_key(), peers }
    }

    fn private_key(&self) -> Secret {
        self.identity.as_ref().map(Identity::private_key).unwrap_or_default()
    }

    fn set_private_key(&mut self, private_key: Secret) {
        self.identity = Identity::new(private_key);
        if let Some(own_key) = self.identity.as_ref().map(|identity| *identity.public_key()) {
            self.remove_peer(&own_key);
        }
        for peer in self.peers.values_mut() {
            peer.get_mut().set_identity(self.identity.as_ref(), &self.timers);
        }
    }

    fn apply_to_peer(&mut self, change: &PeerChange, now: Instant, wire: &impl Wire) {
        let key = &change.public_key;
        if change.remove {
            return self.remove_peer(key);
        }
        let identity = self.identity.as_ref();
        // Ignoring our own key lets every member of a mesh be given the same list of peers.
        let is_own_key = identity.is_some_and(|identity| identity.public_key() == key);
        if is_own_key || (change.update_only && !self.peers.contains_key(key)) {
            return;
        }
        let peer = self.peers.entry(*key).or_insert_with(|| {
            let mut peer = Peer::new(*key);
            peer.set_identity(identity, &self.timers);
            Box::new(Mutex::new(peer))
        });
        for allowed_ip in &change.allowed_ips {
            self.routes.apply(key, *allowed_ip);
        }
        peer.get_mut().apply(change, now, wire);
        if let Some(early) = identity.and_then(|identity| identity.take_early(key)) {
            peer.get_mut().handle_handshake(early.message.into(), early.from, now, wire);
        }
    }

    fn remove_peer(&mut self, key: &PublicKey) {
        self.peers.remove(key);
        self.routes.apply(key, AllowedIpChange::RemoveAll);
    }
}

/// Padding hides a packet's exact length, but must not push it past the MTU.
fn pad(mut packet: BytesMut, mtu: usize) -> Packet {
    packet.resize(packet.len().next_multiple_of(PADDING).min(mtu).max(packet.len()), 0);
    Packet::from_bytes(packet)
}
