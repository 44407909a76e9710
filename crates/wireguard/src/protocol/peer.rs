//! One peer: its sessions, where it is, and when to shake hands with it.

use std::{
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use gotatun::{
    noise::{TimerParams, Tunn, TunnResult},
    packet::{Packet, WgData, WgHandshakeInit, WgHandshakeResp, WgKind},
    tun::MtuWatcher,
};

use super::{
    Endpoint, PeerChange, PeerStatus, PublicKey, Wire,
    identity::{Identity, Indices},
    staged::Staged,
};

pub struct Peer {
    /// Complete but for the allowed IPs, which the device keeps.
    pub status: PeerStatus,
    local_address: Option<IpAddr>,
    /// Absent while the device has no private key.
    tunnel: Option<Tunnel>,
    staged: Staged,
}

struct Tunnel {
    noise: Tunn,
    indices: Arc<Indices>,
    /// Whether the peer has proved that it holds the current session's keys. `Tunn` alone would send data on a
    /// responder's first session before that, which the protocol forbids.
    confirmed: bool,
    /// Our initiation awaits its response.
    initiating: bool,
    /// The index and time of our response, while it awaits the peer's first data message.
    responded: Option<(u32, Instant)>,
}

/// How long a response is given to be confirmed, before we start a handshake of our own.
const CONFIRMATION_TIME: Duration = Duration::from_secs(1);

impl Peer {
    pub fn new(public_key: PublicKey) -> Peer {
        let status = PeerStatus { public_key, ..PeerStatus::default() };
        Peer { status, local_address: None, tunnel: None, staged: Staged::default() }
    }

    /// Ends every session, and makes the next with `identity`.
    pub fn set_identity(&mut self, identity: Option<&Identity>, timers: &TimerParams) {
        self.tunnel = identity.and_then(|identity| {
            let mut noise = identity.tunnel_to(self.status.public_key, timers)?;
            noise.set_preshared_key(self.status.preshared_key.bytes());
            noise.set_persistent_keepalive(Some(self.status.persistent_keepalive));
            let indices = identity.indices.clone();
            Some(Tunnel { noise, indices, confirmed: false, initiating: false, responded: None })
        });
    }

    pub fn apply(&mut self, change: &PeerChange, now: Instant, wire: &impl Wire) {
        let status = &mut self.status;
        let moved = change
            .endpoint
            .is_some_and(|endpoint| status.endpoint.replace(endpoint) != Some(endpoint));
        let keepalive =
            change.persistent_keepalive.filter(|seconds| *seconds != status.persistent_keepalive);
        status.persistent_keepalive = keepalive.unwrap_or(status.persistent_keepalive);
        status.preshared_key = change.preshared_key.unwrap_or(status.preshared_key);

        if let Some(tunnel) = &mut self.tunnel {
            tunnel.noise.set_preshared_key(status.preshared_key.bytes());
            if keepalive.is_some() {
                tunnel.noise.set_persistent_keepalive(keepalive);
            }
        }
        if moved {
            self.local_address = None;
            self.announce(wire);
        } else if keepalive.is_some() {
            self.tick(now, wire);
        }
    }

    /// After either end has moved: sends at once what would otherwise wait for a timer.
    pub fn announce(&mut self, wire: &impl Wire) {
        let wants_session = self.wants_session();
        let Some(tunnel) = &mut self.tunnel else { return };
        let message = if tunnel.initiating || (wants_session && !tunnel.has_session()) {
            tunnel.noise.format_handshake_initiation(true).map(WgKind::from)
        } else if wants_session {
            tunnel.noise.encapsulate_with_session(Packet::default()).ok().map(WgKind::from)
        } else {
            None
        };
        self.transmit(message, wire);
    }

    /// Encrypts `packets` into `datagrams`, and says where to send those. Without a session the packets wait.
    pub fn seal(
        &mut self,
        packets: impl Iterator<Item = Packet>,
        datagrams: &mut Vec<Packet>,
        now: Instant,
        wire: &impl Wire,
    ) -> Option<Endpoint> {
        for packet in packets {
            let sealed = match &mut self.tunnel {
                Some(tunnel) if tunnel.confirmed => tunnel.noise.encapsulate_with_session(packet),
                _ => Err(packet),
            };
            match sealed.map(Packet::into_bytes) {
                Ok(datagram) => {
                    self.status.sent_bytes += datagram.len() as u64;
                    datagrams.push(datagram);
                }
                Err(packet) => self.staged.push(&packet, now),
            }
        }
        if !self.staged.is_empty() {
            self.initiate_if_needed(now, wire);
        }
        self.endpoint()
    }

    /// The plaintext, padding included, if `message` is authentic and not a replay.
    pub fn open(
        &mut self,
        message: Packet<WgData>,
        from: Endpoint,
        now: Instant,
        wire: &impl Wire,
    ) -> Option<Packet> {
        let tunnel = self.tunnel.as_mut()?;
        let index = message.header.receiver_idx.get();
        let TunnResult::WriteToTunnel(packet) = tunnel.noise.handle_incoming_packet(message.into())
        else {
            return None;
        };
        let completes_handshake =
            tunnel.responded.take_if(|(responded, _)| *responded == index).is_some();
        let first_proof = !std::mem::replace(&mut tunnel.confirmed, true);
        self.heard(from, WgData::OVERHEAD + packet.len());
        if completes_handshake || first_proof {
            self.session_began(now, wire);
        }
        Some(packet)
    }

    pub fn handle_handshake(
        &mut self,
        message: WgKind,
        from: Endpoint,
        now: Instant,
        wire: &impl Wire,
    ) {
        let Some(tunnel) = &mut self.tunnel else { return };
        let had_session = tunnel.has_session();
        // A cookie reply gets no answer, so it moves no endpoint: anyone who saw our handshake can make one.
        let TunnResult::WriteToNetwork(answer) = tunnel.noise.handle_incoming_packet(message)
        else {
            return;
        };
        tunnel.initiating = false;
        if let WgKind::HandshakeResp(response) = &answer {
            tunnel.confirmed = had_session;
            tunnel.responded = Some((response.sender_idx.get(), now));
            self.heard(from, WgHandshakeInit::LEN);
            self.transmit(Some(answer), wire);
        } else {
            tunnel.confirmed = true;
            self.heard(from, WgHandshakeResp::LEN);
            self.transmit(Some(answer), wire);
            self.session_began(now, wire);
        }
    }

    /// Runs the protocol's timers: retries, rekeying, keepalives and expiry.
    pub fn tick(&mut self, now: Instant, wire: &impl Wire) {
        self.staged.drop_the_stale(now);
        let Some(tunnel) = &mut self.tunnel else { return };
        match tunnel.noise.update_timers() {
            Ok(message) => {
                if tunnel.initiating && matches!(message, Some(WgKind::HandshakeInit(_))) {
                    // A retry: let the routing table choose, in case our address is why nothing came back.
                    self.local_address = None;
                }
                self.transmit(message, wire);
            }
            Err(_expired) => tunnel.initiating = false,
        }
        // `Tunn` gives up for good after 90 s, even with a persistent keepalive.
        self.initiate_if_needed(now, wire);
    }

    fn endpoint(&self) -> Option<Endpoint> {
        Some(Endpoint { remote: self.status.endpoint?, local: self.local_address })
    }

    fn wants_session(&self) -> bool {
        self.status.endpoint.is_some()
            && (self.status.persistent_keepalive > 0 || !self.staged.is_empty())
    }

    fn initiate_if_needed(&mut self, now: Instant, wire: &impl Wire) {
        let wants_session = self.wants_session();
        let Some(tunnel) =
            self.tunnel.as_mut().filter(|tunnel| wants_session && !tunnel.has_session())
        else {
            return;
        };
        if tunnel.responded.is_none_or(|(_, at)| now.duration_since(at) >= CONFIRMATION_TIME) {
            let initiation = tunnel.noise.format_handshake_initiation(false);
            self.transmit(initiation.map(WgKind::from), wire);
        }
    }

    /// Roaming. Call this only for an authenticated message.
    fn heard(&mut self, from: Endpoint, length: usize) {
        self.status.received_bytes += length as u64;
        self.local_address = from.local;
        if self.status.endpoint.replace(from.remote) != Some(from.remote) {
            tracing::debug!(endpoint = %from.remote, "a peer has a new endpoint");
        }
    }

    /// The waiting packets leave while the peer is still locked, so that no newer packet overtakes them.
    fn session_began(&mut self, now: Instant, wire: &impl Wire) {
        self.status.last_handshake = Some(SystemTime::now());
        if let Some(tunnel) = &mut self.tunnel {
            // All that `Tunn` queues is its own keepalives, and the handshake has done their job.
            tunnel.noise.get_queued_packets(&mut MtuWatcher::new(0)).for_each(drop);
        }
        let (staged, mut datagrams) = (self.staged.take(), Vec::new());
        if let Some(endpoint) = self.seal(staged, &mut datagrams, now, wire) {
            wire.send(endpoint, &datagrams);
        }
    }

    fn transmit(&mut self, message: Option<WgKind>, wire: &impl Wire) {
        let endpoint = self.endpoint();
        let (Some(message), Some(tunnel)) = (message, &mut self.tunnel) else { return };
        match &message {
            WgKind::HandshakeInit(initiation) => {
                tunnel.initiating = true;
                tunnel.indices.assign(initiation.sender_idx.get(), self.status.public_key);
            }
            WgKind::HandshakeResp(response) => {
                tunnel.indices.assign(response.sender_idx.get(), self.status.public_key)
            }
            WgKind::CookieReply(_) | WgKind::Data(_) => {}
        }
        if let Some(endpoint) = endpoint {
            let datagram = Packet::from(message);
            self.status.sent_bytes += datagram.len() as u64;
            wire.send(endpoint, &[datagram]);
        }
    }
}

impl Tunnel {
    fn has_session(&self) -> bool {
        self.confirmed && self.noise.time_since_last_handshake().is_some()
    }
}
