//! Carries the probes of every lane inside its tunnel, and the answers to this cluster's nodes.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::time::sleep;
use tombolo_api::{
    Range,
    names::{AGENT_PROBE_PORT, GATEWAY_PROBE_PORT},
};
use tombolo_daemon::{Task, Wakeup, lock};
use tombolo_host::{Arrival, ProbeSocket};
use tombolo_plan::{NodeInputs, gateway::Lane};
use tombolo_probe::{GatewayProbes, Kind, MAX_MESSAGE, Message, Path, Recipient, Standing};

use crate::meter::Meter;

pub struct Prober {
    address: IpAddr,
    shared: Arc<Shared>,
    _tasks: [Task; 2],
}

/// What the probes show at one moment.
#[derive(Clone, Default)]
pub struct Findings {
    /// By the lane's remote transit address.
    pub paths: BTreeMap<IpAddr, Path>,
    pub is_isolated: bool,
    is_drained: bool,
}

struct Shared {
    socket: ProbeSocket,
    started: Instant,
    state: Mutex<State>,
    changed: Wakeup,
    probes_are_missing: Wakeup,
}

struct State {
    probes: GatewayProbes,
    /// Each lane's name, and its device's index.
    lanes: BTreeMap<IpAddr, (String, Option<u32>)>,
    /// Where queries may come from.
    node_ranges: Vec<Range>,
    meter: Arc<Meter>,
}

impl Prober {
    /// `wakeup` is told whenever the findings change in more than a round trip.
    pub fn start(inputs: &NodeInputs, wakeup: &Wakeup) -> Result<Self> {
        let shared = Arc::new(Shared {
            socket: ProbeSocket::bind(inputs.transit, GATEWAY_PROBE_PORT)?,
            started: Instant::now(),
            state: Mutex::new(State {
                probes: GatewayProbes::new(inputs.transit, inputs.probe_schedule()),
                lanes: BTreeMap::new(),
                node_ranges: Vec::new(),
                meter: Arc::default(),
            }),
            changed: wakeup.clone(),
            probes_are_missing: Wakeup::default(),
        });
        let tasks =
            [Task::spawn(probe(shared.clone())), Task::spawn(look_for_life(shared.clone()))];
        Ok(Self { address: inputs.transit, shared, _tasks: tasks })
    }

    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// `routed` has the lanes that the routes now take to be up.
    pub fn aim(
        &self,
        inputs: &NodeInputs,
        routed: &BTreeMap<IpAddr, Standing>,
        meter: Arc<Meter>,
        host_is_sound: bool,
    ) {
        let mut indexes = BTreeMap::new();
        let lanes = meter.lanes.iter().map(|lane| {
            let index = indexes
                .entry(&lane.device)
                .or_insert_with(|| ProbeSocket::device_index(&lane.device));
            (lane.transit, (format!("{}/{}", lane.member, lane.node.escape_debug()), *index))
        });
        let lanes = lanes.collect();
        self.shared.with(|state| {
            let aim =
                |lane: &Lane| (lane.transit, lane.member_index, routed.contains_key(&lane.transit));
            state.probes.aim_at(
                meter.lanes.iter().map(aim),
                inputs.other_nodes.is_empty(),
                inputs.probe_schedule(),
            );
            state.probes.set_host_sound(host_is_sound);
            (state.lanes, state.meter) = (lanes, meter);
            state.node_ranges.clone_from(&inputs.cluster.transit_ranges);
        });
    }

    /// For when what is known of the lanes no longer holds.
    pub fn forget_lanes(&self, inputs: &NodeInputs) {
        self.shared.with(|state| {
            state.probes.aim_at([], inputs.other_nodes.is_empty(), inputs.probe_schedule())
        });
    }

    pub fn set_draining(&self, draining: bool) {
        self.shared.with(|state| state.probes.set_draining(draining));
    }

    pub fn findings(&self) -> Findings {
        let probes = &lock(&self.shared.state).probes;
        Findings {
            paths: probes.paths().map(|(lane, path)| (lane, path.clone())).collect(),
            is_isolated: probes.is_isolated(),
            is_drained: probes.is_drained(),
        }
    }
}

impl Findings {
    /// Whether waiting longer would save no packet.
    pub fn may_go(&self, has_sibling: bool) -> bool {
        self.is_drained || self.paths.is_empty() || !has_sibling
    }

    pub fn live(&self) -> BTreeMap<IpAddr, Standing> {
        self.paths.iter().filter_map(|(lane, path)| Some((*lane, path.standing()?))).collect()
    }
}

async fn probe(shared: Arc<Shared>) {
    let mut buffer = [0; MAX_MESSAGE];
    loop {
        let mut due = pin!(sleep(shared.keep_time()));
        loop {
            tokio::select! {
                () = &mut due => break,
                Ok(arrival) = shared.socket.receive(&mut buffer) => {
                    Message::decode(&buffer[..arrival.length]).into_iter().for_each(|message| shared.receive(message, &arrival));
                }
            }
        }
    }
}

/// Reading the counters takes a while, so it has a task of its own.
async fn look_for_life(shared: Arc<Shared>) {
    loop {
        shared.probes_are_missing.notified().await;
        let meter = lock(&shared.state).meter.clone();
        match meter.received_bytes().await {
            Ok(bytes) => {
                shared.with(|state| state.probes.handle_traffic(&bytes, shared.started.elapsed()))
            }
            Err(error) => tracing::debug!("cannot read the lanes' counters: {error:#}"),
        }
    }
}

impl Shared {
    /// Returns how long until the next time.
    fn keep_time(&self) -> Duration {
        self.with(|State { probes, .. }| {
            probes.handle_time(self.started.elapsed());
            if probes.awaits_traffic() {
                self.probes_are_missing.notify_one();
            }
            probes.pause()
        })
    }

    fn receive(&self, message: Message, arrival: &Arrival) {
        let from = arrival.from.ip();
        self.with(|state| {
            let came_the_right_way = match message.kind {
                Kind::Lane => state
                    .lanes
                    .get(&from)
                    .is_some_and(|(_, device)| *device == Some(arrival.device)),
                _ => state.node_ranges.iter().any(|range| range.contains(from)),
            };
            if came_the_right_way {
                state.probes.handle_message(from, message, self.started.elapsed());
            }
        });
    }

    /// Does `work`, and then all that the probes ask for.
    fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *lock(&self.state);
        let own_state = |probes: &GatewayProbes| (probes.is_isolated(), probes.is_drained());
        let before = own_state(&state.probes);
        let result = work(state);
        for (recipient, message) in state.probes.poll_messages() {
            let (to, port, device) = match recipient {
                Recipient::Node(node) => (node, AGENT_PROBE_PORT, None),
                Recipient::Lane(lane) => match state.lanes.get(&lane) {
                    Some((_, device @ Some(_))) => (lane, GATEWAY_PROBE_PORT, *device),
                    _ => continue,
                },
            };
            self.socket.send(&message.encode(), SocketAddr::new(to, port), device);
        }
        let changes = state.probes.poll_changes();
        if !changes.is_empty() || own_state(&state.probes) != before {
            self.changed.notify_one();
            for (lane, path) in state.probes.paths().filter(|(lane, _)| changes.contains(lane)) {
                let name = state.lanes.get(&lane).map_or("", |(name, _)| name);
                let standing = path.standing().map(|standing| format!(", {standing:?}"));
                tracing::info!(
                    "the lane to {name} is {:?}{}",
                    path.health(),
                    standing.unwrap_or_default()
                );
            }
        }
        result
    }
}
