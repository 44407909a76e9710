//! One UDP socket, with segmentation offload in both directions.
//!
//! quinn-udp would do much of this, but it forbids fragmentation, and sends only from one contiguous buffer.

use std::{
    io::{self, IoSlice, IoSliceMut},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::fd::{AsFd, AsRawFd, BorrowedFd},
};

use bytes::BytesMut;
use gotatun::packet::Packet;
use nix::{
    errno::Errno,
    libc, setsockopt_impl, sockopt_impl,
    sys::socket::{
        ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, getsockopt, recvmsg,
        sendmsg, setsockopt, sockopt,
    },
};
use socket2::{Domain, Type};

use crate::{arena::Arena, protocol::Endpoint};

pub struct Socket {
    socket: socket2::Socket,
    can_segment: bool,
}

/// The most that one read returns, be it one datagram or many that the kernel joined.
pub const MAX_DATAGRAM: usize = u16::MAX as usize;

/// The kernel's limits on one segmented send.
const MAX_SEGMENTS: usize = 64;
const MAX_SEND: usize = MAX_DATAGRAM - 40 - 8;

/// About 10 ms of traffic at full speed, so that a thread can miss a turn on the CPU without loss.
const KERNEL_BUFFER: usize = 4 << 20;

sockopt_impl!(PathMtuDiscovery, SetOnly, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::c_int);

impl Socket {
    /// `count` sockets on one port. The kernel gives all of a sender's datagrams to the same one.
    pub fn bind_group(mut address: SocketAddr, mark: u32, count: usize) -> io::Result<Vec<Socket>> {
        // The first offers to share only once it is bound, so a port that is in use is refused.
        let mut group = vec![Socket::bind(address, mark, false)?];
        group[0].socket.set_reuse_port(true)?;
        address.set_port(group[0].port()?);
        for _ in 1..count {
            group.push(Socket::bind(address, mark, true)?);
        }
        Ok(group)
    }

    fn bind(address: SocketAddr, mark: u32, shares_port: bool) -> io::Result<Socket> {
        let socket =
            socket2::Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
        if address.is_ipv4() {
            setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?;
            // Without DF, a narrow path fragments our packets instead of dropping them.
            setsockopt(&socket, PathMtuDiscovery, &libc::IP_PMTUDISC_DONT)?;
        } else {
            socket.set_only_v6(true)?;
            setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?;
        }
        if mark != 0 {
            socket.set_mark(mark)?;
        }
        // Only the host's own NET_ADMIN may pass the host's limits.
        if setsockopt(&socket, sockopt::RcvBufForce, &KERNEL_BUFFER).is_err() {
            socket.set_recv_buffer_size(KERNEL_BUFFER)?;
        }
        if setsockopt(&socket, sockopt::SndBufForce, &KERNEL_BUFFER).is_err() {
            socket.set_send_buffer_size(KERNEL_BUFFER)?;
        }
        // A kernel that refuses delivers datagrams one by one.
        let _ = setsockopt(&socket, sockopt::UdpGroSegment, &true);
        socket.set_reuse_port(shares_port)?;
        socket.bind(&address.into())?;
        Ok(Socket { can_segment: getsockopt(&socket, sockopt::UdpGsoSegment).is_ok(), socket })
    }

    pub fn port(&self) -> io::Result<u16> {
        Ok(self.socket.local_addr()?.as_socket().map_or(0, |address| address.port()))
    }

    pub fn set_mark(&self, mark: u32) -> io::Result<()> {
        self.socket.set_mark(mark)
    }

    /// Reads once, and gives `deliver` each datagram that came. False if nothing was waiting.
    pub fn receive(&self, arena: &mut Arena, mut deliver: impl FnMut(Endpoint, BytesMut)) -> bool {
        let Some((from, length, segment_size)) = self.receive_into(arena.room(MAX_DATAGRAM)) else {
            return false;
        };
        let mut bytes = arena.take(length);
        while bytes.len() > segment_size {
            deliver(from, bytes.split_to(segment_size));
        }
        deliver(from, bytes);
        true
    }

