//! The TUN device's frames: a virtio header, then an IP packet that may stand for many. No I/O.

mod join;
mod split;
#[cfg(test)]
mod tests;

pub use join::Frame;
pub use split::split;

/// The header and the largest IPv6 packet.
pub const MAX_FRAME: usize = tun_rs::VIRTIO_NET_HDR_LEN + 40 + u16::MAX as usize;

/// Flag of the virtio header: the checksum field holds only the sum of the pseudo-header.
const NEEDS_CHECKSUM: u8 = 1;

const UDP_HEADER: usize = 8;

/// The length of the TCP header at the start of `transport`.
fn tcp_header_length(transport: &[u8]) -> Option<usize> {
    Some(usize::from(transport.get(12)? >> 4) * 4)
        .filter(|length| (20..=transport.len()).contains(length))
}
