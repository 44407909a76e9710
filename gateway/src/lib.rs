//! The gateway: it keeps tunnels to other clusters' gateways, probes them, and routes over them.

mod endpoints;
mod keys;
mod meter;
mod prober;
mod report;
mod wireguard;

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::time::sleep;
use tombolo_api::{
    condition::{Verdict, reason},
    local::KERNEL_DRIVER,
    settings::Cable,
};
use tombolo_daemon::{Assignment, NodeDaemon, NodeWatch, StateDir, Wakeup, shutdown};
use tombolo_host::{Drift, Failures, Host};
use tombolo_plan::{
    NodeInputs,
    gateway::{self, LaneFacts},
    host::{HostPlan, Owner},
};
use wireguard_control::Backend;

use self::{
    endpoints::Endpoints,
    keys::Keys,
    meter::Meter,
    prober::{Findings, Prober},
    report::{StatusWriter, Tunnels},
    wireguard::WireGuard,
};

struct Gateway {
    host: Host,
    wireguard: WireGuard,
    keys: Option<Keys>,
    prober: Option<Prober>,
    endpoints: Endpoints,
    meter: Arc<Meter>,
    status: StatusWriter,
    is_stopping: bool,
    /// Without another gateway to take its traffic, draining is no use.
    has_sibling: bool,
    state: StateDir,
    wakeup: Wakeup,
}

const ENDPOINTS_FILE: &str = "gateway-endpoints.json";
/// How often to look again while a lane is searching for its other end, or applying fails.
const RETRY: Duration = Duration::from_secs(1);

/// After this, a lane that is still not up is the other end's trouble.
const WARM_UP: Duration = Duration::from_secs(8);

/// Watches, plans, applies and reports. Asked to stop, it drains, and leaves the kernel's state.
pub async fn run(daemon: NodeDaemon) -> Result<()> {
    let wakeup = Wakeup::default();
    let mut watch = NodeWatch::start(&daemon, "gateway-inputs.json", &wakeup);
    let mut drift = Drift::watch()?;
    let mut gateway = Gateway {
        host: Host::open(Owner::Gateway)?,
        wireguard: WireGuard::default(),
        keys: None,
        prober: None,
        endpoints: Endpoints::new(daemon.state.recall(ENDPOINTS_FILE).unwrap_or_default()),
        meter: Arc::default(),
        status: StatusWriter::start(&daemon),
        is_stopping: false,
        has_sibling: false,
        state: daemon.state.clone(),
        wakeup: wakeup.clone(),
    };
    let (started, mut shutdown) = (Instant::now(), pin!(shutdown()));
    loop {
        let outcome = match watch.assignment() {
            Assignment::Wait => Ok(watch.waiting()),
            Assignment::Serve(inputs) => gateway.serve(&inputs).await,
            Assignment::Leave => gateway.leave().await,
        };
        let verdict = outcome.unwrap_or_else(|error| Verdict::bad("Failed", format!("{error:#}")));
        let findings = gateway.findings();
        if gateway.is_stopping && findings.may_go(gateway.has_sibling) {
            return Ok(());
        }
        let settled = verdict.holds && findings.live().len() == gateway.meter.lanes.len();
        // A rolling update stops the next gateway as soon as this one is ready.
        let is_warming_up = verdict.holds && !settled && started.elapsed() < WARM_UP;
        daemon.readiness.set(&match is_warming_up {
            true => Verdict::bad(reason::PENDING, "waiting for the tunnels"),
            false => verdict.clone(),
        });
        if verdict.reason != reason::PENDING && gateway.status.is_due(&verdict, &findings) {
            let tunnels = gateway.tunnels().await;
            gateway.status.write(verdict, findings, tunnels);
        }
        tokio::select! {
            () = wakeup.notified() => {}
            () = drift.suspected(&mut gateway.host) => {}
            () = sleep(RETRY), if !settled => {}
            () = gateway.status.counters_due() => {}
            asked = &mut shutdown, if !gateway.is_stopping => gateway.is_stopping = asked.map(|()| true)?,
        }
    }
}

