//! Real Kubernetes clusters in namespaces, for tests, benchmarks and the demo. See `docs/lab.md`.

#![allow(dead_code)]

mod capture;
mod command;
mod folder;
mod host;
mod network;
mod process;
pub mod tools;
mod wait;

pub use nix::sys::signal::Signal;

pub use crate::capture::Capture;
pub use crate::command::Run;
pub use crate::host::Host;
pub use crate::network::Network;
pub use crate::process::Process;
pub use crate::wait::{in_parallel, wait_for};
