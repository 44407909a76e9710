//! Asks the cluster's DNS as any pod would.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use hickory_proto::{
    op::{Message, Query},
    rr::{Name, RData, RecordType},
};
use tokio::{net::UdpSocket, time::timeout};
use tombolo_api::mcs::ZONE;

use crate::dns::NAME_SERVER;

/// Passes if the answer for the zone comes from Tombolo.
pub async fn ask_cluster_dns() -> Result<(), String> {
    // One datagram may simply be lost.
    let answer = match ask().await {
        Err(_) => ask().await,
        answered => answered,
    };
    answer.map_err(|error| format!("{error:#}"))
}

async fn ask() -> Result<()> {
    let settings =
        fs::read_to_string("/etc/resolv.conf").context("cannot read /etc/resolv.conf")?;
    let mut servers =
        settings.lines().filter_map(|line| line.strip_prefix("nameserver")?.trim().parse().ok());
    let server: IpAddr = servers.next().context("this pod has no name server")?;
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect((server, 53)).await?;

    let mut query = Message::query();
    query.metadata.recursion_desired = true;
    query.add_query(Query::query(Name::from_ascii(ZONE)?, RecordType::SOA));
    socket.send(&query.to_vec()?).await?;
    let mut reply = [0; 1232];
    let length =
        timeout(Duration::from_secs(1), socket.recv(&mut reply)).await.ok().and_then(Result::ok);
    let reply = length.and_then(|length| Message::from_vec(&reply[..length]).ok());
    let is_ours =
        |data: &RData| matches!(data, RData::SOA(soa) if soa.mname.to_ascii() == NAME_SERVER);
    // How it fails varies from one query to the next, and a condition should not.
    ensure!(
        reply.is_some_and(|reply| reply.answers.iter().any(|r| is_ours(&r.data))),
        "{server} gives no answer of ours"
    );
    Ok(())
}
