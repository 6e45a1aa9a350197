//! What a config may ask of an endpoint besides its load: where it runs, and numbers of its choice.

use std::{net::IpAddr, sync::Arc, time::Instant};

use parking_lot::Mutex;

/// The Kubernetes node of an endpoint's pod. Endpoints from a file or a flag have none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Node {
    pub name: Option<String>,
    pub address: Option<IpAddr>,
}

/// A scraped number that only a config gives a meaning to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Measure {
    /// The busiest of the pod's GPUs, from 0 to 1.
    GpuUtilization,
    /// A custom metric, by its `attributeKey`.
    Custom(Arc<str>),
}

/// The latest value of each measure, with the time until which it holds. Each source of pages has
/// its own pace, so the values expire one by one.
#[derive(Debug, Default)]
pub struct Measures(Mutex<Vec<(Measure, f64, Instant)>>);

impl Measures {
    pub fn get(&self, wanted: &Measure, now: Instant) -> Option<f64> {
        let all = self.0.lock();
        let (_, value, stale_at) = all.iter().find(|(measure, ..)| measure == wanted)?;
        (now <= *stale_at).then_some(*value)
    }

    pub fn publish(&self, found: Vec<(Measure, f64)>, now: Instant, stale_at: Instant) {
        let mut all = self.0.lock();
        all.retain(|(old, _, until)| now <= *until && found.iter().all(|(new, _)| new != old));
        all.extend(found.into_iter().map(|(measure, value)| (measure, value, stale_at)));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn each_value_is_replaced_and_expires_by_itself() {
        let (measures, start) = (Measures::default(), Instant::now());
        let (at, heat) = (|s| start + Duration::from_secs(s), Measure::Custom("heat".into()));
        measures.publish(vec![(heat.clone(), 70.0), (Measure::GpuUtilization, 0.1)], at(0), at(2));
        measures.publish(vec![(Measure::GpuUtilization, 0.5)], at(1), at(9));
        let both = |now| [&heat, &Measure::GpuUtilization].map(|of| measures.get(of, now));
        assert_eq!([both(at(2)), both(at(3))], [[Some(70.0), Some(0.5)], [None, Some(0.5)]]);
        measures.publish(Vec::new(), at(10), at(20));
        assert!(measures.0.lock().is_empty());
    }
}
