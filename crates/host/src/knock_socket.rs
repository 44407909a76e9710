//! A UDP socket of both families that can answer from the address that it was asked at.

use std::{
    io::{self, IoSlice, IoSliceMut},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::AsRawFd,
};

use anyhow::{Context, Result};
use nix::{
    errno::Errno,
    libc,
    sys::socket::{
        self, AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType,
        SockaddrStorage, sockopt,
    },
};
use tokio::{io::Interest, net::UdpSocket};

pub struct KnockSocket {
    socket: UdpSocket,
    /// Then it serves IPv4 too, by mapped addresses.
    is_ipv6: bool,
}

pub struct Visit {
    pub length: usize,
    pub from: SocketAddr,
    /// The local address that it came to.
    pub to: IpAddr,
}

impl KnockSocket {
    pub fn bind(port: u16) -> Result<Self> {
        let open = |family| {
            socket::socket(
                family,
                SockType::Datagram,
                SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC,
                None,
            )
        };
        let (socket, any): (_, IpAddr) = match open(AddressFamily::Inet6) {
            Err(Errno::EAFNOSUPPORT) => (open(AddressFamily::Inet)?, Ipv4Addr::UNSPECIFIED.into()),
            opened => (opened?, Ipv6Addr::UNSPECIFIED.into()),
        };
        if any.is_ipv6() {
            socket::setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
            socket::setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?;
        } else {
            socket::setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?;
        }
        // Hundreds of lanes answer at once.
        socket::setsockopt(&socket, sockopt::RcvBufForce, &(2 << 20))?;
        socket::bind(socket.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(any, port)))
            .with_context(|| {
                format!(
                    "cannot listen on UDP port {port}: free it, or change the value ports.knocks"
                )
            })?;
        Ok(Self { socket: UdpSocket::from_std(socket.into())?, is_ipv6: any.is_ipv6() })
    }

    /// What cannot be sent is lost: most candidates lead nowhere.
    pub fn send(&self, bytes: &[u8], to: SocketAddr, from: Option<IpAddr>) {
        let (ipv4_info, ipv6_info);
        let control = match from {
            Some(IpAddr::V4(from)) => {
                let address = libc::in_addr { s_addr: from.to_bits().to_be() };
                ipv4_info =
                    libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: address, ipi_addr: address };
                Some(ControlMessage::Ipv4PacketInfo(&ipv4_info))
            }
            Some(IpAddr::V6(from)) => {
                ipv6_info = libc::in6_pktinfo {
                    ipi6_ifindex: 0,
                    ipi6_addr: libc::in6_addr { s6_addr: from.octets() },
                };
                Some(ControlMessage::Ipv6PacketInfo(&ipv6_info))
            }
            None => None,
        };
        let address = SockaddrStorage::from(match to {
            SocketAddr::V4(to) if self.is_ipv6 => (to.ip().to_ipv6_mapped(), to.port()).into(),
            _ => to,
        });
        let (fd, parts) = (self.socket.as_raw_fd(), [IoSlice::new(bytes)]);
        if let Err(error) =
            socket::sendmsg(fd, &parts, control.as_slice(), MsgFlags::empty(), Some(&address))
        {
            tracing::trace!("cannot knock at {to}: {error}");
        }
    }

    /// Safe to cancel.
    pub async fn receive(&self, buffer: &mut [u8]) -> io::Result<Visit> {
        let receive = || {
            let (mut control, mut parts) =
                (nix::cmsg_space!(libc::in6_pktinfo), [IoSliceMut::new(buffer)]);
            let message = socket::recvmsg::<SockaddrStorage>(
                self.socket.as_raw_fd(),
                &mut parts,
                Some(&mut control),
                MsgFlags::empty(),
            )?;
            let to = message.cmsgs()?.find_map(|control| match control {
                ControlMessageOwned::Ipv4PacketInfo(info) => {
                    Some(IpAddr::from(info.ipi_addr.s_addr.to_ne_bytes()))
                }
                ControlMessageOwned::Ipv6PacketInfo(info) => {
                    Some(IpAddr::from(info.ipi6_addr.s6_addr).to_canonical())
                }
                _ => None,
            });
            let from = message.address.and_then(|from| match from.as_sockaddr_in6() {
                Some(from) => Some(SocketAddr::new(from.ip().to_canonical(), from.port())),
                None => Some(SocketAddr::from(*from.as_sockaddr_in()?)),
            });
            let (from, to) = from.zip(to).ok_or(io::ErrorKind::InvalidData)?;
            Ok(Visit { length: message.bytes, from, to })
        };
        self.socket.async_io(Interest::READABLE, receive).await
    }
}
