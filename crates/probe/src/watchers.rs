//! The nodes that ask a gateway how it is.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use crate::{Message, Reach, Standing};

/// Times are durations since any fixed moment.
#[derive(Default)]
pub(crate) struct Watchers(BTreeMap<IpAddr, (Message, Duration)>);

/// Longer than a route agent takes to restart.
const MEMORY: Duration = Duration::from_secs(15);

impl Watchers {
    pub fn handle_query(&mut self, from: IpAddr, query: Message, now: Duration) {
        self.0.insert(from, (query, now));
    }

    /// Whether any node but `these` said, when it last asked, that it hears the gateway.
    pub fn any_hears_but(&self, these: [IpAddr; 2]) -> bool {
        self.0.iter().any(|(node, (query, _))| query.echo.is_some() && !these.contains(node))
    }

    /// A new answer to each node's last query.
    pub fn news(
        &mut self,
        standing: Standing,
        reach: &Reach,
        now: Duration,
    ) -> Vec<(IpAddr, Message)> {
        self.0.retain(|_, (_, asked)| now < *asked + MEMORY);
        let answer = |(node, (query, asked)): (&IpAddr, &(Message, Duration))| {
            (*node, query.answer(now.saturating_sub(*asked), standing, reach.clone()))
        };
        self.0.iter().map(answer).collect()
    }

    /// Whether every node has asked, and so been answered, after `moment`, or has been silent for
    /// so long that it must be gone. A node whose agent is restarting goes on sending traffic here.
    pub fn all_know_of(&self, moment: Duration, now: Duration) -> bool {
        self.0.values().all(|(_, asked)| *asked > moment || now >= *asked + MEMORY)
    }
}
