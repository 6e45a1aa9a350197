//! The latency predictor's families.

use super::alpha;
use crate::config::LATENCY_PRODUCER;
use crate::core::latency::Measure;
use crate::telemetry::{Metrics, Page, Value};

pub(super) fn write(page: &mut Page, shows_upstream: bool, metrics: &Metrics) {
    for ([producer, model, target_model], series) in metrics.predictions.series.lock().iter() {
        let labels = [
            ("plugin_name", &**producer),
            ("plugin_type", LATENCY_PRODUCER),
            ("model_name", model),
            ("target_model_name", target_model),
        ];
        let with_type = |name| [&labels[..], &[("type", name)]].concat();
        for (measure, errors) in Measure::ALL.into_iter().zip(&series.errors) {
            let help = "Each prediction's error, as a share of the time that was observed.";
            page.family("usher_latency_prediction_error_ratio", help)
                .add(&with_type(measure.name()), errors.value());
        }

        let names = [Measure::FirstToken, Measure::PerToken].map(Measure::name);
        for (name, measure) in names.into_iter().zip(&series.measures).filter(|_| shows_upstream) {
            let mut add = |suffix: &str, help, labels: &[_], value| {
                alpha(page, "llm_d_epp", suffix, help).add(labels, value)
            };
            let suffix = format!("request_predicted_{name}_seconds");
            add(
                &suffix,
                "Seconds that were predicted for the chosen endpoint.",
                &labels,
                measure.predicted.value(),
            );
            let suffix = format!("request_{name}_prediction_duration_seconds");
            add(
                &suffix,
                "Seconds to predict for every candidate.",
                &labels,
                series.predicting.value(),
            );
            let misses = (measure.misses > 0).then_some(Value::Counter(measure.misses));
            add(
                "request_slo_violation_total",
                "Requests that missed a latency objective.",
                &with_type(name),
                misses,
            );
            for (kind, value) in [
                (name.to_owned(), measure.latest.map(|(_, observed)| observed)),
                (format!("predicted_{name}"), measure.latest.map(|(predicted, _)| predicted)),
                (format!("{name}_prediction_duration"), series.latest_predicting),
                (format!("{name}_slo_violation"), measure.has_missed.map(f64::from)),
            ] {
                let labels = [&labels[..], &[("type", &*kind)]].concat();
                alpha(
                    page,
                    "llm_d_epp",
                    "inference_request_metric",
                    "The latest request's predicted and observed latencies.",
                )
                .add(&labels, value.map(Value::Gauge));
            }
        }
    }
}
