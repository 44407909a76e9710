//! Writing replies.

use std::{
    fmt::{Display, Write},
    time::UNIX_EPOCH,
};

use nix::errno::Errno;

use crate::protocol::Status;

/// A whole reply. `wg` expects the errno to be negative.
pub fn reply(body: Result<String, Errno>) -> String {
    match body {
        Ok(body) => body + "errno=0\n\n",
        Err(errno) => format!("errno=-{}\n\n", errno as i32),
    }
}

/// The body of the reply to `get`.
pub fn describe(status: &Status, listen_port: u16, fwmark: u32) -> String {
    let mut body = String::new();
    let mut line = |name: &str, value: &dyn Display| {
        writeln!(body, "{name}={value}").expect("a string can grow")
    };
    if let Some(key) = status.private_key.bytes() {
        line("private_key", &hex::encode(key));
    }
    line("listen_port", &listen_port);
    if fwmark != 0 {
        line("fwmark", &fwmark);
    }
    for peer in &status.peers {
        line("public_key", &hex::encode(peer.public_key));
        if let Some(key) = peer.preshared_key.bytes() {
            line("preshared_key", &hex::encode(key));
        }
        line("protocol_version", &1);
        if let Some(endpoint) = &peer.endpoint {
            line("endpoint", endpoint);
        }
        let handshake = peer
            .last_handshake
            .and_then(|time| time.duration_since(UNIX_EPOCH).ok())
            .unwrap_or_default();
        line("last_handshake_time_sec", &handshake.as_secs());
        line("last_handshake_time_nsec", &handshake.subsec_nanos());
        line("tx_bytes", &peer.sent_bytes);
        line("rx_bytes", &peer.received_bytes);
        line("persistent_keepalive_interval", &peer.persistent_keepalive);
        for prefix in &peer.allowed_ips {
            line("allowed_ip", prefix);
        }
    }
    body
}
