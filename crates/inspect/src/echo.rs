//! The server in `verify`'s pods, and its clients.
//!
//! Over TCP it first says a line with its name and the client's address. The client's first byte
//! then chooses whether the rest is returned, or only counted. Over UDP it returns each datagram.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use tokio::{
    io::{self, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream, UdpSocket},
    time::timeout,
};

pub const PORT: u16 = 8080;

const RETURN: u8 = b'r';
const COUNT: u8 = b'c';
const CHUNK: usize = 128 << 10;
const ROUND_TRIPS: usize = 100;
const MEASURING: Duration = Duration::from_secs(3);

pub async fn serve(name: String, address: SocketAddr) -> Result<()> {
    let listener = TcpListener::bind(address).await?;
    let (socket, mut buffer) = (UdpSocket::bind(listener.local_addr()?).await?, [0; 2048]);
    loop {
        tokio::select! {
            Ok((stream, client)) = listener.accept() => drop(tokio::spawn(attend(stream, format!("{name} {}\n", client.ip().to_canonical())))),
            Ok((length, client)) = socket.recv_from(&mut buffer) => drop(socket.send_to(&buffer[..length], client).await),
        }
    }
}

async fn attend(mut stream: TcpStream, greeting: String) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (reader, mut writer) = stream.split();
    let mut reader = BufReader::with_capacity(CHUNK, reader);
    writer.write_all(greeting.as_bytes()).await?;
    if reader.read_u8().await? == RETURN {
        return io::copy_buf(&mut reader, &mut writer).await.map(drop);
    }
    let count = io::copy_buf(&mut reader, &mut io::sink()).await?;
    writer.write_u64(count).await
}

pub(crate) async fn over_tcp(to: &str, bytes: u32) -> Result<Vec<String>> {
    let (mut stream, greeting) = open(to, RETURN).await?;
    let sent =
        Vec::from_iter((0_u32..).flat_map(u32::to_be_bytes).take(bytes.min(16 << 20) as usize));
    let ((mut reader, mut writer), mut back) = (stream.split(), vec![0; sent.len()]);
    tokio::try_join!(writer.write_all(&sent), reader.read_exact(&mut back))?;
    ensure!(back == sent, "other bytes came back");
    Ok(greeting)
}

/// It tries until its caller gives up.
pub(crate) async fn over_udp(to: SocketAddr) -> Result<Vec<String>> {
    let any: IpAddr =
        if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let (socket, mut back) = (UdpSocket::bind((any, 0)).await?, [0; 8]);
    socket.connect(to).await?;
    loop {
        socket.send(b"tombolo").await?;
        if let Ok(length) = timeout(Duration::from_millis(500), socket.recv(&mut back)).await {
            ensure!(&back[..length?] == b"tombolo", "other bytes came back");
            return Ok(Vec::new());
        }
    }
}

pub(crate) async fn measure(to: SocketAddr) -> Result<Vec<String>> {
    let ((mut stream, _), started) = (open(&to.to_string(), RETURN).await?, Instant::now());
    let mut times = Vec::new();
    while times.is_empty() || (times.len() < ROUND_TRIPS && started.elapsed() < MEASURING) {
        let sent_at = Instant::now();
        stream.write_u8(0).await?;
        stream.read_u8().await?;
        times.push(sent_at.elapsed());
    }
    times.sort();

    let ((mut stream, _), chunk, started) =
        (open(&to.to_string(), COUNT).await?, vec![0; CHUNK], Instant::now());
    while started.elapsed() < MEASURING {
        stream.write_all(&chunk).await?;
    }
    stream.shutdown().await?;
    let bits = 8.0 * stream.read_u64().await? as f64 / started.elapsed().as_secs_f64();
    Ok(vec![times[times.len() / 2].as_micros().to_string(), format!("{bits:.0}")])
}

async fn open(to: &str, mode: u8) -> Result<(TcpStream, Vec<String>)> {
    let (mut stream, mut greeting) = (TcpStream::connect(to).await?, String::new());
    stream.set_nodelay(true)?;
    // Nothing follows the greeting until we have spoken, so the buffer swallows nothing.
    BufReader::new((&mut stream).take(256)).read_line(&mut greeting).await?;
    stream.write_u8(mode).await?;
    Ok((stream, greeting.split_whitespace().map(str::to_owned).collect()))
}
