//! The little that the device needs to know of a packet in the tunnel.

use std::net::IpAddr;

use etherparse::{Ipv4HeaderSlice, Ipv6Header, Ipv6HeaderSlice};

pub struct IpHeader {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// Of the whole packet, without padding.
    pub length: usize,
}

impl IpHeader {
    /// `None` unless `packet` holds the whole of an IP packet.
    pub fn parse(packet: &[u8]) -> Option<IpHeader> {
        let (source, destination, header_length, length) = if packet.first()? >> 4 == 4 {
            let ip = Ipv4HeaderSlice::from_slice(packet).ok()?;
            (ip.source().into(), ip.destination().into(), ip.slice().len(), ip.total_len().into())
        } else {
            let ip = Ipv6HeaderSlice::from_slice(packet).ok()?;
            let length = Ipv6Header::LEN + usize::from(ip.payload_length());
            (ip.source().into(), ip.destination().into(), Ipv6Header::LEN, length)
        };
        (header_length..=packet.len()).contains(&length).then_some(IpHeader {
            source,
            destination,
            length,
        })
    }
}
