//! WireGuard's cross-platform configuration protocol: <https://www.wireguard.com/xplatform/>.

mod reply;
mod request;
mod server;
mod socket_file;
#[cfg(test)]
mod tests;

pub use reply::{describe, reply};
pub use request::{Request, parse};
pub use server::serve;
pub use socket_file::SocketFile;
