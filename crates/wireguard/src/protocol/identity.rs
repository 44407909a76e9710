//! All that depends on the device's private key, and is replaced with it.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use gotatun::{
    noise::{
        TimerParams, Tunn, handshake::parse_handshake_anon, index_table::IndexTable,
        rate_limiter::RateLimiter,
    },
    packet::{Packet, WgHandshakeInit, WgKind},
    x25519,
};
use parking_lot::{Mutex, RwLock};

use super::{Endpoint, PublicKey, Secret, gate::Gate};

pub struct Identity {
    pub gate: Mutex<Gate>,
    pub indices: Arc<Indices>,
    private_key: x25519::StaticSecret,
    public_key: x25519::PublicKey,
    /// `Tunn` demands a limiter, and only ever resets it.
    idle_limiter: Arc<RateLimiter>,
    early: Mutex<VecDeque<EarlyInitiation>>,
}

/// Which peer each of our receiver indices belongs to.
pub struct Indices {
    in_use: IndexTable,
    owners: RwLock<HashMap<u32, PublicKey>>,
}

/// An initiation from a key that is not a peer yet. Two ends are seldom configured in the same instant, and
/// answering late spares the sender the wait for its retry.
pub struct EarlyInitiation {
    pub sender: PublicKey,
    pub from: Endpoint,
    pub message: Packet<WgHandshakeInit>,
    pub arrived: Instant,
}

pub const MAX_EARLY: usize = 512;

/// By then the sender has moved on to its next initiation.
const EARLY_LIFETIME: Duration = Duration::from_secs(5);

impl Identity {
    pub fn new(private_key: Secret) -> Option<Identity> {
        let private_key = x25519::StaticSecret::from(private_key.bytes()?);
        let public_key = x25519::PublicKey::from(&private_key);
        Some(Identity {
            gate: Mutex::new(Gate::new(&public_key)),
            indices: Arc::new(Indices {
                in_use: IndexTable::from_os_rng(),
                owners: RwLock::default(),
            }),
            idle_limiter: Arc::new(RateLimiter::new(&public_key, 0)),
            early: Mutex::default(),
            private_key,
            public_key,
        })
    }

    pub fn private_key(&self) -> Secret {
        Secret(self.private_key.to_bytes())
    }

    pub fn public_key(&self) -> &PublicKey {
        self.public_key.as_bytes()
    }

    /// `None` for a key of low order, as which anyone could pose.
    pub fn tunnel_to(&self, peer: PublicKey, timers: &TimerParams) -> Option<Tunn> {
        let peer = x25519::PublicKey::from(peer);
        self.private_key.diffie_hellman(&peer).was_contributory().then(|| {
            let (indices, limiter) = (self.indices.in_use.clone(), self.idle_limiter.clone());
            let mut tunnel =
                Tunn::new(self.private_key.clone(), peer, None, None, indices, limiter);
            tunnel.dangerously_set_timer_params(timers.clone());
            tunnel
        })
    }

    /// The key that a message claims to come from. Only that peer's tunnel can tell whether it does.
    pub fn claimed_sender(&self, message: &WgKind) -> Option<PublicKey> {
        match message {
            WgKind::HandshakeInit(initiation) => Some(
                parse_handshake_anon(&self.private_key, &self.public_key, initiation)
                    .ok()?
                    .peer_static_public,
            ),
            WgKind::HandshakeResp(response) => self.indices.owner(response.receiver_idx.get()),
            WgKind::CookieReply(cookie) => self.indices.owner(cookie.receiver_idx.get()),
            WgKind::Data(data) => self.indices.owner(data.header.receiver_idx.get()),
        }
    }

    pub fn keep_early(&self, initiation: EarlyInitiation) {
        let mut early = self.early.lock();
        early.retain(|kept| kept.sender != initiation.sender);
        if early.len() == MAX_EARLY {
            early.pop_front();
        }
        early.push_back(initiation);
    }

    pub fn take_early(&self, sender: &PublicKey) -> Option<EarlyInitiation> {
        let mut early = self.early.lock();
        let position = early.iter().position(|kept| kept.sender == *sender)?;
        early.remove(position)
    }

    pub fn forget_the_stale(&self, now: Instant) {
        self.early.lock().retain(|kept| now.duration_since(kept.arrived) < EARLY_LIFETIME);
        self.indices.owners.write().retain(|index, _| self.indices.in_use.in_use(*index));
    }
}

impl Indices {
    pub fn owner(&self, index: u32) -> Option<PublicKey> {
        self.owners.read().get(&index).copied()
    }

    pub fn assign(&self, index: u32, peer: PublicKey) {
        self.owners.write().insert(index, peer);
    }
}
