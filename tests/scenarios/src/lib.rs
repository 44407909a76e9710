//! Tombolo in the lab, used as a person would use it. `scripts/image` must have run.

pub mod api;
pub mod dns;
pub mod flows;
pub mod kernel;
pub mod losses;
pub mod nat;
pub mod objects;
pub mod overlay;
pub mod planned;
mod set;
pub mod stage;
pub mod traffic;

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};
use tombolo_lab::figures::Estimate;

use anyhow::{Result, bail, ensure};

pub use self::set::{IMAGE, Set};

/// How long to wait for something that should take a few seconds, on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// A path in the repository.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// Waits until `check` passes.
pub fn eventually<T>(what: &str, check: impl FnMut() -> Result<T>) -> Result<T> {
    tombolo_lab::wait_for(what, PATIENCE, check)
}

pub fn contains(text: &str, expected: &str) -> Result<()> {
    ensure!(text.contains(expected), "expected {expected:?} in:\n{text}");
    Ok(())
}

pub fn equal<T: PartialEq<U> + std::fmt::Debug, U: std::fmt::Debug>(
    actual: T,
    expected: U,
) -> Result<()> {
    ensure!(actual == expected, "expected {expected:?}, but got {actual:?}");
    Ok(())
}

/// Passes if `result` is an error that says `expected`.
pub fn refused<T: std::fmt::Debug>(result: Result<T>, expected: &str) -> Result<()> {
    match result {
        Ok(value) => bail!("expected a failure with {expected:?}, but got {value:?}"),
        Err(error) => contains(&format!("{error:#}"), expected),
    }
}

/// Polls without the pauses that would be part of the figure.
pub fn time_until(started: Instant, check: impl Fn() -> Result<()>) -> Result<Duration> {
    while let Err(error) = check() {
        ensure!(started.elapsed() < PATIENCE, error);
    }
    Ok(started.elapsed())
}

/// A benchmark's argument, if it has one.
pub fn trials(default: usize) -> usize {
    std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(default)
}

/// Prints the median and the worst of `samples`, and says whether they are within these limits.
pub fn report(what: &str, samples: &[Duration], limit_millis: [u64; 2]) -> bool {
    let figures = [0.5, 1.0].map(|fraction| percentile(samples, fraction));
    let (median, worst) =
        (Estimate::of(samples.iter().map(|time| time.as_secs_f64() * 1e3)), figures[1].as_millis());
    println!(
        "{what}: median {median:.0} ms, worst {worst} ms of {} (targets: {limit_millis:?} ms)",
        samples.len()
    );
    figures
        .into_iter()
        .zip(limit_millis)
        .all(|(figure, limit)| figure <= Duration::from_millis(limit))
}

/// The value at `fraction` of the way through `samples`, once they are sorted.
pub fn percentile(samples: &[Duration], fraction: f64) -> Duration {
    let mut sorted = samples.to_vec();
    sorted.sort();
    let rank = (fraction * sorted.len() as f64).ceil() as usize;
    sorted.get(rank.saturating_sub(1)).copied().unwrap_or_default()
}
