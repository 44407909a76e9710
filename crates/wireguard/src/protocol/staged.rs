//! Packets that wait for a peer's handshake.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use gotatun::packet::Packet;

/// The newest packets, within limits that hundreds of unreachable peers can afford.
#[derive(Default)]
pub struct Staged {
    packets: VecDeque<(Instant, Packet)>,
    bytes: usize,
}

const MAX_PACKETS: usize = 128;
const MAX_BYTES: usize = 32 << 10;

/// Several retries of a handshake. By then the sender has sent again or given up.
const MAX_AGE: Duration = Duration::from_secs(30);

impl Staged {
    pub fn push(&mut self, packet: &[u8], now: Instant) {
        while self.packets.len() >= MAX_PACKETS || self.bytes + packet.len() > MAX_BYTES {
            let Some((_, oldest)) = self.packets.pop_front() else { break };
            self.bytes -= oldest.len();
        }
        self.bytes += packet.len();
        self.packets.push_back((now, Packet::copy_from(packet)));
    }

    pub fn drop_the_stale(&mut self, now: Instant) {
        while let Some((_, oldest)) =
            self.packets.pop_front_if(|(since, _)| now.duration_since(*since) > MAX_AGE)
        {
            self.bytes -= oldest.len();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    pub fn take(&mut self) -> impl Iterator<Item = Packet> + use<> {
        std::mem::take(self).packets.into_iter().map(|(_, packet)| packet)
    }
}
