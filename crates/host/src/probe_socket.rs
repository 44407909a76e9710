//! A UDP socket that sends on a device of the caller's choice, whatever the routes say.

use std::{
    io::{self, IoSlice, IoSliceMut},
    net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4},
    os::fd::AsRawFd,
};

use anyhow::{Context, Result, bail};
use nix::{
    libc, setsockopt_impl, sockopt_impl,
    sys::socket::{
        self, AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType,
        SockaddrIn, sockopt,
    },
};
use tokio::{io::Interest, net::UdpSocket};

pub struct ProbeSocket {
    socket: UdpSocket,
    address: Ipv4Addr,
}

pub struct Arrival {
    pub length: usize,
    pub from: SocketAddr,
    /// The index of the device that it came in on.
    pub device: u32,
}

sockopt_impl!(PathMtuDiscovery, SetOnly, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::c_int);

impl ProbeSocket {
    /// The address need not exist yet.
    pub fn bind(address: IpAddr, port: u16) -> Result<Self> {
        let IpAddr::V4(address) = address else { bail!("{address} is not an IPv4 address") };
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let socket = socket::socket(AddressFamily::Inet, SockType::Datagram, flags, None)?;
        socket::setsockopt(&socket, sockopt::IpFreebind, &true)?;
        socket::setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?;
        // A probe for a size leaves whole, whatever the kernel believes of the path.
        socket::setsockopt(&socket, PathMtuDiscovery, &libc::IP_PMTUDISC_PROBE)?;
        // A gateway hears a thousand nodes and lanes in one tick.
        socket::setsockopt(&socket, sockopt::RcvBufForce, &(4 << 20))?;
        socket::bind(socket.as_raw_fd(), &SockaddrIn::from(SocketAddrV4::new(address, port)))
            .with_context(|| format!("cannot listen for probes on {address}:{port}"))?;
        Ok(Self { socket: UdpSocket::from_std(socket.into())?, address })
    }

    /// The index of a device, while it exists.
    pub fn device_index(name: &str) -> Option<u32> {
        nix::net::if_::if_nametoindex(name).ok()
    }

    /// Follows the routes unless given a `device`. A probe that cannot be sent is a lost probe.
    pub fn send(&self, bytes: &[u8], to: SocketAddr, device: Option<u32>) {
        let SocketAddr::V4(to) = to else { return };
        let info = libc::in_pktinfo {
            ipi_ifindex: device.unwrap_or(0).cast_signed(),
            ipi_spec_dst: libc::in_addr { s_addr: self.address.to_bits().to_be() },
            ipi_addr: libc::in_addr { s_addr: 0 },
        };
        // With a device and DONTROUTE, the kernel takes the destination to be on that link.
        let flags = MsgFlags::from_bits_retain(device.map_or(0, |_| libc::MSG_DONTROUTE));
        let control = [ControlMessage::Ipv4PacketInfo(&info)];
        let (fd, address) = (self.socket.as_raw_fd(), SockaddrIn::from(to));
        if let Err(error) =
            socket::sendmsg(fd, &[IoSlice::new(bytes)], &control, flags, Some(&address))
        {
            tracing::trace!("cannot probe {to}: {error}");
        }
    }

    /// Safe to cancel.
    pub async fn receive(&self, buffer: &mut [u8]) -> io::Result<Arrival> {
        let receive = || {
            let mut control = nix::cmsg_space!(libc::in_pktinfo);
            let mut parts = [IoSliceMut::new(buffer)];
            let (fd, flags) = (self.socket.as_raw_fd(), MsgFlags::empty());
            let message = socket::recvmsg::<SockaddrIn>(fd, &mut parts, Some(&mut control), flags)?;
            let device = message.cmsgs()?.find_map(|control| match control {
                ControlMessageOwned::Ipv4PacketInfo(info) => Some(info.ipi_ifindex.cast_unsigned()),
                _ => None,
            });
            let (from, device) = message.address.zip(device).ok_or(io::ErrorKind::InvalidData)?;
            Ok(Arrival { length: message.bytes, from: SocketAddrV4::from(from).into(), device })
        };
        self.socket.async_io(Interest::READABLE, receive).await
    }
}
