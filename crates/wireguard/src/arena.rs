//! Memory for packets in flight.

use bytes::BytesMut;

/// One allocation that packets are cut from, and that is used again once they have all been dropped. A packet that
/// outlives its batch must be copied out, or it would pin the whole allocation.
#[derive(Default)]
pub struct Arena {
    free: BytesMut,
}

/// Room for a few of the kernel's largest packets, and small enough to stay in a core's own cache.
const SIZE: usize = 256 << 10;

impl Arena {
    pub fn has_room(&self, length: usize) -> bool {
        self.free.len() >= length
    }

    /// At least `length` bytes to read into, for [`Arena::take`] to cut off afterwards.
    pub fn room(&mut self, length: usize) -> &mut [u8] {
        if !self.has_room(length) {
            self.free.clear();
            self.free.resize(SIZE.max(length), 0);
        }
        &mut self.free
    }

    /// The next `length` bytes: zeros, except for what was written through [`Arena::room`].
    pub fn take(&mut self, length: usize) -> BytesMut {
        self.room(length);
        self.free.split_to(length)
    }
}
