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

pub async fn icmp(from: Ipv4Addr, via: Ipv4Addr, to: Ipv4Addr, size: u16) -> Result<Outcome> {
    static PINGS: AtomicU16 = AtomicU16::new(0);
    let id = (std::process::id() as u16).rotate_left(10) ^ PINGS.fetch_add(1, Ordering::Relaxed);
    let socket = Socket::new(Domain::IPV4, Type::RAW.nonblocking(), Some(Protocol::ICMPV4))
        .context("cannot open a raw socket")?;
    // With our own header, the kernel takes the address that is sent to for the next hop.
    socket.set_header_included_v4(true)?;
    let socket = UdpSocket::from_std(socket.into())?;
    // So that it gets only its own replies. Without a route to `to`, it gets all.
    let bound = socket2::SockRef::from(&socket).bind(&SocketAddr::from((from, 0)).into());
    if bound.is_ok() {
        let _ = socket.connect((to, 0)).await;
    }

    let builder = PacketBuilder::ipv4(from.octets(), to.octets(), 64).icmpv4_echo_request(id, 0);
    let (padding, mut request) =
        (vec![0; usize::from(size).saturating_sub(builder.size(0))], Vec::new());
    builder.write(&mut request, &padding)?;
    let is_reply = |bytes: &[u8]| match SlicedPacket::from_ip(bytes).map(|packet| packet.transport)
    {
        Ok(Some(TransportSlice::Icmpv4(icmp))) => {
            matches!(icmp.icmp_type(), Icmpv4Type::EchoReply(echo) if echo.id == id)
        }
        _ => false,
    };
    let mut buffer = vec![0; request.len()];
    for _ in 0..SENDS {
        if let Err(error) = socket.send_to(&request, (via, 0)).await {
            return Ok(Outcome::failed(error));
        }
        let replied = async {
            while !socket.recv(&mut buffer).await.is_ok_and(|length| is_reply(&buffer[..length])) {}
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
