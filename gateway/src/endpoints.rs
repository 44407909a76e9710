//! Chooses where to send each lane's packets. No I/O.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use tombolo_plan::gateway::Lane;

/// An endpoint for each lane, by its remote transit address.
pub type ByLane = BTreeMap<IpAddr, SocketAddr>;

pub struct Endpoints {
    /// Where each lane last worked. A peer behind NAT is known by this alone.
    proven: ByLane,
    attempts: BTreeMap<IpAddr, Attempt>,
}

struct Attempt {
    endpoint: SocketAddr,
    candidates: Vec<SocketAddr>,
    since: Instant,
}

/// Longer than the five seconds after which WireGuard repeats a handshake.
const TRIAL: Duration = Duration::from_secs(6);

impl Endpoints {
    pub fn new(proven: ByLane) -> Self {
        Self { proven, attempts: BTreeMap::new() }
    }

    /// A live lane keeps its endpoint. A silent one tries each in turn.
    pub fn choose(
        &mut self,
        lanes: &[Lane],
        is_live: impl Fn(&IpAddr) -> bool,
        now: Instant,
    ) -> ByLane {
        let mut before = std::mem::take(&mut self.attempts);
        for lane in lanes {
            let proven = self.proven.get(&lane.transit).copied();
            let unlisted = proven.filter(|proven| !lane.candidates.contains(proven));
            let all: Vec<SocketAddr> = lane.candidates.iter().copied().chain(unlisted).collect();
            let (endpoint, since) = match before.remove(&lane.transit) {
                None => (proven.or(all.first().copied()), now),
                Some(old) if is_live(&lane.transit) => (Some(old.endpoint), now),
                Some(old) if old.candidates != lane.candidates => (all.first().copied(), now),
                Some(old) if now < old.since + TRIAL => (Some(old.endpoint), old.since),
                Some(old) => {
                    let next = all.iter().skip_while(|other| **other != old.endpoint).nth(1);
                    (next.or(all.first()).copied(), now)
                }
            };
            if let Some(endpoint) = endpoint {
                let candidates = lane.candidates.clone();
                self.attempts.insert(lane.transit, Attempt { endpoint, candidates, since });
            }
        }
        self.proven.retain(|transit, _| lanes.iter().any(|lane| lane.transit == *transit));
        self.attempts.iter().map(|(lane, attempt)| (*lane, attempt.endpoint)).collect()
    }

    pub fn current(&self, lane: IpAddr) -> Option<SocketAddr> {
        self.attempts.get(&lane).map(|attempt| attempt.endpoint)
    }

    /// Notes the endpoints that work. If any is new, returns all that are worth keeping.
    pub fn learn(
        &mut self,
        working: impl Iterator<Item = (IpAddr, SocketAddr)>,
    ) -> Option<&ByLane> {
        let mut changed = false;
        for (lane, endpoint) in working {
            changed |= self.proven.insert(lane, endpoint) != Some(endpoint);
            self.attempts.entry(lane).and_modify(|attempt| attempt.endpoint = endpoint);
        }
        changed.then_some(&self.proven)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LANE: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(252, 2, 0, 1));

    fn at(port: u16) -> SocketAddr {
        ([192, 0, 2, 1], port).into()
    }

    /// The port chosen at each step: a time, the candidates' ports, and whether the lane is live.
    fn ports(endpoints: &mut Endpoints, steps: &[(u64, &[u16], bool)]) -> Vec<u16> {
        let start = Instant::now();
        let step = |&(second, candidates, live): &(u64, &[u16], bool)| {
            let lane = Lane {
                member: "west".into(),
                member_index: 2,
                slot: 0,
                node: "west-1".into(),
                transit: LANE,
                device: "tombolo-wg0".into(),
                public_key: String::new(),
                candidates: candidates.iter().copied().map(at).collect(),
                ranges: Vec::new(),
            };
            endpoints.choose(&[lane], |_| live, start + Duration::from_secs(second))[&LANE].port()
        };
        steps.iter().map(step).collect()
    }

    #[test]
    fn a_silent_lane_tries_each_candidate_and_a_live_one_stays() {
        let both = &[1, 2][..];
        let steps = [(0, false), (5, false), (6, false), (7, true), (60, true), (66, false)];
        let steps = steps.map(|(second, live)| (second, both, live));
        assert_eq!(ports(&mut Endpoints::new(ByLane::new()), &steps), [1, 1, 2, 2, 2, 1]);
    }

    #[test]
    fn new_candidates_are_tried_at_once() {
        let steps = [(0, &[1][..], false), (1, &[3][..], false)];
        assert_eq!(ports(&mut Endpoints::new(ByLane::new()), &steps), [1, 3]);
    }

    #[test]
    fn after_a_restart_an_endpoint_learned_by_roaming_comes_first_and_stays_in_turn() {
        let mut before = Endpoints::new(ByLane::new());
        let kept = before.learn([(LANE, at(9))].into_iter()).unwrap().clone();
        assert_eq!(before.learn([(LANE, at(9))].into_iter()), None);
        let steps = [0, 6, 12].map(|second| (second, &[1][..], false));
        assert_eq!(ports(&mut Endpoints::new(kept), &steps), [9, 1, 9]);
    }
}
