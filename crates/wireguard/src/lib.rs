//! A userspace WireGuard engine with TUN and UDP offloads.
//!
//! [`Engine::start`] makes a device that `wg` and wireguard-control configure like any other. The cryptography and
//! the timers are gotatun's. Around them:
//!
//! - `protocol`: peers, allowed IPs, roaming and cookies, with no I/O;
//! - `offload`: cutting the kernel's 64 KiB packets into segments and joining them again, with no I/O;
//! - `uapi`: the configuration protocol and its socket;
//! - `host`: the TUN device and the UDP sockets;
//! - `batch`, `crew` and `workers`: the threads that join these.

mod arena;
mod batch;
mod crew;
mod engine;
mod host;
mod offload;
mod protocol;
mod uapi;
mod workers;

pub use engine::{Engine, Error};

/// Whether the configuration socket would understand `request`. For fuzzing.
#[doc(hidden)]
pub fn accepts_request(request: &[u8]) -> bool {
    uapi::parse(request).is_ok()
}

/// The same cases on every run, so that a failure can be repeated.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(51820);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
