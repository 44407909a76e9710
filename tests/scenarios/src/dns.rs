//! Real DNS queries from a pod's network namespace.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, UdpSocket},
    time::Duration,
};

use anyhow::{Context, Result};
pub use hickory_proto::rr::RecordType;
use hickory_proto::{
    op::{Message, Query},
    rr::Name,
};
use tombolo_lab::Host;

pub fn question(name: &str, kind: RecordType) -> Result<Vec<u8>> {
    let mut query = Message::query();
    query.metadata.recursion_desired = true;
    query.add_query(Query::query(Name::from_ascii(name)?, kind));
    Ok(query.to_vec()?)
}

pub fn socket(from: &Host, server: (Ipv4Addr, u16)) -> Result<UdpSocket> {
    let socket = from.enter(|| Ok(UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?))?;
    socket.set_read_timeout(Some(Duration::from_secs(2)))?;
    socket.connect(server)?;
    Ok(socket)
}

pub fn ask(from: &Host, server: (Ipv4Addr, u16), name: &str, kind: RecordType) -> Result<Message> {
    let (socket, mut reply) = (socket(from, server)?, [0; 4096]);
    socket.send(&question(name, kind)?)?;
    let length = socket
        .recv(&mut reply)
        .with_context(|| format!("{server:?} does not answer for {name}"))?;
    Ok(Message::from_vec(&reply[..length])?)
}

pub fn ask_over_tcp(
    from: &Host,
    server: (Ipv4Addr, u16),
    name: &str,
    kind: RecordType,
) -> Result<Message> {
    let (mut stream, question) = (crate::traffic::connect(from, server)?, question(name, kind)?);
    stream.write_all(&[&u16::try_from(question.len())?.to_be_bytes()[..], &question].concat())?;
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut reply = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut reply)?;
    Ok(Message::from_vec(&reply)?)
}

/// The answers as sorted text, or else the response code.
pub fn summary(reply: &Message) -> Vec<String> {
    let mut answers = Vec::from_iter(reply.answers.iter().map(|record| record.data.to_string()));
    answers.sort();
    if answers.is_empty() { vec![format!("{:?}", reply.metadata.response_code)] } else { answers }
}
