//! The wire format. All numbers are big-endian.
//!
//! | Bytes | Field |
//! |---|---|
//! | 2 | `TB` |
//! | 1 | version, 1 |
//! | 1 | kind |
//! | 1 | flags: bit 0, the sender hears the receiver; bit 1, it is draining |
//! | 1 | length of the reach bitmap |
//! | 4 | the sender's clock, in microseconds |
//! | 4 | the receiver's last clock reading, plus the time that the sender held it |
//! | n | the reach bitmap |
//!
//! Unknown flags and trailing bytes are ignored, so that later versions can add to it.

use std::collections::BTreeSet;

/// The indexes of the members that a gateway has a working lane to.
pub type Reach = BTreeSet<u16>;

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub kind: Kind,
    /// The sender's clock in microseconds. It wraps.
    pub clock: u32,
    /// Present when the sender hears the receiver: what the receiver's clock would show now if
    /// packets took no time.
    pub echo: Option<u32>,
    /// The gateway still carries traffic, and asks to be used only as a last resort.
    pub draining: bool,
    pub reach: Reach,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Lane = 1,
    Query = 2,
    Answer = 3,
}

/// A buffer of this size holds all that this version reads of a message.
pub const MAX_MESSAGE: usize = 14 + u8::MAX as usize;

const MAGIC: [u8; 3] = [b'T', b'B', 1];
const HEARS_YOU: u8 = 1;
const DRAINING: u8 = 2;

impl Message {
    /// A gateway's reply to this query.
    pub fn answer(&self, reach: Reach, draining: bool) -> Self {
        Self { kind: Kind::Answer, clock: 0, echo: Some(self.clock), draining, reach }
    }

    pub fn encode(&self) -> Vec<u8> {
        let length = self.reach.last().map_or(0, |last| last / 8 + 1);
        let length = u8::try_from(length).unwrap_or(u8::MAX);
        let mut bitmap = vec![0; length.into()];
        for index in &self.reach {
            if let Some(byte) = bitmap.get_mut(usize::from(index / 8)) {
                *byte |= 1 << (index % 8);
            }
        }
        let flags = u8::from(self.echo.is_some()) * HEARS_YOU + u8::from(self.draining) * DRAINING;
        let (clock, echo) = (self.clock.to_be_bytes(), self.echo.unwrap_or(0).to_be_bytes());
        [&MAGIC[..], &[self.kind as u8, flags, length], &clock, &echo, &bitmap].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[kind, flags, length], rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
        let (&clock, rest) = rest.split_first_chunk()?;
        let (&echo, rest) = rest.split_first_chunk()?;
        let bitmap = rest.get(..length.into())?;
        let is_set = |index: &u16| bitmap[usize::from(index / 8)] & (1 << (index % 8)) != 0;
        Some(Self {
            kind: [Kind::Lane, Kind::Query, Kind::Answer].into_iter().find(|k| *k as u8 == kind)?,
            clock: u32::from_be_bytes(clock),
            echo: (flags & HEARS_YOU != 0).then_some(u32::from_be_bytes(echo)),
            draining: flags & DRAINING != 0,
            reach: (0..u16::from(length) * 8).filter(is_set).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// A released format: these bytes must be read by every later version.
    const ANSWER: &[u8] = b"TB\x01\x03\x01\x02\0\0\0\0\0\0\x01\x02\x02\x04";

    #[test]
    fn an_answer_has_the_documented_bytes() {
        let query = Message {
            kind: Kind::Query,
            clock: 258,
            echo: None,
            draining: false,
            reach: Reach::new(),
        };
        assert_eq!(query.answer([1, 10].into(), false).encode(), ANSWER);
    }

    #[test]
    fn a_short_message_is_refused_and_a_longer_one_read() {
        assert!((0..ANSWER.len()).all(|length| Message::decode(&ANSWER[..length]).is_none()));
        let longer = Message::decode(&[ANSWER, b"later"].concat()).unwrap();
        assert_eq!(longer.reach, [1, 10].into());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_message_survives_the_wire(
            clock: u32,
            echo: Option<u32>,
            draining: bool,
            reach in prop::collection::btree_set(0u16..1024, 0..300),
        ) {
            let message = Message { kind: Kind::Lane, clock, echo, draining, reach };
            prop_assert_eq!(Message::decode(&message.encode()), Some(message));
        }
    }
}
