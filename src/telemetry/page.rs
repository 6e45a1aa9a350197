//! Collects series for one reading of `/metrics`, and encodes them as Prometheus text.

use std::{
    borrow::Cow,
    collections::{BTreeMap, btree_map::Entry},
    fmt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

pub use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, prometheus_text},
    metrics::MetricType,
    registry::Registry,
};

#[derive(Clone, Debug)]
pub enum Value {
    Counter(u64),
    Gauge(f64),
    Histogram { bounds: Cow<'static, [f64]>, counts: Vec<u64>, sum: f64 },
}

impl From<&AtomicU64> for Value {
    fn from(counter: &AtomicU64) -> Self {
        Self::Counter(counter.load(Relaxed))
    }
}

impl Value {
    fn add(&mut self, other: Self) {
        match (self, other) {
            (Self::Counter(total), Self::Counter(more)) => *total += more,
            (Self::Gauge(total), Self::Gauge(more)) => *total += more,
            (
                Self::Histogram { counts, sum, .. },
                Self::Histogram { counts: more, sum: more_sum, .. },
            ) => {
                counts.iter_mut().zip(more).for_each(|(count, more)| *count += more);
                *sum += more_sum;
            }
            (kept, other) => debug_assert!(false, "{kept:?} and {other:?} share a name"),
        }
    }

    fn kind(&self) -> MetricType {
        match self {
            Self::Counter(_) => MetricType::Counter,
            Self::Gauge(_) => MetricType::Gauge,
            Self::Histogram { .. } => MetricType::Histogram,
        }
    }

    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        match self {
            Self::Counter(count) => encoder.encode_counter::<NoLabelSet, _, u64>(count, None),
            Self::Gauge(value) => encoder.encode_gauge(value),
            Self::Histogram { bounds, counts, sum } => {
                let buckets: Vec<_> = bounds.iter().copied().zip(counts.iter().copied()).collect();
                encoder.encode_histogram::<NoLabelSet>(*sum, counts.iter().sum(), &buckets, None)
            }
        }
    }
}

/// The bytes that a label value takes on the page.
pub fn escaped_len(value: &str) -> usize {
    value.len() + value.bytes().filter(|byte| matches!(byte, b'"' | b'\\' | b'\n')).count()
}

#[derive(Debug)]
pub struct Family {
    help: String,
    series: BTreeMap<Vec<(&'static str, String)>, Value>,
}

impl Family {
    /// Adds a series. Values with equal labels are summed, which is how a view drops a label.
    pub fn add(&mut self, labels: &[(&'static str, &str)], value: impl Into<Option<Value>>) {
        let Some(value) = value.into() else { return };
        let mut labels: Vec<_> = labels.iter().map(|&(name, text)| (name, text.into())).collect();
        labels.sort();
        match self.series.entry(labels) {
            Entry::Vacant(entry) => _ = entry.insert(value),
            Entry::Occupied(mut entry) => entry.get_mut().add(value),
        }
    }

    /// Adds one counter for each value of a label.
    pub fn add_each<const N: usize>(
        &mut self,
        label: &'static str,
        values: [&str; N],
        counters: &[AtomicU64; N],
    ) {
        for (value, counter) in values.into_iter().zip(counters) {
            self.add(&[(label, value)], Value::from(counter));
        }
    }
}

#[derive(Debug, Default)]
pub struct Page(BTreeMap<String, Family>);

impl Page {
    /// Finds or creates a family. One that gets no series is left out of the text.
    pub fn family(&mut self, name: impl Into<String>, help: impl Into<String>) -> &mut Family {
        let empty = || Family { help: help.into(), series: BTreeMap::new() };
        self.0.entry(name.into()).or_insert_with(empty)
    }

    /// Adds the counts in `carried` to this page's series, and drops those that match none.
    pub fn carry(&mut self, carried: &mut Self) {
        for (name, Family { series, .. }) in &mut carried.0 {
            series.retain(|labels, value| {
                let live = self.0.get_mut(name).and_then(|family| family.series.get_mut(labels));
                let live = live.filter(|live| !matches!(live, Value::Gauge(_)));
                live.map(|live| live.add(value.clone())).is_some()
            });
        }
    }

    pub fn into_text(self) -> String {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(self));
        let mut text = String::new();
        prometheus_text::encode(&mut text, &registry).expect("writing to a String cannot fail");
        // Go prints whole numbers without a fraction. Only a value can end a line this way.
        text.replace(".0\n", "\n")
    }
}

impl Collector for Page {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (name, family) in &self.0 {
            let Some(first) = family.series.values().next() else { continue };
            // The encoder appends `_total` to counters itself.
            let name = name.strip_suffix("_total").unwrap_or(name);
            let mut encoder = encoder.encode_descriptor(name, &family.help, None, first.kind())?;
            for (labels, value) in &family.series {
                value.encode(encoder.encode_family(labels)?)?;
            }
        }
        Ok(())
    }
}
