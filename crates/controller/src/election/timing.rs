//! When a replica may claim the lease. It trusts its own steady clock, and nobody's time of day.

use std::time::Duration;

/// How long others must see the lease unchanged before they take it.
pub const LEASE: Duration = Duration::from_secs(15);
/// How long a leader acts after it began its last successful claim. The rest of [`LEASE`] is
/// margin for writes under way.
pub const TERM: Duration = Duration::from_secs(10);
pub const RETRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Observer {
    /// The last version seen, when it was first seen, and whether another replica held it.
    seen: Option<(String, Duration, bool)>,
}

impl Observer {
    /// `version` is absent when there is no lease.
    pub fn may_claim(
        &mut self,
        me: &str,
        holder: Option<&str>,
        version: Option<&str>,
        now: Duration,
    ) -> bool {
        let foreign = holder.is_some_and(|holder| !holder.is_empty() && holder != me);
        let version = version.unwrap_or_default();
        let (_, since, contested) = match self.seen.take() {
            Some(seen) if seen.0 == version => self.seen.insert(seen),
            // Whoever held a deleted lease may still be leading.
            Some((.., contested)) if version.is_empty() => {
                self.seen.insert((String::new(), now, contested))
            }
            _ => self.seen.insert((version.to_owned(), now, foreign)),
        };
        !*contested || now >= *since + LEASE
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    #[test]
    fn a_free_or_own_lease_is_taken_at_once_and_another_one_only_once_it_stands_still() {
        assert!(Observer::default().may_claim("a", None, None, seconds(0)));
        assert!(Observer::default().may_claim("a", None, Some("1"), seconds(0)));
        assert!(Observer::default().may_claim("a", Some("a"), Some("1"), seconds(0)));
        let mut a = Observer::default();
        let steps = [("1", 0), ("2", 14), ("2", 28), ("2", 29)];
        let claims =
            steps.map(|(version, at)| a.may_claim("a", Some("b"), Some(version), seconds(at)));
        assert_eq!(claims, [false, false, false, true]);
    }

    #[test]
    fn deleting_the_lease_does_not_make_a_second_leader() {
        let mut a = Observer::default();
        a.may_claim("a", Some("b"), Some("1"), seconds(0));
        assert!(!a.may_claim("a", None, None, seconds(2)));
        assert!(a.may_claim("a", None, None, seconds(17)));
    }

    #[derive(Default)]
    struct Replica {
        observer: Observer,
        /// A claim under way: the version read, and when the claim began.
        writing: Option<(u32, Duration)>,
        term_ends: Duration,
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// Each step lets time pass, then lets one replica read or finish its write.
        #[test]
        fn however_replicas_stall_two_never_lead_at_once(
            steps in prop::collection::vec((0usize..3, 0u64..6000), 0..300),
        ) {
            let names = ["a", "b", "c"];
            let mut replicas: [Replica; 3] = Default::default();
            let (mut holder, mut version, mut now) = (None, 1, Duration::ZERO);
            for (who, pause) in steps {
                now += Duration::from_millis(pause);
                let replica = &mut replicas[who];
                match replica.writing.take() {
                    Some((read, began)) if read == version => {
                        (holder, version, replica.term_ends) = (Some(names[who]), version + 1, began + TERM);
                    }
                    Some(_) => {}
                    None => {
                        let may = replica.observer.may_claim(names[who], holder, Some(&version.to_string()), now);
                        replica.writing = may.then_some((version, now));
                    }
                }
                prop_assert!(replicas.iter().filter(|replica| replica.term_ends > now).count() <= 1);
            }
        }
    }
}
