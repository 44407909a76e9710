//! Serving clients, of which none can hold up another.

use std::{
    collections::VecDeque,
    io::{self, Read},
    os::{
        fd::AsFd,
        unix::net::{UnixListener, UnixStream},
    },
};

use bytes::{Buf, Bytes};
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout},
};
use socket2::SockRef;

use super::reply;
use crate::host::{Flag, wait};

/// One more client displaces the oldest.
const MAX_CLIENTS: usize = 32;

/// Room for about 100,000 allowed IPs.
const MAX_REQUEST: usize = 4 << 20;

/// Gives each request to `answer`, and sends back what that returns, until `stop` is raised.
pub fn serve(
    listener: &UnixListener,
    stop: &Flag,
    answer: impl Fn(&[u8]) -> String,
) -> io::Result<()> {
    let served = serve_clients(listener, stop, answer);
    // wireguard-control has no timeout, so a dead engine must not leave a client waiting in the backlog.
    let _ = SockRef::from(listener).shutdown(std::net::Shutdown::Both);
    while listener.accept().is_ok() {}
    served
}

fn serve_clients(
    listener: &UnixListener,
    stop: &Flag,
    answer: impl Fn(&[u8]) -> String,
) -> io::Result<()> {
    let mut clients = VecDeque::<Client>::new();
    while !stop.is_raised() {
        let own = [listener.as_fd(), stop.as_fd()]
            .map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN));
        wait(
            &mut clients.iter().map(Client::interest).chain(own).collect::<Vec<_>>(),
            PollTimeout::NONE,
        )?;

        clients.retain_mut(|client| {
            client.advance(&answer).map_or_else(|error| is_passing(&error), |()| true)
        });
        match listener.accept() {
            Ok((stream, _)) => {
                stream.set_nonblocking(true)?;
                if clients.len() == MAX_CLIENTS {
                    clients.pop_front();
                }
                clients.push_back(Client {
                    stream,
                    received: Vec::new(),
                    searched: 0,
                    unsent: Bytes::new(),
                });
            }
            Err(error) if is_passing(&error) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn is_passing(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

struct Client {
    stream: UnixStream,
    received: Vec<u8>,
    /// How much of `received` is known to hold no end of a request.
    searched: usize,
    unsent: Bytes,
}

impl Client {
    fn interest(&self) -> PollFd<'_> {
        PollFd::new(
            self.stream.as_fd(),
            if self.unsent.is_empty() { PollFlags::POLLIN } else { PollFlags::POLLOUT },
        )
    }

    /// Reads once, and answers every request that is complete. Fails when the client is done.
    fn advance(&mut self, answer: impl Fn(&[u8]) -> String) -> io::Result<()> {
        if self.unsent.is_empty() {
            let mut chunk = [0; 16 << 10];
            match self.stream.read(&mut chunk)? {
                // A request that was cut short is not applied.
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                length => self.received.extend_from_slice(&chunk[..length]),
            }
        }
        self.flush()?;
        while let Some(request) = self.next_request() {
            self.unsent = answer(&request).into();
            self.flush()?;
        }
        if self.received.len() > MAX_REQUEST {
            self.unsent = reply(Err(Errno::EMSGSIZE)).into();
            let _ = self.flush();
            return Err(Errno::EMSGSIZE.into());
        }
        Ok(())
    }

    fn next_request(&mut self) -> Option<Vec<u8>> {
        let Some(offset) =
            self.received[self.searched..].windows(2).position(|pair| pair == b"\n\n")
        else {
            self.searched = self.received.len().saturating_sub(1);
            return None;
        };
        let end = std::mem::take(&mut self.searched) + offset;
        Some(self.received.drain(..end + 2).take(end).collect())
    }

    fn flush(&mut self) -> io::Result<()> {
        while !self.unsent.is_empty() {
            let sent = SockRef::from(&self.stream)
                .send_with_flags(&self.unsent, nix::libc::MSG_NOSIGNAL)?;
            self.unsent.advance(sent);
        }
        Ok(())
    }
}
