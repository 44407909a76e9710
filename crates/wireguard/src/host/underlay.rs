//! The pair of UDP sockets on the listen port, and replacing it while threads use it.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::AsFd;

use gotatun::packet::Packet;
use parking_lot::{RwLock, RwLockReadGuard};

use super::socket::Socket;
use super::{Flag, wait_readable};
use crate::protocol::{Endpoint, Wire};

pub struct Underlay {
    sockets: RwLock<Sockets>,
    /// Asks the receiving thread, which sleeps with the sockets locked, to let go of them.
    wanted: Flag,
}

pub struct Sockets {
    ipv4: Socket,
    /// Absent on a host without IPv6.
    ipv6: Option<Socket>,
    port: u16,
    mark: u32,
}

impl Underlay {
    /// Listens on a port that the kernel chooses.
    pub fn open() -> io::Result<Underlay> {
        Ok(Underlay { sockets: RwLock::new(Sockets::bind(0, 0)?), wanted: Flag::new()? })
    }

    pub fn sockets(&self) -> RwLockReadGuard<'_, Sockets> {
        self.sockets.read()
    }

    /// Sleeps until there are sockets to read. There are none if the caller must stop, or unlock `sockets`.
    pub fn wait<'a>(
        &self,
        sockets: &'a Sockets,
        stop: &Flag,
    ) -> io::Result<impl Iterator<Item = &'a Socket> + use<'a>> {
        let ipv6 = sockets.ipv6.as_ref().map_or(stop.as_fd(), Socket::as_fd);
        let ready = wait_readable([sockets.ipv4.as_fd(), ipv6, self.wanted.as_fd(), stop.as_fd()])?;
        Ok(sockets.both().zip(ready).filter_map(|(socket, ready)| ready.then_some(socket)))
    }

    /// Changes both settings or neither, and says whether the port changed. The old port is free on return.
    pub fn configure(&self, port: Option<u16>, mark: Option<u32>) -> io::Result<bool> {
        let current = self.sockets();
        let (port, mark) = (port.unwrap_or(current.port), mark.unwrap_or(current.mark));
        let replacement = if port != current.port {
            Some(Sockets::bind(port, mark)?)
        } else if mark != current.mark {
            current.both().try_for_each(|socket| socket.set_mark(mark))?;
            None
        } else {
            return Ok(false);
        };
        drop(current);

        self.wanted.raise();
        let mut sockets = self.sockets.write();
        self.wanted.lower();
        sockets.mark = mark;
        Ok(replacement.map(|replacement| *sockets = replacement).is_some())
    }
}

impl Sockets {
    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn mark(&self) -> u32 {
        self.mark
    }

    fn bind(port: u16, mark: u32) -> io::Result<Sockets> {
        // The port that the kernel chooses for IPv4 may be taken for IPv6.
        let mut retries = if port == 0 { 100 } else { 0 };
        loop {
            let ipv4 = Socket::bind((Ipv4Addr::UNSPECIFIED, port).into(), mark)?;
            let port = ipv4.port()?;
            match Socket::bind((Ipv6Addr::UNSPECIFIED, port).into(), mark) {
                Ok(ipv6) => return Ok(Sockets { ipv4, ipv6: Some(ipv6), port, mark }),
                Err(error) if error.raw_os_error() == Some(nix::libc::EAFNOSUPPORT) => {
                    return Ok(Sockets { ipv4, ipv6: None, port, mark });
                }
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && retries > 0 => {
                    retries -= 1
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn both(&self) -> impl Iterator<Item = &Socket> {
        [&self.ipv4].into_iter().chain(&self.ipv6)
    }
}

impl Wire for Sockets {
    fn send(&self, to: Endpoint, datagrams: &[Packet]) {
        let socket = if to.remote.is_ipv4() { Some(&self.ipv4) } else { self.ipv6.as_ref() };
        if let Some(socket) = socket {
            socket.send(to, datagrams);
        }
    }
}
