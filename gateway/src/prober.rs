//! Probes every lane from inside its tunnel, and tells this cluster's nodes what works.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::time::{MissedTickBehavior, interval};
use tombolo_api::{
    Range,
    names::{AGENT_PROBE_PORT, GATEWAY_PROBE_PORT},
};
use tombolo_daemon::{Task, Wakeup, lock};
use tombolo_host::{Arrival, ProbeSocket};
use tombolo_plan::gateway::Lane;
use tombolo_probe::{Health, Kind, MAX_MESSAGE, Message, Path, Reach, TICK, Watchers};

pub struct Prober {
    address: IpAddr,
    paths: Arc<Mutex<Paths>>,
    _task: Task,
}

/// Each lane's path at one moment, by its remote transit address.
#[derive(Clone, Default)]
pub struct Findings(pub BTreeMap<IpAddr, Path>);

struct Paths {
    socket: Arc<ProbeSocket>,
    started: Instant,
    draining_since: Option<Duration>,
    watchers: Watchers,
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
        let socket = Arc::new(ProbeSocket::bind(address, GATEWAY_PROBE_PORT)?);
        let paths = Arc::new(Mutex::new(Paths {
            socket: socket.clone(),
            started: Instant::now(),
            draining_since: None,
            watchers: Watchers::default(),
            lanes: BTreeMap::new(),
            node_ranges: Vec::new(),
            reach: Reach::new(),
        }));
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

    pub fn set_draining(&self, draining: bool) {
        let mut paths = lock(&self.paths);
        if draining != paths.draining_since.is_some() {
            paths.draining_since = draining.then(|| paths.started.elapsed());
            paths.send_probes();
            paths.tell_nodes();
        }
    }

    /// Whether every node has been told.
    pub fn nodes_know_of_drain(&self) -> bool {
        let paths = lock(&self.paths);
        let now = paths.started.elapsed();
        paths.draining_since.is_some_and(|since| paths.watchers.all_know_of(since, now))
    }

    pub fn findings(&self) -> Findings {
        let paths = lock(&self.paths);
        Findings(paths.lanes.iter().map(|(lane, probed)| (*lane, probed.path.clone())).collect())
    }
}

impl Findings {
    pub fn live(&self) -> BTreeSet<IpAddr> {
        self.those(|path| path.health() == Health::Up)
    }

    pub fn draining(&self) -> BTreeSet<IpAddr> {
        self.those(Path::is_draining)
    }

    fn those(&self, wanted: impl Fn(&Path) -> bool) -> BTreeSet<IpAddr> {
        self.0.iter().filter(|(_, path)| wanted(path)).map(|(lane, _)| *lane).collect()
    }
}

async fn probe(socket: Arc<ProbeSocket>, paths: Arc<Mutex<Paths>>, wakeup: Wakeup) {
    let mut buffer = [0; MAX_MESSAGE];
    // One tick for all lanes lets the cable send their probes in a batch.
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let changed = tokio::select! {
            _ = ticks.tick() => lock(&paths).tick(),
            Ok(arrival) = socket.receive(&mut buffer) => {
                let message = Message::decode(&buffer[..arrival.length]);
                message.is_some_and(|message| lock(&paths).receive(message, &arrival))
            }
        };
        if changed {
            lock(&paths).update_reach();
            wakeup.notify_one();
        }
    }
}

impl Paths {
    /// Says whether any lane's state changed.
    fn tick(&mut self) -> bool {
        let (now, mut changed) = (self.started.elapsed(), false);
        for probed in self.lanes.values_mut() {
            changed |= probed.update(|path| drop(path.handle_tick(Kind::Lane, now)));
        }
        self.send_probes();
        changed
    }

    fn send_probes(&self) {
        let (now, draining) = (self.started.elapsed(), self.draining_since.is_some());
        for (&remote, probed) in self.lanes.iter().filter(|(_, probed)| probed.device.is_some()) {
            let probe = Message { draining, ..probed.path.probe(Kind::Lane, now) };
            self.socket.send(
                &probe.encode(),
                SocketAddr::new(remote, GATEWAY_PROBE_PORT),
                probed.device,
            );
        }
    }

    fn receive(&mut self, message: Message, arrival: &Arrival) -> bool {
        let (from, now) = (arrival.from.ip(), self.started.elapsed());
        match (message.kind, self.lanes.get_mut(&from)) {
            (Kind::Lane, Some(probed)) if probed.device == Some(arrival.device) => {
                return probed.update(|path| path.handle_message(message, now));
            }
            (Kind::Query, _) if self.node_ranges.iter().any(|range| range.contains(from)) => {
                let answer = message.answer(self.reach.clone(), self.draining_since.is_some());
                self.socket.send(&answer.encode(), arrival.from, None);
                self.watchers.handle_query(SocketAddr::new(from, AGENT_PROBE_PORT), message, now);
            }
            _ => {}
        }
        false
    }

    fn update_reach(&mut self) {
        let up = self.lanes.values().filter(|probed| probed.path.health() == Health::Up);
        let before =
            std::mem::replace(&mut self.reach, up.map(|probed| probed.member_index).collect());
        // A loss must not wait for the nodes' next query. A gain can, which lets the routes go first.
        if !before.is_subset(&self.reach) {
            self.tell_nodes();
        }
    }

    fn tell_nodes(&mut self) {
        let (draining, now) = (self.draining_since.is_some(), self.started.elapsed());
        for (node, answer) in self.watchers.news(&self.reach, draining, now) {
            self.socket.send(&answer.encode(), node, None);
        }
    }
}

impl Probed {
    /// Says whether `event` changed the lane's state.
    fn update(&mut self, event: impl FnOnce(&mut Path)) -> bool {
        let state = |path: &Path| (path.health(), path.is_draining());
        let before = state(&self.path);
        event(&mut self.path);
        let after = state(&self.path);
        if after != before {
            tracing::info!(
                "the lane to {} is {:?}{}",
                self.name,
                after.0,
                if after.1 { ", draining" } else { "" }
            );
        }
        after != before
    }
}
