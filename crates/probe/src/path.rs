//! One end of one probed path.

use std::time::Duration;

use crate::{Kind, Message, Reach};

/// How often [`Path::handle_tick`] is called.
pub const TICK: Duration = Duration::from_millis(100);

/// Silence is counted in ticks, not in time, so that a stalled process does not blame its paths.
const SILENT_TICKS_TO_DIE: u32 = 4;

/// A longer one comes from clock drift, or from an echo of an earlier process's clock.
const PLAUSIBLE_ROUND_TRIP: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// Nothing was ever heard.
    Unheard,
    /// Each end hears the other.
    Up,
    /// The other end is heard, and says that it does not hear this one.
    OneWay,
    /// It was heard once, and is silent now.
    Down,
}

/// Times are durations since any fixed moment.
#[derive(Clone, Debug, Default)]
pub struct Path {
    last: Option<(Message, Duration)>,
    silent_ticks: u32,
    round_trip: Option<Duration>,
}

impl Path {
    /// Returns the probe to send.
    pub fn handle_tick(&mut self, kind: Kind, now: Duration) -> Message {
        self.silent_ticks = self.silent_ticks.saturating_add(1);
        self.probe(kind, now)
    }

    /// A probe out of turn, for news that should not wait for the next tick.
    pub fn probe(&self, kind: Kind, now: Duration) -> Message {
        let echo = self.last.as_ref().filter(|_| self.hears()).map(|(message, heard_at)| {
            message.clock.wrapping_add(micros(now.saturating_sub(*heard_at)))
        });
        Message { kind, clock: micros(now), echo, draining: false, reach: Reach::new() }
    }

    pub fn handle_message(&mut self, message: Message, now: Duration) {
        let sample = message.echo.map(|echo| micros(now).wrapping_sub(echo));
        let sample = sample.map(|micros| Duration::from_micros(micros.into()));
        if let Some(sample) = sample.filter(|sample| *sample < PLAUSIBLE_ROUND_TRIP) {
            self.round_trip = Some(self.round_trip.map_or(sample, |mean| (mean * 7 + sample) / 8));
        }
        self.last = Some((message, now));
        self.silent_ticks = 0;
    }

    pub fn health(&self) -> Health {
        match &self.last {
            None => Health::Unheard,
            Some(_) if !self.hears() => Health::Down,
            Some((message, _)) if message.echo.is_none() => Health::OneWay,
            Some(_) => Health::Up,
        }
    }

    pub fn is_draining(&self) -> bool {
        self.last.as_ref().is_some_and(|(message, _)| message.draining)
    }

    /// Whether there has been time to tell how the path is.
    pub fn is_known(&self) -> bool {
        self.last.is_some() || !self.hears()
    }

    /// A smoothed round trip, while the path is up.
    pub fn round_trip(&self) -> Option<Duration> {
        self.round_trip.filter(|_| self.health() == Health::Up)
    }

    /// What the other end says that it reaches, while the path is up.
    pub fn reach(&self) -> Option<&Reach> {
        let (message, _) = self.last.as_ref().filter(|_| self.health() == Health::Up)?;
        Some(&message.reach)
    }

    fn hears(&self) -> bool {
        self.silent_ticks <= SILENT_TICKS_TO_DIE
    }
}

pub(crate) fn micros(time: Duration) -> u32 {
    // Only differences matter, so the high bits can go.
    time.as_micros() as u32
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const DELAY: Duration = Duration::from_millis(7);

    /// Two ends, half a tick apart, whose clocks differ and wrap during a test.
    struct Pair {
        ends: [Path; 2],
        clocks: [Duration; 2],
    }

    impl Pair {
        fn new() -> Self {
            let nearly_wrapped = Duration::from_micros(u64::from(u32::MAX) - 250_000);
            Self { ends: Default::default(), clocks: [nearly_wrapped, Duration::from_secs(5)] }
        }

        fn run(&mut self, ticks: usize, delivers: [bool; 2]) -> [Health; 2] {
            for from in (0..2).cycle().take(2 * ticks) {
                let probe = self.ends[from].handle_tick(Kind::Lane, self.clocks[from]);
                if delivers[from] {
                    self.ends[1 - from].handle_message(probe, self.clocks[1 - from] + DELAY);
                }
                self.clocks = self.clocks.map(|clock| clock + TICK / 2);
            }
            self.ends.each_ref().map(Path::health)
        }
    }

    #[test]
    fn a_working_path_is_up_at_both_ends_with_its_true_round_trip() {
        let mut pair = Pair::new();
        assert_eq!(pair.run(9, [false; 2]), [Health::Unheard; 2]);
        assert_eq!(pair.run(2, [true; 2]), [Health::Up; 2]);
        let mut pair = Pair::new();
        pair.run(9, [true; 2]);
        assert_eq!(pair.ends.each_ref().map(Path::round_trip), [Some(2 * DELAY); 2]);
    }

    #[test]
    fn three_lost_probes_are_forgiven_and_five_are_not() {
        let mut pair = Pair::new();
        pair.run(2, [true; 2]);
        assert_eq!(pair.run(3, [false; 2]), [Health::Up; 2]);
        assert_eq!(pair.run(2, [false; 2]), [Health::Down; 2]);
        assert_eq!(pair.ends[0].round_trip(), None);
    }

    #[test]
    fn an_echo_of_an_earlier_process_does_not_spoil_the_round_trip() {
        let mut path = Path::default();
        let echo = |echo| Message {
            kind: Kind::Lane,
            clock: 0,
            echo,
            draining: false,
            reach: Reach::new(),
        };
        path.handle_message(echo(Some(4_000_000_000)), Duration::from_millis(50));
        path.handle_tick(Kind::Lane, Duration::from_millis(100));
        path.handle_message(echo(Some(100_000)), Duration::from_millis(103));
        assert_eq!(path.round_trip(), Some(Duration::from_millis(3)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn after_any_history_both_ends_settle_on_the_truth(history: Vec<[bool; 2]>, now: [bool; 2]) {
            let mut pair = Pair::new();
            pair.run(2, [true; 2]);
            for delivers in history {
                pair.run(1, delivers);
            }
            let expected = [0, 1].map(|end| match (now[1 - end], now[end]) {
                (false, _) => Health::Down,
                (true, false) => Health::OneWay,
                (true, true) => Health::Up,
            });
            prop_assert_eq!(pair.run(6, now), expected);
        }
    }
}
