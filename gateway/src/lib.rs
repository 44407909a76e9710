//! The gateway: it keeps tunnels to other clusters' gateways, probes them, and routes over them.

mod endpoints;
mod keys;
mod prober;
mod report;
mod wireguard;

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::time::sleep;
use tombolo_api::{
    condition::{Verdict, reason},
    settings::Cable,
};
use tombolo_daemon::{Assignment, NodeDaemon, NodeWatch, StateDir, Wakeup, shutdown};
use tombolo_host::{Drift, Failures, Host};
use tombolo_plan::{
    NodeInputs,
    gateway::{self, Lane, LaneFacts},
    host::{HostPlan, Owner},
};
use tombolo_probe::TICK;

use self::{
    endpoints::Endpoints,
    keys::Keys,
    prober::{Findings, Prober},
    report::{StatusWriter, Traffic, Tunnels},
    wireguard::WireGuard,
};

struct Gateway {
    host: Host,
    wireguard: WireGuard,
    keys: Option<Keys>,
    prober: Option<Prober>,
    endpoints: Endpoints,
    lanes: Vec<Lane>,
    cable: Cable,
    is_stopping: bool,
    state: StateDir,
    wakeup: Wakeup,
}

const ENDPOINTS_FILE: &str = "gateway-endpoints.json";
/// How often to look again while a lane is searching for its other end, or applying fails.
const RETRY: Duration = Duration::from_secs(1);

/// After this, a lane that is still not up is the other end's trouble.
const WARM_UP: Duration = Duration::from_secs(8);
/// For several probes, a long round trip, and everyone's change of routes.
const DRAIN_TIME: Duration = Duration::from_secs(1);

/// Watches, plans, applies and reports. Asked to stop, it drains, and leaves the kernel's state.
pub async fn run(daemon: NodeDaemon) -> Result<()> {
    let wakeup = Wakeup::default();
    let mut watch = NodeWatch::start(&daemon, "gateway-inputs.json", &wakeup);
    let mut status = StatusWriter::start(&daemon);
    let mut drift = Drift::watch()?;
    let mut gateway = Gateway {
        host: Host::open(Owner::Gateway)?,
        wireguard: WireGuard::default(),
        keys: None,
        prober: None,
        endpoints: Endpoints::new(daemon.state.recall(ENDPOINTS_FILE).unwrap_or_default()),
        lanes: Vec::new(),
        cable: Cable::default(),
        is_stopping: false,
        state: daemon.state.clone(),
        wakeup: wakeup.clone(),
    };
    let (started, mut shutdown) = (Instant::now(), pin!(shutdown()));
    let mut exit_at = None;
    while exit_at.is_none_or(|at| Instant::now() < at) {
        let outcome = match watch.assignment() {
            Assignment::Wait => Ok(watch.waiting()),
            Assignment::Serve(inputs) => gateway.serve(&inputs).await,
            Assignment::Leave => gateway.leave().await,
        };
        let verdict = outcome.unwrap_or_else(|error| Verdict::bad("Failed", format!("{error:#}")));
        let findings = gateway.prober.as_ref().map(Prober::findings).unwrap_or_default();
        let settled = verdict.holds && findings.live().len() == gateway.lanes.len();
        // A rolling update stops the next gateway as soon as this one is ready.
        let is_warming_up = verdict.holds && !settled && started.elapsed() < WARM_UP;
        daemon.readiness.set(&match is_warming_up {
            true => Verdict::bad(reason::PENDING, "waiting for the tunnels"),
            false => verdict.clone(),
        });
        if verdict.reason != reason::PENDING && status.is_due(&verdict, &findings) {
            let tunnels = gateway.tunnels().await;
            status.write(verdict, findings, tunnels);
        }
        if gateway.is_stopping && exit_at.is_none() {
            exit_at = gateway.exit_time();
        }
        tokio::select! {
            () = wakeup.notified() => {}
            () = drift.suspected(&mut gateway.host) => {}
            () = sleep(RETRY), if !settled => {}
            () = sleep(TICK), if gateway.is_stopping => {}
            asked = &mut shutdown, if !gateway.is_stopping => gateway.is_stopping = asked.map(|()| true)?,
        }
    }
    Ok(())
}

