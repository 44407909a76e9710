//! The samples, and the table that sums them up.

use std::collections::BTreeMap;
use std::fmt;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contender {
    Engine,
    WireguardGo,
    /// wireguard-go once more.
    Control,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Metric {
    OneStream,
    FourStreams,
    OneStreamInFrames,
    FourStreamsInFrames,
    SmallPackets,
    RoundTrip,
    PeakMemory,
}

/// One sample a round, for each metric and contender.
#[derive(Default)]
pub struct Report(BTreeMap<Metric, BTreeMap<Contender, Vec<f64>>>);

impl Report {
    pub fn record(&mut self, metric: Metric, contender: Contender, value: f64) {
        self.0.entry(metric).or_default().entry(contender).or_default().push(value);
    }

    pub fn ratio(&self, metric: Metric, contender: Contender) -> f64 {
        median(self.ratios(metric, contender))
    }

    /// To wireguard-go, round by round.
    fn ratios(&self, metric: Metric, contender: Contender) -> Vec<f64> {
        let series = &self.0[&metric];
        series[&contender]
            .iter()
            .zip(&series[&Contender::WireguardGo])
            .map(|(ours, theirs)| ours / theirs)
            .collect()
    }

    fn ratio_and_range(&self, metric: Metric, contender: Contender) -> String {
        let ratios = self.ratios(metric, contender);
        let least = ratios.iter().copied().fold(f64::INFINITY, f64::min);
        let most = ratios.iter().copied().fold(0.0, f64::max);
        format!("{:.2} ({least:.2}-{most:.2})", median(ratios))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut row = |[name, engine, go, ratio, control]: [&str; 5]| {
            writeln!(formatter, "{name:<42} {engine:>8} {go:>13} {ratio:>19} {control:>19}")
        };
        row(["", "engine", "wireguard-go", "ratio (range)", "control (range)"])?;
        for (metric, series) in &self.0 {
            let [engine, go] = [Contender::Engine, Contender::WireguardGo]
                .map(|contender| format!("{:.2}", median(series[&contender].clone())));
            let [ratio, control] = [Contender::Engine, Contender::Control]
                .map(|contender| self.ratio_and_range(*metric, contender));
            row([&metric.to_string(), &engine, &go, &ratio, &control])?;
        }
        Ok(())
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Metric::OneStream => "1 TCP stream, whole GSO packets, Gbit/s",
            Metric::FourStreams => "4 TCP streams, whole GSO packets, Gbit/s",
            Metric::OneStreamInFrames => "1 TCP stream, 1500-byte frames, Gbit/s",
            Metric::FourStreamsInFrames => "4 TCP streams, 1500-byte frames, Gbit/s",
            Metric::SmallPackets => "64-byte UDP delivered, thousands a second",
            Metric::RoundTrip => "idle round trip, microseconds",
            Metric::PeakMemory => "peak resident memory, MiB",
        })
    }
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}
