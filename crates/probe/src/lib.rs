//! The probe protocol and path health. No I/O: messages and ticks go in, states come out.
//!
//! Two gateways each send a [`Kind::Lane`] message on every tick. A node sends a [`Kind::Query`]
//! to each of its gateways, which replies at once with a [`Kind::Answer`], and again when that changes.

mod message;
mod path;
mod watchers;

pub use message::{Kind, MAX_MESSAGE, Message, Reach};
pub use path::{Health, Path, TICK};
pub use watchers::Watchers;
