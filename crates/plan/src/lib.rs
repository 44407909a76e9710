//! Tombolo's decisions as pure functions: members and nodes in, wanted state out.

pub mod admission;
pub mod agent;
pub mod allocation;
pub mod choice;
mod firewall;
pub mod gateway;
pub mod host;
mod inputs;
mod ranking;
pub mod recall;
pub mod rotation;
#[cfg(test)]
mod samples;
pub mod vigil;

pub use inputs::{NodeInputs, ipv4};
