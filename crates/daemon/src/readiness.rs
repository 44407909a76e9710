//! Answers the kubelet's readiness probe, and Prometheus.

use std::{convert::Infallible, net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use http::{HeaderValue, Response, StatusCode, header::CONTENT_TYPE};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    time::{sleep, timeout},
};
use tombolo_api::{
    VERSION,
    condition::{Verdict, reason},
};

use crate::metrics::{self, Gauges};

/// Whether the daemon does its job, and if not, why. A change is logged.
#[derive(Clone)]
pub struct Readiness(watch::Sender<Verdict>);

static BUILD: Gauges = Gauges::new("build_info", "Always 1.", &["version"]);
static READY: Gauges = Gauges::new("ready", "Whether the daemon does its job.", &[]);

impl Readiness {
    pub async fn serve(address: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind(address).await.with_context(|| {
            format!("cannot serve readiness on {address}: set another port in the chart's `ports`")
        })?;
        let (sender, verdict) = watch::channel(Verdict::bad(reason::PENDING, "starting"));
        BUILD.replace([([VERSION], 1.0)]);
        READY.set(0.0);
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
        READY.set(verdict.holds.into());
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
        let state = || format!("{} {}\n", verdict.reason, verdict.message);
        let (status, body) = match request.uri().path() {
            "/readyz" if verdict.holds => (StatusCode::OK, state()),
            "/readyz" => (StatusCode::SERVICE_UNAVAILABLE, state()),
            "/metrics" => (StatusCode::OK, metrics::render()),
            _ => (StatusCode::NOT_FOUND, String::new()),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static(prometheus::TEXT_FORMAT));
        async { Ok::<_, Infallible>(response) }
    };
    let connection =
        http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(respond));
    // A client that hangs up or stalls is its own problem.
    let _ = timeout(Duration::from_secs(10), connection).await;
}
