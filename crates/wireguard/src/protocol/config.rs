//! What can be changed on a device, and what it reports.

use std::{fmt, net::SocketAddr, time::SystemTime};

use ipnetwork::IpNetwork;

pub type PublicKey = [u8; 32];

/// A private or preshared key, which no format string can reveal. All zeros stands for no key.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Secret(pub [u8; 32]);

/// In a change, `None` leaves a setting as it is.
#[derive(Debug, Default, PartialEq)]
pub struct Change {
    pub private_key: Option<Secret>,
    pub replace_peers: bool,
    pub peers: Vec<PeerChange>,
}

#[derive(Debug, Default, PartialEq)]
pub struct PeerChange {
    pub public_key: PublicKey,
    pub remove: bool,
    pub update_only: bool,
    pub preshared_key: Option<Secret>,
    pub endpoint: Option<SocketAddr>,
    /// Seconds; zero turns it off.
    pub persistent_keepalive: Option<u16>,
    pub allowed_ips: Vec<AllowedIpChange>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AllowedIpChange {
    Add(IpNetwork),
    Remove(IpNetwork),
    RemoveAll,
}

#[derive(Debug)]
pub struct Status {
    pub private_key: Secret,
    pub peers: Vec<PeerStatus>,
}

#[derive(Clone, Debug, Default)]
pub struct PeerStatus {
    pub public_key: PublicKey,
    pub preshared_key: Secret,
    pub endpoint: Option<SocketAddr>,
    pub persistent_keepalive: u16,
    pub allowed_ips: Vec<IpNetwork>,
    pub last_handshake: Option<SystemTime>,
    /// Whole WireGuard messages, handshakes included, as the kernel counts.
    pub received_bytes: u64,
    pub sent_bytes: u64,
}

impl Secret {
    pub fn bytes(self) -> Option<[u8; 32]> {
        (self != Secret::default()).then_some(self.0)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("(hidden)")
    }
}
