//! Traffic whose every byte is checked.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket},
    sync::mpsc,
    thread,
};

use anyhow::{Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};
use tombolo_lab::Host;

use crate::end::PATIENCE;

/// One echo, which must be answered sooner than a handshake would be retried.
pub fn ping(from: &Host, address: &str) -> Result<()> {
    from.run(&["ping", "-c1", "-W4", address]).map(drop)
}

/// Sends `length` bytes to `server`, which sends them back at the same time.
pub fn echo_tcp(client: &Host, server: &Host, address: &str, length: usize) -> Result<()> {
    let listener = server.enter(|| Ok(TcpListener::bind((address, 0))?))?;
    let near =
        client.enter(|| Ok(TcpStream::connect_timeout(&listener.local_addr()?, PATIENCE)?))?;
    let (far, _) = listener.accept()?;
    let sent = pattern(length);
    let received = thread::scope(|scope| {
        let (done, echoed) = mpsc::channel();
        let (mut near, mut far, sent) = (&near, &far, &sent);
        scope.spawn(move || {
            io::copy(&mut { far }, &mut far).and_then(|_| far.shutdown(Shutdown::Write))
        });
        scope.spawn(move || near.write_all(sent).and_then(|()| near.shutdown(Shutdown::Write)));
        scope.spawn(move || {
            let mut received = Vec::with_capacity(length);
            done.send(near.read_to_end(&mut received).map(|_| received))
        });
        // One deadline for all of it, since a broken tunnel may trickle for hours.
        let received = echoed.recv_timeout(PATIENCE);
        let _ = (near.shutdown(Shutdown::Both), far.shutdown(Shutdown::Both));
        received
    })??;
    ensure!(received == sent, "{} of {length} bytes came back, or they differ", received.len());
    Ok(())
}

/// Echoes datagrams that are empty, odd and fragmented, and then a burst sent with segmentation offload.
pub fn echo_udp(client: &Host, server: &Host, address: &str) -> Result<()> {
    let far = udp_socket(server, address)?;
    let near = udp_socket(client, if far.local_addr()?.is_ipv4() { "0.0.0.0" } else { "::" })?;
    for (length, segment) in [(0, 0), (1, 0), (333, 0), (1372, 0), (20_000, 0), (20_123, 500)] {
        let sent = pattern(length);
        let datagrams: Vec<&[u8]> =
            if segment == 0 { vec![&sent] } else { sent.chunks(segment).collect() };
        setsockopt(&near, sockopt::UdpGsoSegment, &segment.try_into()?)?;
        near.send_to(&sent, far.local_addr()?)?;
        for datagram in &datagrams {
            far.send_to(datagram, expect_datagram(&far, datagram)?)?;
        }
        for datagram in &datagrams {
            expect_datagram(&near, datagram)?;
        }
    }
    Ok(())
}

pub fn udp_socket(host: &Host, address: &str) -> Result<UdpSocket> {
    let socket = host.enter(|| Ok(UdpSocket::bind((address, 0))?))?;
    socket.set_read_timeout(Some(PATIENCE))?;
    Ok(socket)
}

/// The sender of the next datagram, which must be `expected`.
pub fn expect_datagram(socket: &UdpSocket, expected: &[u8]) -> Result<SocketAddr> {
    let mut buffer = vec![0; 1 << 16];
    let (length, sender) = socket.recv_from(&mut buffer)?;
    ensure!(
        &buffer[..length] == expected,
        "{sender} sent {length} bytes, not the {} expected",
        expected.len()
    );
    Ok(sender)
}

/// Its period is a prime, so a piece that is out of place shows.
fn pattern(length: usize) -> Vec<u8> {
    const PERIOD: usize = 100_003;
    let period: Vec<u8> =
        (0..PERIOD.min(length)).map(|index| ((index * index) >> 7 ^ index) as u8).collect();
    let mut bytes = period.repeat(length.div_ceil(PERIOD));
    bytes.truncate(length);
    bytes
}
