//! Moves one batch of packets between the TUN device and the peers.

use std::{io, sync::mpsc::SyncSender, time::Instant};

use bytes::BytesMut;
use gotatun::packet::Packet;

use crate::{
    arena::Arena,
    host::{MAX_DATAGRAM, Queue, Socket, Sockets},
    offload,
    protocol::{Datagram, MessageKind},
    workers::Shared,
};

/// One thread's buffers. Its methods say whether the batch was full, so that more is likely waiting.
pub struct Batch<'a> {
    shared: &'a Shared,
    /// To another thread, so that a flood of handshakes stalls no tunnel.
    handshakes: &'a SyncSender<Datagram>,
    arena: Arena,
    frame: Vec<u8>,
    outgoing: Vec<BytesMut>,
    datagrams: Vec<Datagram>,
    incoming: Vec<Packet>,
}

/// Less than one of the kernel's largest packets, so that the peer can decrypt one while we encrypt the next.
const SEND_BATCH: usize = 32;
const RECEIVE_BATCH: usize = 64;

impl<'a> Batch<'a> {
    pub fn new(shared: &'a Shared, handshakes: &'a SyncSender<Datagram>) -> Self {
        Self {
            shared,
            handshakes,
            arena: Arena::default(),
            frame: vec![0; offload::MAX_FRAME],
            outgoing: Vec::new(),
            datagrams: Vec::new(),
            incoming: Vec::new(),
        }
    }

    pub fn send(&mut self, queue: Queue, sockets: &Sockets) -> io::Result<bool> {
        let Self { shared, arena, frame, outgoing, .. } = self;
        arena.rewind();
        let mut is_full = true;
        for _ in 0..SEND_BATCH {
            let Some(length) = queue.read(frame)? else {
                is_full = false;
                break;
            };
            if offload::split(&mut frame[..length], arena, outgoing).is_none() {
                tracing::debug!(length, "dropped a packet whose offload header does not fit it");
            }
            if outgoing.len() >= SEND_BATCH || !arena.has_room(offload::MAX_FRAME) {
                break;
            }
        }
        shared.device.read().send(outgoing.drain(..), shared.tun.mtu(), Instant::now(), sockets);
        Ok(is_full)
    }

    pub fn receive(&mut self, socket: &Socket, sockets: &Sockets) -> bool {
        let Self { shared, handshakes, arena, datagrams, incoming, .. } = self;
        arena.rewind();
        let mut is_full = true;
        for _ in 0..RECEIVE_BATCH {
            is_full = socket.receive(arena, |from, bytes| match MessageKind::of(&bytes) {
                Some(MessageKind::Data) => {
                    datagrams.push(Datagram { from, bytes: Packet::from_bytes(bytes) })
                }
                Some(MessageKind::Handshake) => {
                    let _ = handshakes
                        .try_send(Datagram { from, bytes: Packet::copy_from(&bytes[..]) });
                }
                None => {}
            });
            if !is_full || datagrams.len() >= RECEIVE_BATCH || !arena.has_room(MAX_DATAGRAM) {
                break;
            }
        }
        shared.device.read().receive(datagrams.drain(..), incoming, Instant::now(), sockets);
        shared.tun.write(incoming);
        incoming.clear();
        is_full
    }
}