impl Gateway {
    async fn serve(&mut self, inputs: &NodeInputs) -> Result<Verdict> {
        let own = inputs.as_gateway();
        let wanted_generation = own.map(|own| own.key_generation);
        let keys = match self.keys.take() {
            Some(keys) => self.keys.insert(keys),
            None => {
                self.keys.insert(Keys::load_or_create(&self.state, wanted_generation.unwrap_or(0))?)
            }
        };
        let prober = match self.prober.take().filter(|prober| prober.address() == inputs.transit) {
            Some(prober) => self.prober.insert(prober),
            None => self.prober.insert(Prober::start(inputs, &self.wakeup)?),
        };
        self.has_sibling = inputs.cluster.gateways.len() > 1;
        let is_leaving = self.is_stopping || own.is_some_and(|own| own.draining);
        let mut next_generation = wanted_generation.filter(|wanted| *wanted != keys.generation);
        prober.set_draining(is_leaving || next_generation.is_some());
        if let Some(generation) =
            next_generation.take_if(|_| prober.findings().may_go(self.has_sibling))
        {
            tracing::info!("making keys of generation {generation}");
            *keys = Keys::create(&self.state, generation)?;
            prober.forget_lanes(inputs);
            prober.set_draining(is_leaving);
            self.status.make_due();
        }

        let (lanes, network) = (gateway::lanes(inputs), &inputs.cluster.network);
        let findings = prober.findings();
        let live = findings.live();
        let endpoints =
            self.endpoints.choose(&lanes, |lane| live.contains_key(lane), Instant::now());
        let facts = LaneFacts { live, endpoints };
        let underlay_mtu = self.host.underlay_mtu(inputs.node.address).await?;
        let is_encrypted = network.cable == Cable::WireGuard;
        let encrypted = if is_encrypted { &lanes[..] } else { &[] };

        // Peers come after the rules that confine them.
        let mut failures = Failures::default();
        failures.note(self.wireguard.make_devices(&self.host, encrypted).await);
        failures.note(self.host.apply(&gateway::plan(inputs, &facts, underlay_mtu)).await);
        failures.note(self.wireguard.configure(encrypted, keys, network, &facts).await);
        let applied = failures.into_result();
        self.meter =
            Arc::new(Meter { lanes, wireguard: is_encrypted.then(|| self.wireguard.backend()) });
        prober.aim(inputs, &facts.live, self.meter.clone(), applied.is_ok());
        applied?;
        let state = match own {
            None => reason::SPARE,
            Some(_) if is_leaving || next_generation.is_some() => "Draining",
            Some(_) if findings.is_isolated => reason::ISOLATED,
            Some(_) => reason::READY,
        };
        Ok(Verdict::good(state, ""))
    }

    fn findings(&self) -> Findings {
        self.prober.as_ref().map(Prober::findings).unwrap_or_default()
    }

    async fn leave(&mut self) -> Result<Verdict> {
        (self.keys, self.prober, self.meter) = (None, None, Arc::default());
        self.wireguard = WireGuard::default();
        self.host.apply(&HostPlan::default()).await?;
        self.state.clear()?;
        Ok(Verdict::good(reason::LEFT, ""))
    }

    /// Reads the tunnels' counters, and keeps the endpoints that work for the next start.
    async fn tunnels(&mut self) -> Tunnels {
        let mut traffic = self.meter.traffic().await.unwrap_or_default();
        for (lane, traffic) in &mut traffic {
            traffic.endpoint = traffic.endpoint.or(self.endpoints.current(*lane));
        }
        let live = self.findings().live();
        let working = live.keys().filter_map(|lane| Some((*lane, traffic.get(lane)?.endpoint?)));
        if let Some(proven) = self.endpoints.learn(working) {
            self.state.remember(ENDPOINTS_FILE, proven);
        }
        Tunnels {
            driver: match self.meter.wireguard {
                _ if self.meter.lanes.is_empty() => "",
                Some(Backend::Userspace) => "embedded",
                _ => KERNEL_DRIVER,
            },
            public_keys: self.keys.as_ref().map(Keys::public).unwrap_or_default(),
            key_generation: self.keys.as_ref().map_or(0, |keys| keys.generation),
            lanes: self.meter.lanes.clone(),
            traffic,
        }
    }
}
