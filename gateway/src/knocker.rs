//! Carries the pathfinder's knocks, from a task of its own.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::time::{MissedTickBehavior, interval};
use tombolo_daemon::{Task, Wakeup, lock};
use tombolo_host::KnockSocket;
use tombolo_probe::Knock;

use crate::pathfinder::{Pathfinder, Reaction};

pub struct Knocker {
    pub port: u16,
    _task: Task,
}

const TICK: Duration = Duration::from_millis(250);

impl Knocker {
    /// `wakeup` is told when a lane should move.
    pub fn start(port: u16, pathfinder: &Arc<Mutex<Pathfinder>>, wakeup: &Wakeup) -> Result<Self> {
        let task = Task::spawn(knock(KnockSocket::bind(port)?, pathfinder.clone(), wakeup.clone()));
        Ok(Self { port, _task: task })
    }
}

async fn knock(socket: KnockSocket, pathfinder: Arc<Mutex<Pathfinder>>, wakeup: Wakeup) {
    let (mut ticks, mut buffer) = (interval(TICK), [0; Knock::LENGTH]);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            _ = ticks.tick() => {
                for (to, knock) in lock(&pathfinder).poll_knocks(Instant::now()) {
                    socket.send(&knock.encode(), to, None);
                }
            }
            Ok(visit) = socket.receive(&mut buffer) => {
                let Some(knock) = Knock::decode(&buffer[..visit.length]) else { continue };
                match lock(&pathfinder).handle_knock(knock, visit.from, Instant::now()) {
                    Some(Reaction::Answer(answer)) => socket.send(&answer.encode(), visit.from, Some(visit.to)),
                    Some(Reaction::Steer) => wakeup.notify_one(),
                    None => {}
                }
            }
        }
    }
}
