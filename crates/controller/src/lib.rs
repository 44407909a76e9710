//! The controller: the only part of a member that talks to the broker.
//!
//! It turns the broker's objects into local ones, and gives nodes addresses and gateways slots.

pub mod broker;
mod election;
mod leader;
mod leave;
pub mod nodes;
mod objects;
pub mod survey;

use std::convert::Infallible;

use anyhow::Result;
use kube::Client;
use tombolo_api::{
    condition::{self, JOINED, Verdict, reason},
    local::{Conditions, LocalCluster},
    names,
};
use tombolo_daemon::{Mirror, Readiness, Wakeup, shutdown};

use self::election::Candidate;

/// Runs one replica until the process is asked to stop. `identity` is unique to the pod.
pub async fn run(client: Client, identity: String, readiness: Readiness) -> Result<()> {
    let mut candidate = Candidate::new(&client, identity);
    tokio::select! {
        never = candidate.lead_when_elected(|| leader::run(client.clone())) => match never {},
        never = report_readiness(&client, &readiness) => match never {},
        stopped = shutdown() => stopped?,
    }
    candidate.resign().await;
    Ok(())
}

/// A replica is ready once the cluster has joined. Losing the broker later does not undo that.
async fn report_readiness(client: &Client, readiness: &Readiness) -> Infallible {
    let wakeup = Wakeup::default();
    let clusters = Mirror::<LocalCluster>::ours(client, Some(names::LOCAL_CLUSTER), &wakeup);
    loop {
        wakeup.notified().await;
        let Some(cluster) = clusters.get(names::LOCAL_CLUSTER) else { continue };
        let joined = condition::find(Conditions::of(&cluster.status), JOINED);
        readiness.set(&match joined {
            _ if !cluster.spec.member.is_empty() || cluster.spec.leaving => {
                Verdict::good("Ready", "")
            }
            Some(joined) => Verdict::bad("NotJoined", &joined.message),
            None => Verdict::bad(reason::PENDING, "joining"),
        });
    }
}
