//! Prometheus metrics. Each is a static, which is registered when it first gets a value.

use std::sync::OnceLock;

use prometheus::{
    Opts, TextEncoder,
    core::{AtomicF64, GenericCounterVec, GenericGaugeVec},
};

/// A label's values must be bounded: members, slots and fixed words, never what a peer writes.
pub struct Metric<Series> {
    name: &'static str,
    help: &'static str,
    labels: &'static [&'static str],
    series: OnceLock<Option<Series>>,
}

pub type Gauges = Metric<GenericGaugeVec<AtomicF64>>;
pub type Counters = Metric<GenericCounterVec<AtomicF64>>;

impl<Series: prometheus::core::Collector + Clone + 'static> Metric<Series> {
    /// `name` is without the prefix `tombolo_`.
    pub const fn new(
        name: &'static str,
        help: &'static str,
        labels: &'static [&'static str],
    ) -> Self {
        Self { name, help, labels, series: OnceLock::new() }
    }

    fn series(&self, new: fn(Opts, &[&str]) -> prometheus::Result<Series>) -> Option<&Series> {
        let register = || {
            let series = new(Opts::new(self.name, self.help).namespace("tombolo"), self.labels)?;
            prometheus::register(Box::new(series.clone())).map(|()| series)
        };
        self.series
            .get_or_init(|| {
                register().inspect_err(|error| tracing::error!("{}: {error}", self.name)).ok()
            })
            .as_ref()
    }
}

impl Gauges {
    /// For one without labels.
    pub fn set(&self, value: f64) {
        self.replace::<0, &str>([([], value)]);
    }

    /// Series that are not among `samples` end.
    pub fn replace<const N: usize, Label: AsRef<str> + std::fmt::Debug>(
        &self,
        samples: impl IntoIterator<Item = ([Label; N], f64)>,
    ) {
        let Some(series) = self.series(GenericGaugeVec::new) else { return };
        series.reset();
        samples
            .into_iter()
            .for_each(|(labels, value)| series.with_label_values(&labels).set(value));
    }
}

impl Counters {
    pub fn add<const N: usize>(&self, labels: [&str; N], count: f64) {
        if let Some(series) = self.series(GenericCounterVec::new) {
            series.with_label_values(&labels).inc_by(count);
        }
    }

    /// For counts that the kernel keeps.
    pub fn replace<const N: usize>(&self, samples: impl IntoIterator<Item = ([String; N], f64)>) {
        self.series(GenericCounterVec::new).into_iter().for_each(GenericCounterVec::reset);
        samples
            .into_iter()
            .for_each(|(labels, count)| self.add(labels.each_ref().map(String::as_str), count));
    }
}

pub(crate) fn render() -> String {
    TextEncoder::new().encode_to_string(&prometheus::gather()).unwrap_or_default()
}
