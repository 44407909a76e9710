//! The kernel's side of the engine: the TUN device, the UDP sockets, and waiting for them.

mod socket;
mod tun;
mod underlay;
mod wait;

pub use socket::{MAX_DATAGRAM, Socket};
pub use tun::{Queue, Tun};
pub use underlay::{Sockets, Underlay};
pub use wait::{Flag, wait};
