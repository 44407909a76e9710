//! Starts and stops service discovery, and tells it what the network knows.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use kube::{Client, ResourceExt};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};
use tombolo_api::{
    Family,
    condition::{self, ON_BROKER, Verdict, reason},
    local::{Conditions, LocalClusterSpec, PeerMode},
    names,
    settings::ServiceSettings,
};
use tombolo_daemon::{Task, Wakeup, api};
use tombolo_plan::admission::Local;
use tombolo_services::{Context, Peer, Services};

use crate::{broker::Roster, objects::Objects};

pub struct Discovery {
    client: Client,
    wakeup: Wakeup,
    state: State,
    /// The members that were reachable lately, each with the moment since when it is not.
    lately_reached: BTreeMap<String, Option<Instant>>,
}

enum State {
    Unknown,
    Running(Services),
    Retiring { done: oneshot::Receiver<()>, _task: Task },
}

/// A shorter loss of every tunnel is not worth rewriting all of a member's slices.
const GRACE: Duration = Duration::from_secs(1);

impl Discovery {
    pub fn new(client: &Client, wakeup: &Wakeup) -> Self {
        Self {
            client: client.clone(),
            wakeup: wakeup.clone(),
            state: State::Unknown,
            lately_reached: BTreeMap::new(),
        }
    }

    /// Without a `roster`, the last one stands. Returns the conditions.
    pub fn run(
        &mut self,
        cluster: &LocalClusterSpec,
        local: &Local,
        settings: &ServiceSettings,
        roster: Option<&Roster>,
        objects: &Objects,
        reached: BTreeSet<String>,
    ) -> Vec<(&'static str, Verdict)> {
        let (broker, mut namespaces): (_, BTreeMap<String, String>) = match (roster, &self.state) {
            (Some(roster), _) => {
                let others = roster.listing.others.iter();
                (
                    Some(roster.broker.clone()),
                    others.map(|m| (m.name.clone(), m.membership.namespace.clone())).collect(),
                )
            }
            (None, State::Running(services)) => {
                let Context { broker, peers, .. } = services.context();
                (
                    broker,
                    peers.into_iter().map(|(namespace, peer)| (peer.name, namespace)).collect(),
                )
            }
            (None, _) => (None, BTreeMap::new()),
        };
        self.note_reached(reached);
        let accepted = objects
            .peers
            .list()
            .into_iter()
            .filter(|peer| peer.spec.is_accepted() && peer.spec.mode != PeerMode::Block);
        let peers = accepted.map(|peer| {
            let name = peer.name_any();
            let namespace =
                namespaces.remove(&name).unwrap_or_else(|| names::member_namespace(&name));
            let reachable = peer.spec.is_carried() && self.lately_reached.contains_key(&name);
            let on_broker = condition::find(Conditions::of(&peer.status), ON_BROKER);
            let is_forgotten =
                on_broker.is_some_and(|condition| condition.reason == reason::FORGOTTEN);
            (
                namespace,
                Peer {
                    name,
                    pods: peer.spec.pods_as_seen(),
                    service_ranges: peer.spec.service_ranges.clone(),
                    reachable,
                    is_behind_on_broker: on_broker.is_some(),
                    is_forgotten,
                },
            )
        });
        let (member, cluster_set) = (cluster.member.clone(), cluster.cluster_set.clone());
        // A cluster that does not tell its service range is taken to have one wherever it has pods.
        let has = |family: &Family| {
            !family.among(&local.pod_ranges).is_empty()
                && (local.service_ranges.is_empty()
                    || !family.among(&local.service_ranges).is_empty())
        };
        let hosts = local.node_addresses.iter().chain(&local.api_server_addresses).copied();
        let context = Context {
            families: Family::BOTH.into_iter().filter(has).collect(),
            hosts_among_pods: hosts
                .filter(|host| local.mixed_ranges.iter().any(|range| range.contains(*host)))
                .collect(),
            member,
            cluster_set,
            settings: settings.clone(),
            broker,
            peers: peers.collect(),
        };
        if let State::Running(services) = &self.state {
            services.update(context);
            return services.conditions();
        }
        let services = Services::start(&self.client, context, &self.wakeup);
        let conditions = services.conditions();
        self.state = State::Running(services);
        conditions
    }

    /// Says whether all that it made in this cluster is gone.
    pub fn retire(&mut self) -> bool {
        self.lately_reached.clear();
        if let State::Retiring { done, .. } = &self.state {
            return !done.is_empty();
        }
        let (client, wakeup, (finish, done)) =
            (self.client.clone(), self.wakeup.clone(), oneshot::channel());
        let task = Task::spawn(async move {
            while let Err(error) = tombolo_services::retire(&client).await {
                tracing::warn!("cannot remove the imports: {}", api::describe(&error));
                sleep(Duration::from_secs(2)).await;
            }
            let _ = finish.send(());
            wakeup.notify_one();
        });
        self.state = State::Retiring { done, _task: task };
        false
    }

    /// When a silent member's grace ends, of those that a run since `began` may have left open.
    pub fn next_change(&self, began: Instant) -> Option<Instant> {
        self.lately_reached
            .values()
            .flatten()
            .map(|since| *since + GRACE)
            .filter(|end| *end > began)
            .min()
    }

    fn note_reached(&mut self, members: BTreeSet<String>) {
        let now = Instant::now();
        self.lately_reached.values_mut().for_each(|lost| *lost = lost.or(Some(now)));
        self.lately_reached.extend(members.into_iter().map(|member| (member, None)));
        self.lately_reached.retain(|_, lost| lost.is_none_or(|since| now < since + GRACE));
    }
}