    /// Sends what it can, in order. As on any link, what cannot be sent now is dropped.
    pub fn send(&self, mut to: Endpoint, mut datagrams: &[Packet]) {
        while !datagrams.is_empty() {
            let count = if self.can_segment { segments_in_one_send(datagrams) } else { 1 };
            let (burst, rest) = datagrams.split_at(count);
            datagrams = rest;
            // The kernel will not segment for some devices, nor where the segments need fragmenting. That depends on
            // the route, so one refusal says nothing of the next peer.
            if count > 1 && matches!(self.send_once(to, burst), Ok(()) | Err(Errno::EAGAIN)) {
                continue;
            }
            for datagram in burst.chunks(1) {
                let mut sent = self.send_once(to, datagram);
                // The address that the peer last wrote to may be ours no longer.
                if matches!(sent, Err(Errno::EINVAL | Errno::ENETUNREACH))
                    && to.local.take().is_some()
                {
                    sent = self.send_once(to, datagram);
                }
                if let Err(errno) = sent {
                    tracing::trace!(to = %to.remote, %errno, "dropped a datagram");
                }
            }
        }
    }

    /// The sender, the number of bytes, and the size of each datagram among them but the last.
    fn receive_into(&self, buffer: &mut [u8]) -> Option<(Endpoint, usize, usize)> {
        let mut control = nix::cmsg_space!(libc::in6_pktinfo, libc::c_int);
        let mut slices = [IoSliceMut::new(buffer)];
        let descriptor = self.socket.as_raw_fd();
        let message = recvmsg::<SockaddrStorage>(
            descriptor,
            &mut slices,
            Some(&mut control),
            MsgFlags::empty(),
        )
        .ok()?;
        let sender = message.address?;
        let remote = match sender.as_sockaddr_in() {
            Some(ipv4) => SocketAddr::from(*ipv4),
            None => SocketAddr::from(*sender.as_sockaddr_in6()?),
        };
        let (mut local, mut segment_size) = (None, message.bytes);
        for control in message.cmsgs().ok()? {
            match control {
                ControlMessageOwned::Ipv4PacketInfo(info) => {
                    local = Some(Ipv4Addr::from(info.ipi_spec_dst.s_addr.to_ne_bytes()).into());
                }
                ControlMessageOwned::Ipv6PacketInfo(info) => {
                    local = Some(info.ipi6_addr.s6_addr.into())
                }
                ControlMessageOwned::UdpGroSegments(size @ 1..) => segment_size = size as usize,
                _ => {}
            }
        }
        Some((Endpoint { remote, local }, message.bytes, segment_size))
    }

    fn send_once(&self, to: Endpoint, datagrams: &[Packet]) -> nix::Result<()> {
        let (ipv4_source, ipv6_source, segment_size);
        let mut control = Vec::with_capacity(2);
        match to.local {
            Some(IpAddr::V4(local)) => {
                let address = libc::in_addr { s_addr: u32::from_ne_bytes(local.octets()) };
                ipv4_source =
                    libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: address, ipi_addr: address };
                control.push(ControlMessage::Ipv4PacketInfo(&ipv4_source));
            }
            Some(IpAddr::V6(local)) => {
                let address = libc::in6_addr { s6_addr: local.octets() };
                ipv6_source = libc::in6_pktinfo { ipi6_ifindex: 0, ipi6_addr: address };
                control.push(ControlMessage::Ipv6PacketInfo(&ipv6_source));
            }
            None => {}
        }
        if let [first, _, ..] = datagrams {
            segment_size = first.len() as u16;
            control.push(ControlMessage::UdpGsoSegments(&segment_size));
        }
        let slices: Vec<_> = datagrams.iter().map(|datagram| IoSlice::new(datagram)).collect();
        let remote = SockaddrStorage::from(to.remote);
        sendmsg(self.socket.as_raw_fd(), &slices, &control, MsgFlags::empty(), Some(&remote))
            .map(drop)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// How many of the first datagrams fit one send: all of one size, except that the last may be shorter.
fn segments_in_one_send(datagrams: &[Packet]) -> usize {
    let size = datagrams[0].len();
    let candidates =
        &datagrams[..(MAX_SEND / size.max(1)).clamp(1, MAX_SEGMENTS).min(datagrams.len())];
    match candidates.iter().position(|datagram| datagram.len() != size) {
        Some(odd) if candidates[odd].len() < size => odd + 1,
        Some(odd) => odd,
        None => candidates.len(),
    }
}
