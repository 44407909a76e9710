//! The name server for `clusterset.local`. Every controller replica runs one. It never forwards.

mod reply;
#[cfg(test)]
mod tests;
mod zone;

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::Client;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
    sync::Semaphore,
    time::{sleep, timeout},
};
use tombolo_api::{mcs::ServiceImport, names::MANAGED_LABEL};
use tombolo_daemon::{Grouping, Mirror, Wakeup};

pub(crate) use self::zone::NAME_SERVER;
use self::{reply::Transport, zone::Imports};
use crate::key::{self, HEADLESS_LABEL};

pub struct Server {
    mirrors: Arc<Mirrors>,
}

struct Mirrors {
    imports: Mirror<ServiceImport>,
    headless_slices: Mirror<EndpointSlice>,
    ttl: u32,
}

const MAX_CONNECTIONS: usize = 256;
const IDLE_CONNECTION: Duration = Duration::from_secs(10);

impl Server {
    /// `wakeup` is told when [`Self::is_ready`] may have changed.
    pub fn start(client: &Client, address: SocketAddr, ttl: u32, wakeup: &Wakeup) -> Result<Self> {
        let grouping = |labels| Grouping { client, labels, queues: &[], loaded: wakeup };
        let headless = format!("{MANAGED_LABEL},{HEADLESS_LABEL}");
        let mirrors = Arc::new(Mirrors {
            imports: grouping(MANAGED_LABEL).mirror(key::by_name),
            headless_slices: grouping(&headless).mirror(key::of_derived),
            ttl,
        });
        serve_on_own_thread(address, mirrors.clone())
            .with_context(|| format!("cannot serve DNS on {address}"))?;
        Ok(Self { mirrors })
    }

    /// Whether it knows all that there is to know. Without the CRDs, that is nothing.
    pub fn is_ready(&self) -> bool {
        self.mirrors.is_loaded() || self.mirrors.imports.kind_is_missing()
    }
}

impl Imports for Mirrors {
    fn is_loaded(&self) -> bool {
        self.imports.is_loaded() && self.headless_slices.is_loaded()
    }

    fn import(&self, key: &str) -> Option<Arc<ServiceImport>> {
        self.imports.group(key).pop()
    }

    fn slices(&self, key: &str) -> Vec<Arc<EndpointSlice>> {
        self.headless_slices.group(key)
    }
}

/// Queries and the leader's work must not wait for each other. It runs until the process ends.
fn serve_on_own_thread(address: SocketAddr, mirrors: Arc<Mirrors>) -> io::Result<()> {
    let (udp, tcp) = (std::net::UdpSocket::bind(address)?, std::net::TcpListener::bind(address)?);
    udp.set_nonblocking(true)?;
    tcp.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (udp, tcp) = {
        let _inside = runtime.enter();
        (UdpSocket::from_std(udp)?, TcpListener::from_std(tcp)?)
    };
    let serve = async { tokio::join!(serve_udp(udp, mirrors.clone()), serve_tcp(tcp, mirrors)) };
    std::thread::Builder::new().name("dns".into()).spawn(move || runtime.block_on(serve)).map(drop)
}

async fn serve_udp(socket: UdpSocket, mirrors: Arc<Mirrors>) {
    let mut query = [0; 4096];
    loop {
        if let Ok((length, client)) = socket.recv_from(&mut query).await
            && let Some(reply) = reply::to(&query[..length], Transport::Udp, &*mirrors, mirrors.ttl)
        {
            // A client that misses its answer asks again.
            let _ = socket.send_to(&reply, client).await;
        }
    }
}

async fn serve_tcp(listener: TcpListener, mirrors: Arc<Mirrors>) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((mut stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let mirrors = mirrors.clone();
        tokio::spawn(async move {
            while let Ok(Ok(())) = timeout(IDLE_CONNECTION, exchange(&mut stream, &mirrors)).await {
            }
            drop(place);
        });
    }
}

async fn exchange(stream: &mut TcpStream, mirrors: &Mirrors) -> io::Result<()> {
    let mut query = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut query).await?;
    let reply = reply::to(&query, Transport::Tcp, mirrors, mirrors.ttl)
        .ok_or(io::ErrorKind::InvalidData)?;
    let length = u16::try_from(reply.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes()[..], &reply].concat()).await
}
