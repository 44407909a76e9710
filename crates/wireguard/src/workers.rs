//! What each of an engine's four threads does.
//!
//! One thread carries each direction, which keeps packets in order. Locks are taken once a batch, and always in the
//! order sockets, device, peer.

use std::io;
use std::os::fd::AsFd;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use gotatun::packet::Packet;
use nix::errno::Errno;
use parking_lot::RwLock;

use crate::arena::Arena;
use crate::host::{Flag, MAX_DATAGRAM, Tun, Underlay, wait_readable};
use crate::offload;
use crate::protocol::{Datagram, Device, MessageKind};
use crate::uapi::{self, Request};

pub struct Shared {
    pub tun: Tun,
    pub underlay: Underlay,
    pub device: RwLock<Device>,
    pub stop: Flag,
}

/// Handshake messages that may wait for their thread. More are dropped.
pub const HANDSHAKE_QUEUE: usize = 1024;

/// A batch ends when it holds this many packets, or sooner when nothing more is waiting.
const BATCH: usize = 64;

/// Less than one of the kernel's largest packets, so that the peer can decrypt one while we encrypt the next.
const SEND_BATCH: usize = 32;

const TICK: Duration = Duration::from_millis(250);

/// From the TUN device to the peers.
pub fn send(shared: &Shared) -> io::Result<()> {
    let mut frame = vec![0; offload::MAX_FRAME];
    let mut arena = Arena::default();
    let mut packets = Vec::new();
    while !shared.stop.is_raised() {
        wait_readable([shared.tun.as_fd(), shared.stop.as_fd()])?;
        for _ in 0..SEND_BATCH {
            let Some(length) = shared.tun.read(&mut frame)? else { break };
            if offload::split(&mut frame[..length], &mut arena, &mut packets).is_none() {
                tracing::debug!(length, "dropped a packet whose offload header does not fit it");
            }
            if packets.len() >= SEND_BATCH || !arena.has_room(offload::MAX_FRAME) {
                break;
            }
        }
        let sockets = shared.underlay.sockets();
        shared.device.read().send(packets.drain(..), shared.tun.mtu(), Instant::now(), &*sockets);
    }
    Ok(())
}

/// From the peers to the TUN device. Handshakes go to another thread, so that a flood of them stalls no tunnel.
pub fn receive(shared: &Shared, handshakes: &SyncSender<Datagram>) -> io::Result<()> {
    let mut arena = Arena::default();
    let (mut datagrams, mut packets) = (Vec::new(), Vec::new());
    while !shared.stop.is_raised() {
        let sockets = shared.underlay.sockets();
        for socket in shared.underlay.wait(&sockets, &shared.stop)? {
            for _ in 0..BATCH {
                let received =
                    socket.receive(&mut arena, |from, bytes| match MessageKind::of(&bytes) {
                        Some(MessageKind::Data) => {
                            datagrams.push(Datagram { from, bytes: Packet::from_bytes(bytes) })
                        }
                        Some(MessageKind::Handshake) => {
                            let _ = handshakes
                                .try_send(Datagram { from, bytes: Packet::copy_from(&bytes[..]) });
                        }
                        None => {}
                    });
                if !received || datagrams.len() >= BATCH || !arena.has_room(MAX_DATAGRAM) {
                    break;
                }
            }
            shared.device.read().receive(
                datagrams.drain(..),
                &mut packets,
                Instant::now(),
                &*sockets,
            );
            shared.tun.write(&packets);
            packets.clear();
        }
    }
    Ok(())
}

/// Handshakes and timers. Ends when the receiving thread does.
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
