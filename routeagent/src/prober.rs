//! Asks each of this cluster's gateways which members it reaches.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Instant,
};

use anyhow::Result;
use tokio::{
    sync::watch,
    time::{MissedTickBehavior, interval},
};
use tombolo_api::names::{AGENT_PROBE_PORT, GATEWAY_PROBE_PORT};
use tombolo_daemon::{Task, Wakeup};
use tombolo_host::ProbeSocket;
use tombolo_plan::agent::{Answer, GatewayReach};
use tombolo_probe::{Kind, MAX_MESSAGE, Message, Path, TICK};

pub struct Prober {
    address: IpAddr,
    gateways: watch::Sender<Vec<IpAddr>>,
    reach: watch::Receiver<Option<GatewayReach>>,
    _task: Task,
}

impl Prober {
    /// `wakeup` is told whenever the reach changes.
    pub fn start(address: IpAddr, wakeup: &Wakeup) -> Result<Self> {
        let socket = ProbeSocket::bind(address, AGENT_PROBE_PORT)?;
        let (gateways, targets) = watch::channel(Vec::new());
        let (findings, reach) = watch::channel(None);
        let task = Task::spawn(probe(socket, targets, findings, wakeup.clone()));
        Ok(Self { address, gateways, reach, _task: task })
    }

    pub fn address(&self) -> IpAddr {
        self.address
    }

    pub fn aim_at(&self, gateways: Vec<IpAddr>) {
        self.gateways.send_replace(gateways);
    }

    /// Nothing until every gateway has had time to answer.
    pub fn reach(&self) -> Option<GatewayReach> {
        self.reach.borrow().clone()
    }
}

async fn probe(
    socket: ProbeSocket,
    targets: watch::Receiver<Vec<IpAddr>>,
    findings: watch::Sender<Option<GatewayReach>>,
    wakeup: Wakeup,
) {
    let started = Instant::now();
    let mut paths: BTreeMap<IpAddr, Path> = BTreeMap::new();
    let mut buffer = [0; MAX_MESSAGE];
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            _ = ticks.tick() => {
                let targets = targets.borrow();
                paths.retain(|gateway, _| targets.contains(gateway));
                for &gateway in targets.iter() {
                    let query = paths.entry(gateway).or_default().handle_tick(Kind::Query, started.elapsed());
                    socket.send(&query.encode(), SocketAddr::new(gateway, GATEWAY_PROBE_PORT), None);
                }
            }
            Ok(arrival) = socket.receive(&mut buffer) => {
                let answer = Message::decode(&buffer[..arrival.length]).filter(|m| m.kind == Kind::Answer);
                if let Some((path, answer)) = paths.get_mut(&arrival.from.ip()).zip(answer) {
                    path.handle_message(answer, started.elapsed());
                }
            }
        }
        let answer = |(gateway, path): (&IpAddr, &Path)| {
            Some((
                *gateway,
                Answer { members: path.reach()?.clone(), draining: path.is_draining() },
            ))
        };
        let is_known = findings.borrow().is_some() || paths.values().all(Path::is_known);
        let reach = is_known.then(|| paths.iter().filter_map(answer).collect());
        if reach != *findings.borrow() {
            tracing::info!("the gateways answer {reach:?}");
            findings.send_replace(reach);
            wakeup.notify_one();
        }
    }
}
