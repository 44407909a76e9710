//! Parsing requests. An error is a bare errno, so that it can carry no key into a log.

use std::{net::SocketAddr, str::FromStr};

use ipnetwork::IpNetwork;
use nix::errno::Errno;

use crate::protocol::{AllowedIpChange, Change, PeerChange, Secret};

#[derive(Debug, PartialEq)]
pub enum Request {
    Get,
    Set { listen_port: Option<u16>, fwmark: Option<u32>, change: Change },
}

/// Parses the lines of one request, without the empty line that ends it.
pub fn parse(request: &[u8]) -> Result<Request, Errno> {
    let text = str::from_utf8(request).map_err(|_| Errno::EPROTO)?;
    let mut pairs =
        text.split_terminator('\n').map(|line| line.split_once('=').ok_or(Errno::EPROTO));
    match pairs.next().ok_or(Errno::EPROTO)?? {
        ("get", "1") if pairs.next().is_none() => Ok(Request::Get),
        ("set", "1") => parse_set(pairs),
        _ => Err(Errno::EPROTO),
    }
}

fn parse_set<'a>(
    pairs: impl Iterator<Item = Result<(&'a str, &'a str), Errno>>,
) -> Result<Request, Errno> {
    let (mut listen_port, mut fwmark, mut change) = (None, None, Change::default());
    for pair in pairs {
        let (name, value) = pair?;
        match (name, change.peers.last_mut()) {
            ("public_key", _) => {
                change.peers.push(PeerChange { public_key: key(value)?, ..PeerChange::default() })
            }
            (_, Some(peer)) => parse_peer_setting(peer, name, value)?,
            ("private_key", None) => change.private_key = Some(Secret(key(value)?)),
            ("listen_port", None) => listen_port = Some(parsed(value)?),
            ("fwmark", None) => fwmark = Some(parsed(value)?),
            ("replace_peers", None) if value == "true" => change.replace_peers = true,
            _ => return Err(Errno::EINVAL),
        }
    }
    Ok(Request::Set { listen_port, fwmark, change })
}

fn parse_peer_setting(peer: &mut PeerChange, name: &str, value: &str) -> Result<(), Errno> {
    match (name, value) {
        ("remove", "true") => peer.remove = true,
        ("update_only", "true") => peer.update_only = true,
        ("preshared_key", _) => peer.preshared_key = Some(Secret(key(value)?)),
        ("endpoint", _) => peer.endpoint = Some(endpoint(value)?),
        ("persistent_keepalive_interval", _) => peer.persistent_keepalive = Some(parsed(value)?),
        ("replace_allowed_ips", "true") => peer.allowed_ips.push(AllowedIpChange::RemoveAll),
        ("allowed_ip", _) => peer.allowed_ips.push(match value.strip_prefix('-') {
            Some(value) => AllowedIpChange::Remove(prefix(value)?),
            None => AllowedIpChange::Add(prefix(value)?),
        }),
        ("protocol_version", "1") => {}
        _ => return Err(Errno::EINVAL),
    }
    Ok(())
}

fn parsed<T: FromStr>(value: &str) -> Result<T, Errno> {
    value.parse().map_err(|_| Errno::EINVAL)
}

fn key(value: &str) -> Result<[u8; 32], Errno> {
    hex::FromHex::from_hex(value).map_err(|_| Errno::EINVAL)
}

/// An IPv4 address in IPv6 dress must use the IPv4 socket.
fn endpoint(value: &str) -> Result<SocketAddr, Errno> {
    let mut endpoint: SocketAddr = parsed(value)?;
    endpoint.set_ip(endpoint.ip().to_canonical());
    Ok(endpoint)
}

/// Host bits are cleared, as the kernel clears them.
fn prefix(value: &str) -> Result<IpNetwork, Errno> {
    let (address, length) = value.split_once('/').ok_or(Errno::EINVAL)?;
    IpNetwork::new(parsed(address)?, parsed(length)?)
        .and_then(|prefix| IpNetwork::new(prefix.network(), prefix.prefix()))
        .map_err(|_| Errno::EINVAL)
}
