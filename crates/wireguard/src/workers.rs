//! What an engine's threads share, and the work of those that carry no traffic.
//!
//! Locks are taken once a batch, and always in the order sockets, device, peer.

use std::{
    io,
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

use nix::errno::Errno;
use parking_lot::RwLock;

use crate::{
    host::{Flag, Tun, Underlay},
    protocol::{Datagram, Device},
    uapi::{self, Request},
};

pub struct Shared {
    pub tun: Tun,
    pub underlay: Underlay,
    pub device: RwLock<Device>,
    pub stop: Flag,
}

/// Handshake messages that may wait for their thread. More are dropped.
pub const HANDSHAKE_QUEUE: usize = 1024;

const TICK: Duration = Duration::from_millis(500);

/// Handshakes and timers. Ends when the carrying thread does.
pub fn keep_sessions(shared: &Shared, handshakes: &Receiver<Datagram>) -> io::Result<()> {
    let mut next_tick = Instant::now() + TICK;
    while !shared.stop.is_raised() {
        let handshake =
            match handshakes.recv_timeout(next_tick.saturating_duration_since(Instant::now())) {
                Err(RecvTimeoutError::Disconnected) => break,
                received => received.ok(),
            };
        let sockets = shared.underlay.sockets();
        let device = shared.device.read();
        let now = Instant::now();
        if let Some(handshake) = handshake {
            device.handle_handshake(handshake, now, &*sockets);
        }
        if now >= next_tick {
            next_tick = now + TICK;
            device.tick(now, &*sockets);
            shared.tun.refresh_mtu();
        }
    }
    Ok(())
}

/// The reply to one configuration request.
pub fn answer(shared: &Shared, request: &[u8]) -> String {
    let body = uapi::parse(request).and_then(|request| match request {
        Request::Get => {
            let sockets = shared.underlay.sockets();
            Ok(uapi::describe(&shared.device.read().status(), sockets.port(), sockets.mark()))
        }
        Request::Set { listen_port, fwmark, change } => {
            // The only step that can fail comes first, so a refused request changes nothing.
            let moved = shared
                .underlay
                .configure(listen_port, fwmark)
                .map_err(|error| error.raw_os_error().map_or(Errno::EIO, Errno::from_raw))?;
            let sockets = shared.underlay.sockets();
            shared.device.write().apply(change, moved, Instant::now(), &*sockets);
            Ok(String::new())
        }
    });
    uapi::reply(body)
}
