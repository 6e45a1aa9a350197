//! Finds the endpoint attributes on a page: custom metrics, and DCGM's GPU utilization.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Extraction, MetricSpec,
    exposition::{Sample, sample_lines},
};
use crate::core::pool::{Endpoint, Measure};

const GPU_UTILIZATION: &str = "DCGM_FI_DEV_GPU_UTIL";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CustomMetric {
    pub key: Arc<str>,
    pub spec: MetricSpec,
    /// Whether a page may lack it with no complaint.
    pub is_optional: bool,
}

impl Extraction {
    /// The metrics that attributes come from.
    pub fn measured_names(&self) -> impl Iterator<Item = String> {
        let custom = self.custom_metrics().map(|metric| metric.spec.name());
        custom.chain(self.reads_gpu.then_some(GPU_UTILIZATION)).map(String::from)
    }

    pub fn custom_metrics(&self) -> impl Iterator<Item = &CustomMetric> {
        self.engines.iter().flat_map(|(_, engine)| &engine.custom_metrics)
    }

    /// Publishes the attributes on `page`, which hold for `lifetime`. Returns the name of a metric
    /// that should have been there and is not.
    pub fn measure(&self, page: &str, endpoint: &Endpoint, lifetime: Duration) -> Option<&str> {
        if !self.reads_gpu && self.custom_metrics().next().is_none() {
            return None;
        }
        let (mut found, mut lacking) = (Vec::new(), None);
        let engine = self.engine_of(&endpoint.labels.load());
        for metric in engine.iter().flat_map(|engine| &engine.custom_metrics) {
            match latest(page, &metric.spec) {
                Some(value) => found.push((Measure::Custom(Arc::clone(&metric.key)), value)),
                None if metric.is_optional => {}
                None => lacking = Some(metric.spec.name()),
            }
        }
        match self.reads_gpu.then(|| gpu_utilization(page, endpoint.target.pod())) {
            Some(Some(share)) => found.push((Measure::GpuUtilization, share)),
            Some(None) => lacking = Some(GPU_UTILIZATION),
            None => {}
        }
        let now = Instant::now();
        endpoint.measures.publish(found, now, now + lifetime);
        lacking
    }
}

/// The value of the matching series with the latest timestamp, or of the first if they have none.
fn latest(page: &str, spec: &MetricSpec) -> Option<f64> {
    let named = sample_lines(page).filter(|(name, _)| spec.is_named(name));
    let samples = named.filter_map(|(_, rest)| Sample::parse(rest));
    let timestamp = |rest: &str| rest.split_whitespace().next()?.parse::<i64>().ok();
    let matching = samples.filter(|(sample, _)| spec.selects(sample));
    let (sample, _) = matching.min_by_key(|&(_, rest)| std::cmp::Reverse(timestamp(rest)))?;
    sample.value.is_finite().then_some(sample.value)
}

/// An exporter on a node labels each GPU with its pod; one beside the server need not.
fn gpu_utilization(page: &str, pod: &str) -> Option<f64> {
    let named = sample_lines(page).filter(|&(name, _)| name == GPU_UTILIZATION);
    let samples = named.filter_map(|(_, rest)| Some(Sample::parse(rest)?.0));
    let own = samples.filter(|sample| sample.labels().all(|(k, value)| k != "pod" || value == pod));
    // DCGM reports a value that it could not read as a very large number.
    let percents = own.map(|sample| sample.value).filter(|value| (0.0..=100.0).contains(value));
    Some(percents.reduce(f64::max)? / 100.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sources::scrape::CustomEngine;
    use crate::testing::pool_of;

    fn spec(text: &str) -> MetricSpec {
        MetricSpec::parse(text).flatten().unwrap()
    }

    #[test]
    fn a_custom_metric_is_its_latest_matching_series() {
        let page = "heat{gpu=\"0\"} -1.5\nheat{gpu=\"1\"} 2\nheater 9\nbad NaN\nbig +Inf\n\
                    timed 1 100\ntimed{a=\"b\"} 2 300\ntimed{a=\"c\"} 3 200";
        let specs = ["heat", "heat{gpu=1}", "heat{gpu=2}", "bad", "big", "timed"];
        let expected = [Some(-1.5), Some(2.0), None, None, None, Some(2.0)];
        assert_eq!(specs.map(|text| latest(page, &spec(text))), expected);
    }

    #[test]
    fn a_pod_is_as_busy_as_its_busiest_gpu() {
        let page = |series: &[(&str, &str)]| -> String {
            series
                .iter()
                .map(|(labels, value)| format!("{GPU_UTILIZATION}{{{labels}}} {value}\n"))
                .collect()
        };
        let (a, b, idle) = (r#"gpu="0",pod="a""#, r#"pod="b""#, r#"pod="""#);
        let node = page(&[(a, "20"), (b, "90"), (a, "55"), (idle, "99"), (a, "2147483632")]);
        let shares = ["a", "b", "c"].map(|pod| gpu_utilization(&node, pod));
        assert_eq!(shares, [Some(0.55), Some(0.9), None]);
        assert_eq!(gpu_utilization(&page(&[(r#"gpu="0""#, "30"), ("", "NaN")]), "c"), Some(0.3));
    }

    #[test]
    fn an_endpoint_gets_the_custom_metrics_of_its_engine() {
        let engine = |name: &str, is_optional| {
            let metric = CustomMetric { key: "load".into(), spec: spec(name), is_optional };
            (name.to_owned(), CustomEngine { custom_metrics: vec![metric], ..Default::default() })
        };
        let engines = vec![
            engine("vllm", false),
            engine("mine", false),
            engine("shy", true),
            engine("gone", false),
        ];
        let extraction = Extraction { engines, ..Default::default() };
        for (label, value, lacking) in [
            ("", Some(1.0), None),
            ("mine", Some(2.0), None),
            ("unheard-of", Some(1.0), None),
            ("sglang", None, None),
            ("shy", None, None),
            ("gone", None, Some("gone")),
        ] {
            let (endpoint, before) = (Arc::clone(&pool_of(1).members()[0]), Instant::now());
            endpoint.labels.store(Arc::new([("llm-d.ai/engine-type".into(), label.into())].into()));
            assert_eq!(extraction.measure("vllm 1\nmine 2", &endpoint, Duration::ZERO), lacking);
            assert_eq!(
                endpoint.measures.get(&Measure::Custom("load".into()), before),
                value,
                "{label}"
            );
        }
    }
}
