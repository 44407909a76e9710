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

    /// Starts again at the beginning, which is still in the cache, if every packet has been dropped.
    #[expect(
        unsafe_code,
        reason = "the safe way writes zeros over all that is about to be overwritten"
    )]
    pub fn rewind(&mut self) {
        self.free.clear();
        if self.free.try_reclaim(SIZE) {
            // SAFETY: this is the allocation of `room`, which zeroed at least `SIZE` bytes from its start.
            unsafe { self.free.set_len(SIZE) };
        }
    }

    /// At least `length` bytes to read into, for [`Arena::take`] to cut off afterwards.
    pub fn room(&mut self, length: usize) -> &mut [u8] {
        if !self.has_room(length) {
            self.free = BytesMut::zeroed(SIZE.max(length));
        }
        &mut self.free
    }

    /// The next `length` bytes. They hold earlier packets, except for what was written through [`Arena::room`].
    pub fn take(&mut self, length: usize) -> BytesMut {
        self.room(length);
        self.free.split_to(length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_used_again_only_once_its_packets_are_gone() {
        let mut arena = Arena::default();
        arena.rewind();
        let place = arena.take(100).as_ptr();
        arena.rewind();
        let mut kept = arena.take(100);
        assert_eq!(kept.as_ptr(), place);

        kept.fill(1);
        arena.rewind();
        arena.take(SIZE).fill(2);
        assert_eq!(kept, [1; 100][..]);
    }
}
