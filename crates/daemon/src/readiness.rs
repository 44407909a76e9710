//! Answers the kubelet's readiness probe.

use std::{convert::Infallible, net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use http::{Response, StatusCode};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    time::{sleep, timeout},
};
use tombolo_api::condition::{Verdict, reason};

/// Whether the daemon does its job, and if not, why. A change is logged.
#[derive(Clone)]
pub struct Readiness(watch::Sender<Verdict>);

impl Readiness {
    pub async fn serve(address: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind(address).await.with_context(|| {
            format!("cannot serve readiness on {address}: set another port in the chart's `ports`")
        })?;
        let (sender, verdict) = watch::channel(Verdict::bad(reason::PENDING, "starting"));
        tokio::spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => drop(tokio::spawn(answer(stream, verdict.clone()))),
                    Err(_) => sleep(Duration::from_millis(100)).await,
                }
            }
        });
        Ok(Self(sender))
    }

    pub fn set(&self, verdict: &Verdict) {
        if self.0.send_replace(verdict.clone()) == *verdict {
            return;
        }
        if verdict.holds {
            tracing::info!("ready: {}", verdict.reason);
        } else {
            tracing::warn!("not ready: {}", tombolo_api::text::printable(&verdict.message));
        }
    }
}

async fn answer(stream: TcpStream, verdict: watch::Receiver<Verdict>) {
    let respond = |request: http::Request<_>| {
        let verdict = verdict.borrow().clone();
        let mut response = Response::new(format!("{} {}\n", verdict.reason, verdict.message));
        *response.status_mut() = match (request.uri().path(), verdict.holds) {
            ("/readyz", true) => StatusCode::OK,
            ("/readyz", false) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::NOT_FOUND,
        };
        async { Ok::<_, Infallible>(response) }
    };
    let connection =
        http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(respond));
    // A client that hangs up or stalls is its own problem.
    let _ = timeout(Duration::from_secs(10), connection).await;
}
