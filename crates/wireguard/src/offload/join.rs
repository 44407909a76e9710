//! From decrypted packets to frames, each of which crosses the kernel's network stack once.
//!
//! tun-rs can join packets too, but copies each twice to do so. Here only a header is built, and the payloads are
//! written from where they were decrypted. Only neighbours are joined, so nothing is reordered. Like kernel
//! WireGuard, this trusts the checksums of packets that have just been authenticated.

use etherparse::IpNumber;
use tun_rs::{
    VIRTIO_NET_HDR_GSO_TCPV4, VIRTIO_NET_HDR_GSO_TCPV6, VIRTIO_NET_HDR_GSO_UDP_L4,
    VIRTIO_NET_HDR_LEN, VirtioNetHdr, checksum,
};

use super::{NEEDS_CHECKSUM, UDP_HEADER, tcp_header_length};

/// One write to the TUN device: [`Frame::header`], then each of the first `packets` packets from `payload_offset` on.
pub struct Frame {
    pub packets: usize,
    pub payload_offset: usize,
    header: [u8; VIRTIO_NET_HDR_LEN + IPV6_HEADER + MAX_TCP_HEADER],
}

const IPV4_HEADER: usize = 20;
const IPV6_HEADER: usize = 40;
const MAX_TCP_HEADER: usize = 60;

/// The kernel's limit for UDP.
const MAX_SEGMENTS: usize = 64;

const TCP_FLAGS: usize = 13;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;
const ECE: u8 = 0x40;
const DONT_FRAGMENT: u16 = 0x4000;

impl Frame {
    /// Joins as many of the first `packets` as the kernel can cut apart again. `None` if there are no packets.
    pub fn join(packets: &[impl AsRef<[u8]>], join_udp: bool) -> Option<Frame> {
        let (first, rest) = packets.split_first()?;
        let mut frame = Frame { packets: 1, payload_offset: 0, header: [0; _] };
        let Some(first) = Segment::parse(first.as_ref()).filter(|first| first.is_tcp || join_udp)
        else {
            return Some(frame);
        };

        let (mut last, mut length) = (first, first.length());
        for next in
            rest.iter().take(MAX_SEGMENTS - 1).map_while(|packet| Segment::parse(packet.as_ref()))
        {
            // Only the last segment may be short.
            let sizes_fit = last.payload == first.payload && next.payload <= first.payload;
            if !sizes_fit || length + next.payload > u16::MAX.into() || !next.follows(&last) {
                break;
            }
            frame.packets += 1;
            length += next.payload;
            last = next;
        }
        if frame.packets > 1 {
            frame.write_header(&first, &last, length as u16);
        }
        Some(frame)
    }

    pub fn header(&self) -> &[u8] {
        &self.header[..VIRTIO_NET_HDR_LEN + self.payload_offset]
    }

    fn write_header(&mut self, first: &Segment, last: &Segment, length: u16) {
        self.payload_offset = first.ip.len() + first.transport.len();
        let (virtio, headers) = self.header.split_at_mut(VIRTIO_NET_HDR_LEN);
        let (ip, transport) = headers[..self.payload_offset].split_at_mut(first.ip.len());
        ip.copy_from_slice(first.ip);
        transport.copy_from_slice(first.transport);

        let transport_length = length - ip.len() as u16;
        let (addresses, tcp_type) = if first.is_ipv4() {
            set_u16(ip, 2, length);
            set_u16(ip, 10, 0);
            set_u16(ip, 10, !checksum(ip, 0));
            (&ip[12..], VIRTIO_NET_HDR_GSO_TCPV4)
        } else {
            set_u16(ip, 4, transport_length);
            (&ip[8..], VIRTIO_NET_HDR_GSO_TCPV6)
        };
        let (protocol, gso_type, csum_offset) = if first.is_tcp {
            transport[TCP_FLAGS] = last.transport[TCP_FLAGS];
            (IpNumber::TCP, tcp_type, 16)
        } else {
            set_u16(transport, 4, transport_length);
            (IpNumber::UDP, VIRTIO_NET_HDR_GSO_UDP_L4, 6)
        };
        let pseudo_header =
            checksum(addresses, u64::from(protocol.0) + u64::from(transport_length));
        set_u16(transport, csum_offset.into(), pseudo_header);

        let header = VirtioNetHdr {
            flags: NEEDS_CHECKSUM,
            gso_type,
            hdr_len: self.payload_offset as u16,
            gso_size: first.payload as u16,
            csum_start: ip.len() as u16,
            csum_offset,
        };
        header.encode(virtio).expect("the slice has the header's length");
    }
}

