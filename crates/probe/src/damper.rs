//! Holds back a path that keeps failing.

use std::time::Duration;

/// The second failure earns a hold of two seconds, and each later one doubles it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Damper {
    failures: u32,
    up_since: Option<Duration>,
}

/// A path that works for this long, and for twice the longest hold, has a clean record.
const FORGIVEN_AFTER: Duration = Duration::from_secs(60);

impl Damper {
    pub fn rise(&mut self, now: Duration) {
        self.up_since = Some(now);
    }

    /// A failure that was announced, or that came during the hold, cost no traffic.
    pub fn fall(&mut self, announced: bool, longest_hold: Duration, now: Duration) {
        let was_trusted = !self.holds(longest_hold, now);
        let Some(since) = self.up_since.take() else { return };
        if now >= since + FORGIVEN_AFTER.max(2 * longest_hold) {
            self.failures = 0;
        }
        self.failures = self.failures.saturating_add((was_trusted && !announced).into());
    }

    pub fn holds(&self, longest_hold: Duration, now: Duration) -> bool {
        let hold = match self.failures {
            0 | 1 => Duration::ZERO,
            failures => Duration::from_secs(1 << (failures - 1).min(16)).min(longest_hold),
        };
        self.up_since.is_some_and(|since| now < since + hold)
    }
}
