//! Single packets of a chosen size, along a chosen way.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::atomic::{AtomicU16, Ordering},
    time::Duration,
};

use anyhow::{Context, Result};
use etherparse::{Icmpv4Type, PacketBuilder, SlicedPacket, TransportSlice};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::{net::UdpSocket, time::timeout};
use tombolo_api::names::GATEWAY_PROBE_PORT;
use tombolo_host::ProbeSocket;
use tombolo_probe::SizeMessage;

use crate::{NO_ANSWER, Outcome};

const SENDS: usize = 5;
const PAUSE: Duration = Duration::from_millis(300);

/// No service has been assigned it.
const CLOSED_PORT: u16 = 4;

pub async fn icmp(from: Ipv4Addr, via: Ipv4Addr, to: Ipv4Addr, size: u16) -> Result<Outcome> {
    let id = next_id();
    let builder = PacketBuilder::ipv4(from.octets(), to.octets(), 64).icmpv4_echo_request(id, 0);
    let (padding, mut request) =
        (vec![0; usize::from(size).saturating_sub(builder.size(0))], Vec::new());
    builder.write(&mut request, &padding)?;
    let is_reply = |reply: TransportSlice| matches!(reply, TransportSlice::Icmpv4(icmp) if matches!(icmp.icmp_type(), Icmpv4Type::EchoReply(echo) if echo.id == id));
    exchange(Protocol::ICMPV4, [from, via, to], &request, is_reply).await
}

pub async fn syn(from: Ipv4Addr, via: Ipv4Addr, to: Ipv4Addr) -> Result<Outcome> {
    let (port, mut request) = (next_id() | 0xf000, Vec::new());
    PacketBuilder::ipv4(from.octets(), to.octets(), 64)
        .tcp(port, CLOSED_PORT, 1, 1024)
        .syn()
        .write(&mut request, &[])?;
    let is_reply = |reply: TransportSlice| matches!(reply, TransportSlice::Tcp(tcp) if (tcp.source_port(), tcp.destination_port()) == (CLOSED_PORT, port));
    exchange(Protocol::TCP, [from, via, to], &request, is_reply).await
}

fn next_id() -> u16 {
    static SENT: AtomicU16 = AtomicU16::new(0);
    (std::process::id() as u16)
        .wrapping_mul(1021)
        .wrapping_add(SENT.fetch_add(1, Ordering::Relaxed))
}

async fn exchange(
    protocol: Protocol,
    [from, via, to]: [Ipv4Addr; 3],
    request: &[u8],
    is_reply: impl Fn(TransportSlice) -> bool,
) -> Result<Outcome> {
    let socket = Socket::new(Domain::IPV4, Type::RAW.nonblocking(), Some(protocol))
        .context("cannot open a raw socket")?;
    // With our own header, the kernel takes the address that is sent to for the next hop.
    socket.set_header_included_v4(true)?;
    // So that it gets only its own replies. Without a route to `to`, it gets all.
    let _ = socket
        .bind(&SocketAddr::from((from, 0)).into())
        .and_then(|()| socket.connect(&SocketAddr::from((to, 0)).into()));
    let (socket, mut buffer) = (UdpSocket::from_std(socket.into())?, vec![0; request.len() + 64]);
    let is_answer = |bytes: &[u8]| {
        SlicedPacket::from_ip(bytes).ok().and_then(|packet| packet.transport).is_some_and(&is_reply)
    };
    for _ in 0..SENDS {
        // It may fail with the ICMP error that the last one drew.
        let _ = socket.send_to(request, (via, 0)).await;
        let replied = async {
            while !socket.recv(&mut buffer).await.is_ok_and(|length| is_answer(&buffer[..length])) {
            }
        };
        if timeout(PAUSE, replied).await.is_ok() {
            return Ok(Outcome::Passed(Vec::new()));
        }
    }
    Ok(Outcome::failed(NO_ANSWER))
}

pub async fn lane(from: Ipv4Addr, device: &str, to: Ipv4Addr, size: u16) -> Result<Outcome> {
    let Some(index) = ProbeSocket::device_index(device) else {
        return Ok(Outcome::failed(format!("{device} does not exist")));
    };
    let (socket, mut buffer) = (ProbeSocket::bind(from.into(), 0)?, [0; 16]);
    for _ in 0..SENDS {
        socket.send(
            &SizeMessage::Trial(size).encode(),
            (to, GATEWAY_PROBE_PORT).into(),
            Some(index),
        );
        if let Ok(Ok(arrival)) = timeout(PAUSE, socket.receive(&mut buffer)).await
            && SizeMessage::decode(&buffer[..arrival.length]) == Some(SizeMessage::Arrived(size))
        {
            return Ok(Outcome::Passed(Vec::new()));
        }
    }
    Ok(Outcome::failed(NO_ANSWER))
}