/// A packet that could be part of a larger one: plain TCP or UDP with a payload, no IP options, and not a fragment.
#[derive(Clone, Copy)]
struct Segment<'a> {
    ip: &'a [u8],
    transport: &'a [u8],
    payload: usize,
    is_tcp: bool,
}

impl<'a> Segment<'a> {
    fn parse(packet: &'a [u8]) -> Option<Segment<'a>> {
        let (ip, rest) = packet.split_at_checked(if packet.first()? >> 4 == 6 {
            IPV6_HEADER
        } else {
            IPV4_HEADER
        })?;
        let protocol = match ip[0] {
            0x45 if u16_at(ip, 6) & !DONT_FRAGMENT == 0 => ip[9],
            0x60..=0x6f => ip[6],
            _ => return None,
        };
        let header_length = match IpNumber(protocol) {
            IpNumber::TCP => {
                tcp_header_length(rest).filter(|_| rest[TCP_FLAGS] & !(PSH | ECE) == ACK)?
            }
            // A datagram without a checksum would gain one.
            IpNumber::UDP
                if rest.len() > UDP_HEADER && usize::from(u16_at(rest, 4)) == rest.len() =>
            {
                Some(UDP_HEADER).filter(|_| u16_at(rest, 6) != 0)?
            }
            _ => return None,
        };
        let (transport, payload) = rest.split_at(header_length);
        let is_tcp = IpNumber(protocol) == IpNumber::TCP;
        (!payload.is_empty()).then_some(Segment { ip, transport, payload: payload.len(), is_tcp })
    }

    fn is_ipv4(&self) -> bool {
        self.ip.len() == IPV4_HEADER
    }

    fn length(&self) -> usize {
        self.ip.len() + self.transport.len() + self.payload
    }

    fn follows(&self, previous: &Segment) -> bool {
        self.ip_follows(previous.ip) && self.transport_follows(previous)
    }

    /// Everything is the same but the length, the checksum and the ID, which matters only if fragments may be made.
    fn ip_follows(&self, previous: &[u8]) -> bool {
        let ip = self.ip;
        if !self.is_ipv4() {
            return ip[..4] == previous[..4] && ip[6..] == previous[6..];
        }
        let id_follows =
            u16_at(ip, 6) == DONT_FRAGMENT || u16_at(ip, 4) == u16_at(previous, 4).wrapping_add(1);
        ip[..2] == previous[..2]
            && ip[6..10] == previous[6..10]
            && ip[12..] == previous[12..]
            && id_follows
    }

    /// The ports are the same. For TCP, so is all else but the checksum, the sequence number and a final PSH.
    fn transport_follows(&self, previous: &Segment) -> bool {
        let (this, that) = (self.transport, previous.transport);
        let sequence =
            |header: &[u8]| u32::from_be_bytes([header[4], header[5], header[6], header[7]]);
        let stream_continues = || {
            sequence(this) == sequence(that).wrapping_add(previous.payload as u32)
                && this[8..TCP_FLAGS] == that[8..TCP_FLAGS]
                && this[TCP_FLAGS] & !PSH == that[TCP_FLAGS]
                && this[14..16] == that[14..16]
                && this[18..] == that[18..]
        };
        this[..4] == that[..4] && (!self.is_tcp || stream_continues())
    }
}

fn u16_at(bytes: &[u8], offset: usize) -> u16 {
    u16::from_be_bytes([bytes[offset], bytes[offset + 1]])
}

fn set_u16(bytes: &mut [u8], offset: usize, value: u16) {
    bytes[offset..offset + 2].copy_from_slice(&value.to_be_bytes());
}
