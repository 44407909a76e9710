//! A WireGuard device without I/O: packets and the time go in, and datagrams come out through a [`Wire`].

mod config;
mod device;
mod gate;
mod identity;
mod ip;
mod peer;
mod routes;
mod staged;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};

pub use config::{AllowedIpChange, Change, PeerChange, PeerStatus, PublicKey, Secret, Status};
pub use device::Device;
use gotatun::packet::{Packet, WgCookieReply, WgData, WgHandshakeInit, WgHandshakeResp};

/// Where the device's datagrams go.
pub trait Wire {
    fn send(&self, to: Endpoint, datagrams: &[Packet]);
}

/// The two ends of the path to a peer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Endpoint {
    pub remote: SocketAddr,
    /// The address of ours that the peer wrote to. A firewall or NAT on the way expects answers from it.
    pub local: Option<IpAddr>,
}

/// A datagram as it arrived, not yet authenticated.
pub struct Datagram {
    pub from: Endpoint,
    pub bytes: Packet,
}

#[derive(Debug, PartialEq)]
pub enum MessageKind {
    /// An initiation, a response or a cookie reply.
    Handshake,
    Data,
}

/// Packets are padded to a multiple of this before they are encrypted.
pub const PADDING: usize = 16;

impl MessageKind {
    /// `None` for anything that is not shaped like a WireGuard message.
    pub fn of(datagram: &[u8]) -> Option<MessageKind> {
        match (u32::from_le_bytes(*datagram.first_chunk()?), datagram.len()) {
            (1, WgHandshakeInit::LEN) | (2, WgHandshakeResp::LEN) | (3, WgCookieReply::LEN) => {
                Some(Self::Handshake)
            }
            (4, WgData::OVERHEAD..) => Some(Self::Data),
            _ => None,
        }
    }
}
