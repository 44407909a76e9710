//! The nodes that ask a gateway how it is.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use crate::{Message, Reach};

/// Times are durations since any fixed moment.
#[derive(Default)]
pub struct Watchers(BTreeMap<SocketAddr, (Message, Duration)>);

/// Longer than a route agent takes to restart.
const MEMORY: Duration = Duration::from_secs(15);

impl Watchers {
    pub fn handle_query(&mut self, from: SocketAddr, query: Message, now: Duration) {
        self.0.insert(from, (query, now));
    }

    /// A new answer to each node's last query.
    pub fn news(
        &mut self,
        reach: &Reach,
        draining: bool,
        now: Duration,
    ) -> Vec<(SocketAddr, Message)> {
        self.0.retain(|_, (_, asked)| now < *asked + MEMORY);
        let answer = |(node, (query, asked)): (&SocketAddr, &(Message, Duration))| {
            let clock = query.clock.wrapping_add(crate::path::micros(now.saturating_sub(*asked)));
            (*node, Message { clock, ..query.clone() }.answer(reach.clone(), draining))
        };
        self.0.iter().map(answer).collect()
    }

    /// Whether every node has asked, and so been answered, after `moment`, or has been silent for
    /// so long that it must be gone. A node whose agent is restarting goes on sending traffic here.
    pub fn all_know_of(&self, moment: Duration, now: Duration) -> bool {
        self.0.values().all(|(_, asked)| *asked > moment || now >= *asked + MEMORY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Kind, Path};

    const fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    fn ask(watchers: &mut Watchers, node: u8, second: u64) {
        let query = Path::default().probe(Kind::Query, seconds(second));
        watchers.handle_query(([252, 0, 0, node], 4804).into(), query, seconds(second));
    }

    #[test]
    fn a_drain_waits_for_a_restarting_agent_but_not_for_ever() {
        let mut watchers = Watchers::default();
        ask(&mut watchers, 1, 9);
        ask(&mut watchers, 2, 11);
        assert!(!watchers.all_know_of(seconds(10), seconds(12)));
        assert!(watchers.all_know_of(seconds(10), seconds(24)));
        ask(&mut watchers, 1, 13);
        assert!(watchers.all_know_of(seconds(10), seconds(13)));
    }

    #[test]
    fn news_goes_to_the_recent_nodes_and_leaves_their_round_trip_true() {
        let mut watchers = Watchers::default();
        ask(&mut watchers, 1, 0);
        ask(&mut watchers, 2, 19);
        let [(node, answer)] =
            <[_; 1]>::try_from(watchers.news(&[7].into(), true, seconds(20))).unwrap();
        let mut path = Path::default();
        path.handle_message(answer, seconds(20));
        assert_eq!((node.ip(), path.round_trip()), ([252, 0, 0, 2].into(), Some(Duration::ZERO)));
        assert!(path.is_draining() && path.reach() == Some(&[7].into()));
    }
}
