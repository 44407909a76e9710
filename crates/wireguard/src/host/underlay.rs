//! The UDP sockets on the listen port, and replacing it while threads use it.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr},
};

use gotatun::packet::Packet;
use parking_lot::{RwLock, RwLockReadGuard};

use super::{Flag, socket::Socket};
use crate::protocol::{Endpoint, Wire};

pub struct Underlay {
    sockets: RwLock<Sockets>,
    /// Asks the threads that sleep with the sockets locked to let go of them.
    pub wanted: Flag,
}

pub struct Sockets {
    ipv4: Vec<Socket>,
    /// Empty on a host without IPv6.
    ipv6: Vec<Socket>,
    port: u16,
    mark: u32,
}

impl Underlay {
    /// Listens on a port that the kernel chooses, with `count` sockets in each family.
    pub fn open(count: usize) -> io::Result<Underlay> {
        Ok(Underlay { sockets: RwLock::new(Sockets::bind(0, 0, count)?), wanted: Flag::new()? })
    }

    pub fn sockets(&self) -> RwLockReadGuard<'_, Sockets> {
        self.sockets.read()
    }

    /// Changes both settings or neither, and says whether the port changed. The old port is free on return.
    pub fn configure(&self, port: Option<u16>, mark: Option<u32>) -> io::Result<bool> {
        let current = self.sockets();
        let (port, mark) = (port.unwrap_or(current.port), mark.unwrap_or(current.mark));
        let replacement = if port != current.port {
            Some(Sockets::bind(port, mark, current.ipv4.len())?)
        } else if mark != current.mark {
            current.all().try_for_each(|socket| socket.set_mark(mark))?;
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

    pub fn all(&self) -> impl Iterator<Item = &Socket> {
        self.ipv4.iter().chain(&self.ipv6)
    }

    fn bind(port: u16, mark: u32, count: usize) -> io::Result<Sockets> {
        // The port that the kernel chooses for IPv4 may be taken for IPv6.
        let mut retries = if port == 0 { 100 } else { 0 };
        loop {
            let ipv4 = Socket::bind_group((Ipv4Addr::UNSPECIFIED, port).into(), mark, count)?;
            let port = ipv4[0].port()?;
            match Socket::bind_group((Ipv6Addr::UNSPECIFIED, port).into(), mark, count) {
                Ok(ipv6) => return Ok(Sockets { ipv4, ipv6, port, mark }),
                Err(error) if error.raw_os_error() == Some(nix::libc::EAFNOSUPPORT) => {
                    return Ok(Sockets { ipv4, ipv6: Vec::new(), port, mark });
                }
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && retries > 0 => {
                    retries -= 1
                }
                Err(error) => return Err(error),
            }
        }
    }
}

impl Wire for Sockets {
    fn send(&self, to: Endpoint, datagrams: &[Packet]) {
        let socket = if to.remote.is_ipv4() { self.ipv4.first() } else { self.ipv6.first() };
        if let Some(socket) = socket {
            socket.send(to, datagrams);
        }
    }
}
