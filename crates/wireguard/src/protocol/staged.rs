//! Packets that wait for a peer's handshake.

use std::collections::VecDeque;

use gotatun::packet::Packet;

/// The newest packets, within limits that hundreds of unreachable peers can afford.
#[derive(Default)]
pub struct Staged {
    packets: VecDeque<Packet>,
    bytes: usize,
}

const MAX_PACKETS: usize = 128;
const MAX_BYTES: usize = 32 << 10;

impl Staged {
    pub fn push(&mut self, packet: &[u8]) {
        while self.packets.len() >= MAX_PACKETS || self.bytes + packet.len() > MAX_BYTES {
            let Some(oldest) = self.packets.pop_front() else { break };
            self.bytes -= oldest.len();
        }
        self.bytes += packet.len();
        self.packets.push_back(Packet::copy_from(packet));
    }

    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    pub fn take(&mut self) -> VecDeque<Packet> {
        std::mem::take(self).packets
    }
}
