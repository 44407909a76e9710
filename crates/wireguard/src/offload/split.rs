//! From a frame that the kernel wrote to packets that can go on a wire.

use bytes::BytesMut;
use tun_rs::{VIRTIO_NET_HDR_GSO_UDP_L4, VIRTIO_NET_HDR_LEN, VirtioNetHdr, checksum, gso_split};

use super::{NEEDS_CHECKSUM, UDP_HEADER, tcp_header_length};
use crate::{arena::Arena, protocol::PADDING};

/// Appends the packets that `frame` stands for, with their checksums filled in and with room to be padded in place.
/// `None` if the frame is malformed.
pub fn split(frame: &mut [u8], arena: &mut Arena, packets: &mut Vec<BytesMut>) -> Option<()> {
    let (header, packet) = frame.split_at_mut_checked(VIRTIO_NET_HDR_LEN)?;
    let mut header = VirtioNetHdr::decode(header).ok()?;
    let transport = packet.get_mut(usize::from(header.csum_start)..)?;

    if header.gso_type == 0 {
        if header.flags & NEEDS_CHECKSUM != 0 {
            finish_checksum(transport, header.csum_offset.into())?;
        }
        let mut copy = arena.take(packet.len().next_multiple_of(PADDING));
        copy.clear();
        copy.extend_from_slice(packet);
        packets.push(copy);
        return Some(());
    }

    // The kernel's `hdr_len` is only a hint, and for a forwarded packet it can take in payload.
    let transport_header = if header.gso_type == VIRTIO_NET_HDR_GSO_UDP_L4 {
        UDP_HEADER
    } else {
        tcp_header_length(transport)?
    };
    header.hdr_len = header.csum_start.checked_add(transport_header as u16)?;
    let payload = transport.len().checked_sub(transport_header)?;
    let segment_size = Some(usize::from(header.gso_size)).filter(|size| *size > 0)?;
    let room = (usize::from(header.hdr_len) + segment_size).next_multiple_of(PADDING);
    let is_ipv6 = packet.first()? >> 4 == 6;

    let first = packets.len();
    let mut lengths = vec![0; payload.div_ceil(segment_size)];
    let mut block = arena.take(room * lengths.len());
    packets.extend(lengths.iter().map(|_| block.split_to(room)));
    if gso_split(packet, header, &mut packets[first..], &mut lengths, 0, is_ipv6).is_err() {
        packets.truncate(first);
        return None;
    }
    for (segment, length) in packets[first..].iter_mut().zip(lengths) {
        segment.truncate(length);
    }
    Some(())
}

fn finish_checksum(transport: &mut [u8], offset: usize) -> Option<()> {
    // To UDP zero means "no checksum"; all ones is the same number in ones' complement.
    let sum = Some(!checksum(transport, 0)).filter(|sum| *sum != 0).unwrap_or(u16::MAX);
    transport.get_mut(offset..offset + 2)?.copy_from_slice(&sum.to_be_bytes());
    Some(())
}
