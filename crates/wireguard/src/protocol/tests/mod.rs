//! Devices joined by a wire that the test controls.

mod handshakes;
mod load;
mod node;
mod packets;
mod routes;
