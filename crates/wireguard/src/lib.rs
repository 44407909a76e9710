//! A userspace WireGuard engine with TUN and UDP offloads.

/// A running WireGuard device.
pub struct Engine(());

/// Why an engine did not start.
#[derive(Debug, thiserror::Error)]
#[error("the engine is not built yet")]
pub struct Error;

impl Engine {
    pub fn start(_name: &str) -> Result<Engine, Error> {
        Err(Error)
    }

    pub fn is_running(&self) -> bool {
        false
    }
}
