//! Paces the edits, so that a fight with another controller stays quiet, and notices one. No I/O.

use std::time::Duration;

use tokio::time::Instant;

#[derive(Default)]
pub struct Backoff {
    /// An edit is needed, and has to wait.
    pub is_holding_back: bool,
    /// Why the edit that is still needed was refused.
    pub failure: Option<String>,
    attempts: u32,
    last_attempt: Option<Instant>,
    edits: Vec<Instant>,
}

const LONGEST_PAUSE: Duration = Duration::from_secs(256);
/// A GitOps tool may revert only every half hour.
const MEMORY: Duration = Duration::from_hours(4);
const PEACE: Duration = Duration::from_hours(1);

impl Backoff {
    pub fn allows_attempt(&mut self, is_needed: bool, now: Instant) -> bool {
        let since = self.last_attempt.map_or(Duration::MAX, |last| now - last);
        if since > 2 * LONGEST_PAUSE {
            self.attempts = 0;
        }
        let is_due = since >= Duration::from_secs(1 << self.attempts.min(16)).min(LONGEST_PAUSE);
        self.is_holding_back = is_needed && !is_due;
        self.failure.take_if(|_| !is_needed);
        is_needed && is_due
    }

    pub fn note(&mut self, outcome: Result<(), String>, now: Instant) {
        (self.attempts, self.last_attempt) = (self.attempts + 1, Some(now));
        self.edits.retain(|edit| now - *edit < MEMORY);
        self.edits.extend(outcome.is_ok().then_some(now));
        self.failure = outcome.err();
    }

    pub fn last_edit(&self) -> Option<Instant> {
        self.edits.last().copied()
    }

    pub fn is_fighting(&self, now: Instant) -> bool {
        self.edits.len() > 3 && self.last_edit().is_some_and(|last| now - last < PEACE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds, of those at which an edit is needed, at which one is tried.
    fn attempts(
        backoff: &mut Backoff,
        start: Instant,
        needed: impl Iterator<Item = u64>,
        outcome: Result<(), String>,
    ) -> Vec<u64> {
        let tried = |second: &u64| {
            let now = start + Duration::from_secs(*second);
            backoff.allows_attempt(true, now).then(|| backoff.note(outcome.clone(), now)).is_some()
        };
        needed.filter(tried).collect()
    }

    #[test]
    fn refused_edits_come_ever_more_slowly_and_are_no_fight() {
        let (mut backoff, start) = (Backoff::default(), Instant::now());
        let tried = attempts(&mut backoff, start, 0..800, Err("denied".into()));
        assert_eq!(tried, [0, 2, 6, 14, 30, 62, 126, 254, 510, 766]);
        assert!(
            backoff.failure.is_some() && !backoff.is_fighting(start + Duration::from_secs(800))
        );
    }

    #[test]
    fn slow_reverts_are_cured_at_once_and_are_a_fight_until_they_stop() {
        let (mut backoff, start) = (Backoff::default(), Instant::now());
        let reverts = [0, 1800, 3600, 5400];
        assert_eq!(attempts(&mut backoff, start, reverts.into_iter(), Ok(())), reverts);
        assert_eq!(
            [7000, 9100].map(|s| backoff.is_fighting(start + Duration::from_secs(s))),
            [true, false]
        );
    }
}
