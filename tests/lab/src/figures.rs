//! What benchmarks print and read.

use std::{fmt, fs, time::Duration};

use anyhow::{Context, Result};

/// A median, and the samples between which the true one lies with at least 95 % confidence, whatever their
/// distribution. Fewer than six samples give their range, which is less sure.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub median: f64,
    pub low: f64,
    pub high: f64,
}

/// A process, by this machine's id for it.
#[derive(Clone, Copy, Debug)]
pub struct Usage(pub u32);

impl Estimate {
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted = Vec::from_iter(samples);
        sorted.sort_by(f64::total_cmp);
        let count = sorted.len();
        // The number of samples below the true median is binomial.
        let (mut skipped, mut term) = (0, 0.5_f64.powf(count as f64));
        let mut tail = term;
        loop {
            term *= (count - skipped) as f64 / (skipped + 1) as f64;
            tail += term;
            if tail > 0.025 {
                break;
            }
            skipped += 1;
        }
        let at = |rank: usize| sorted.get(rank).copied().unwrap_or(f64::NAN);
        let last = count.saturating_sub(1);
        Self {
            median: (at(last / 2) + at(count / 2)) / 2.0,
            low: at(skipped),
            high: at(last - skipped),
        }
    }

    /// Of the ratios within each round.
    pub fn of_ratios(these: &[f64], those: &[f64]) -> Self {
        Self::of(these.iter().zip(those).map(|(this, that)| this / that))
    }
}

/// Measures each of `N` contenders once a round, and lets each go first in turn.
pub fn interleave<const N: usize>(
    rounds: usize,
    mut measure: impl FnMut(usize) -> Result<f64>,
) -> Result<[Vec<f64>; N]> {
    let mut series = [const { Vec::new() }; N];
    for round in 0..rounds {
        for contender in (round..round + N).map(|turn| turn % N) {
            series[contender].push(measure(contender)?);
        }
    }
    Ok(series)
}

impl Usage {
    /// Of all its threads and the programs that it has run, so far.
    pub fn cpu(self) -> Result<Duration> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0))?;
        let times = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(4);
        // In hundredths of a second, on every Linux.
        Ok(Duration::from_millis(10 * times.map(str::parse::<u64>).sum::<Result<u64, _>>()?))
    }

    /// A figure of `/proc/PID/status`, such as `VmRSS` or `VmHWM`.
    pub fn mebibytes(self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0))?;
        let kibibytes =
            status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1));
        Ok(kibibytes.with_context(|| format!("the status has no {field}"))?.parse::<f64>()?
            / 1024.0)
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = f.precision().unwrap_or(2);
        write!(f, "{:.digits$} ({:.digits$} to {:.digits$})", self.median, self.low, self.high)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_has_the_ranks_of_the_sign_test() {
        for (count, expected) in [
            (1, "1.0 (1.0 to 1.0)"),
            (8, "4.5 (1.0 to 8.0)"),
            (9, "5.0 (2.0 to 8.0)"),
            (20, "10.5 (6.0 to 15.0)"),
        ] {
            assert_eq!(format!("{:.1}", Estimate::of((1..=count).rev().map(f64::from))), expected);
        }
    }
}