impl Gateway {
    async fn serve(&mut self, inputs: &NodeInputs) -> Result<Verdict> {
        let keys = match self.keys.take() {
            Some(keys) => self.keys.insert(keys),
            None => self.keys.insert(Keys::load_or_create(&self.state)?),
        };
        let prober = match self.prober.take().filter(|prober| prober.address() == inputs.transit) {
            Some(prober) => self.prober.insert(prober),
            None => self.prober.insert(Prober::start(inputs.transit, &self.wakeup)?),
        };
        self.lanes = gateway::lanes(inputs);
        self.cable = inputs.cluster.network.cable;
        let draining = self.is_stopping || inputs.as_gateway().is_some_and(|own| own.draining);
        prober.set_draining(draining);
        let findings = prober.findings();
        let live = findings.live();
        let endpoints = self.endpoints.choose(&self.lanes, &live, Instant::now());
        let facts = LaneFacts { live, draining: findings.draining(), endpoints };
        let underlay_mtu = self.host.underlay_mtu(inputs.node.address).await?;
        let encrypted = if self.cable == Cable::WireGuard { &self.lanes[..] } else { &[] };

        // Peers come after the rules that confine them.
        let mut failures = Failures::default();
        failures.note(self.wireguard.make_devices(&self.host, encrypted).await);
        failures.note(self.host.apply(&gateway::plan(inputs, &facts, underlay_mtu)).await);
        failures
            .note(self.wireguard.configure(encrypted, keys, &inputs.cluster.network, &facts).await);
        prober.aim_at(&self.lanes, &inputs.cluster.transit_ranges);
        failures.into_result()?;
        let state = if draining { "Draining" } else { "Ready" };
        Ok(Verdict::good(inputs.slot().map_or("Spare", |_| state), ""))
    }

    /// When a stopping gateway can go without losing a packet, once that is known.
    fn exit_time(&self) -> Option<Instant> {
        match &self.prober {
            Some(prober) if !self.lanes.is_empty() => {
                prober.nodes_know_of_drain().then(|| Instant::now() + DRAIN_TIME)
            }
            _ => Some(Instant::now()),
        }
    }

    async fn leave(&mut self) -> Result<Verdict> {
        (self.keys, self.prober) = (None, None);
        self.lanes.clear();
        self.wireguard = WireGuard::default();
        self.host.apply(&HostPlan::default()).await?;
        self.state.clear()?;
        Ok(Verdict::good(reason::LEFT, ""))
    }

    /// Reads the tunnels' counters, and keeps the endpoints that work for the next start.
    async fn tunnels(&mut self) -> Tunnels {
        let traffic = match self.cable {
            _ if self.lanes.is_empty() => Ok(Default::default()),
            Cable::WireGuard => self.wireguard.traffic(&self.lanes).await,
            Cable::Vxlan => Traffic::of_vxlan(&self.host, &self.lanes, &self.endpoints).await,
        };
        let traffic = traffic.unwrap_or_default();
        let live = self.prober.as_ref().map_or_else(Findings::default, Prober::findings).live();
        let working = live.iter().filter_map(|lane| Some((*lane, traffic.get(lane)?.endpoint?)));
        if let Some(proven) = self.endpoints.learn(working) {
            self.state.remember(ENDPOINTS_FILE, proven);
        }
        Tunnels {
            driver: match self.cable {
                _ if self.lanes.is_empty() => "",
                Cable::WireGuard if self.wireguard.is_embedded() => "embedded",
                _ => "kernel",
            },
            public_keys: self.keys.as_ref().map(Keys::public).unwrap_or_default(),
            lanes: self.lanes.clone(),
            traffic,
        }
    }
}
