//! Probes every lane from inside its tunnel, and tells this cluster's nodes what works.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::time::{MissedTickBehavior, interval};
use tombolo_api::{Range, names::GATEWAY_PROBE_PORT};
use tombolo_daemon::{Task, Wakeup, lock};
use tombolo_host::{Arrival, ProbeSocket};
use tombolo_plan::gateway::Lane;
use tombolo_probe::{Health, Kind, MAX_MESSAGE, Message, Path, Reach, TICK};

pub struct Prober {
    address: IpAddr,
    paths: Arc<Mutex<Paths>>,
    _task: Task,
}

/// Each lane's path at one moment, by its remote transit address.
#[derive(Clone, Default)]
pub struct Findings(pub BTreeMap<IpAddr, Path>);

#[derive(Default)]
struct Paths {
    lanes: BTreeMap<IpAddr, Probed>,
    /// Where queries may come from.
    node_ranges: Vec<Range>,
    reach: Reach,
}

struct Probed {
    name: String,
    member_index: u16,
    device: Option<u32>,
    path: Path,
}

impl Prober {
    /// `wakeup` is told whenever a lane's health changes.
    pub fn start(address: IpAddr, wakeup: &Wakeup) -> Result<Self> {
        let socket = ProbeSocket::bind(address, GATEWAY_PROBE_PORT)?;
        let paths = Arc::default();
        let task = Task::spawn(probe(socket, Arc::clone(&paths), wakeup.clone()));
        Ok(Self { address, paths, _task: task })
    }

    pub fn address(&self) -> IpAddr {
        self.address
    }

    pub fn aim_at(&self, lanes: &[Lane], node_ranges: &[Range]) {
        let mut paths = lock(&self.paths);
        let mut before = std::mem::take(&mut paths.lanes);
        let mut indexes = BTreeMap::new();
        for lane in lanes {
            let index = indexes
                .entry(&lane.device)
                .or_insert_with(|| ProbeSocket::device_index(&lane.device));
            let probed = Probed {
                name: format!("{}/{}", lane.member, lane.node.escape_debug()),
                member_index: lane.member_index,
                device: *index,
                path: before.remove(&lane.transit).map(|probed| probed.path).unwrap_or_default(),
            };
            paths.lanes.insert(lane.transit, probed);
        }
        paths.node_ranges = node_ranges.to_vec();
        paths.update_reach();
    }

    pub fn findings(&self) -> Findings {
        let paths = lock(&self.paths);
        Findings(paths.lanes.iter().map(|(lane, probed)| (*lane, probed.path.clone())).collect())
    }
}

impl Findings {
    pub fn live(&self) -> BTreeSet<IpAddr> {
        self.0
            .iter()
            .filter(|(_, path)| path.health() == Health::Up)
            .map(|(lane, _)| *lane)
            .collect()
    }
}

async fn probe(socket: ProbeSocket, paths: Arc<Mutex<Paths>>, wakeup: Wakeup) {
    let started = Instant::now();
    let mut buffer = [0; MAX_MESSAGE];
    // One tick for all lanes lets the cable send their probes in a batch.
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let changed = tokio::select! {
            _ = ticks.tick() => lock(&paths).tick(&socket, started.elapsed()),
            Ok(arrival) = socket.receive(&mut buffer) => {
                Message::decode(&buffer[..arrival.length]).is_some_and(|message| {
                    lock(&paths).receive(&socket, message, &arrival, started.elapsed())
                })
            }
        };
        if changed {
            lock(&paths).update_reach();
            wakeup.notify_one();
        }
    }
}

impl Paths {
    /// Says whether any lane's health changed.
    fn tick(&mut self, socket: &ProbeSocket, now: Duration) -> bool {
        let mut changed = false;
        for (&remote, probed) in &mut self.lanes {
            let device = probed.device;
            changed |= probed.update(|path| {
                let probe = path.handle_tick(Kind::Lane, now).encode();
                if device.is_some() {
                    socket.send(&probe, SocketAddr::new(remote, GATEWAY_PROBE_PORT), device);
                }
            });
        }
        changed
    }

    fn receive(
        &mut self,
        socket: &ProbeSocket,
        message: Message,
        arrival: &Arrival,
        now: Duration,
    ) -> bool {
        let from = arrival.from.ip();
        match (message.kind, self.lanes.get_mut(&from)) {
            (Kind::Lane, Some(probed)) if probed.device == Some(arrival.device) => {
                return probed.update(|path| path.handle_message(message, now));
            }
            (Kind::Query, _) if self.node_ranges.iter().any(|range| range.contains(from)) => {
                socket.send(&message.answer(self.reach.clone()).encode(), arrival.from, None);
            }
            _ => {}
        }
        false
    }

    fn update_reach(&mut self) {
        let up = self.lanes.values().filter(|probed| probed.path.health() == Health::Up);
        self.reach = up.map(|probed| probed.member_index).collect();
    }
}

impl Probed {
    /// Says whether `event` changed the lane's health.
    fn update(&mut self, event: impl FnOnce(&mut Path)) -> bool {
        let before = self.path.health();
        event(&mut self.path);
        let after = self.path.health();
        if after != before {
            tracing::info!("the lane to {} is {after:?}", self.name);
        }
        after != before
    }
}
