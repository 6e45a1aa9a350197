//! Latency forecasts, beside what became of them.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use super::{
    histogram::{Histogram, bounds},
    requests::{Labels, OVERFLOW},
};
use crate::core::{
    latency::Measure,
    scheduler::{PredictorSpec, Timing},
};

/// Later sets of a producer, a model and a target model have both models' labels set to `other`.
const MAX_LABEL_SETS: usize = 32;

#[rustfmt::skip]
const PER_TOKEN: &[f64] = &[
    0.0005, 0.00205, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.125, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6,
    0.8, 1., 1.5, 2., 3., 4.5, 6., 12., 18., 24., 30., 36., 48., 60., 90., 120., 180., 270., 360.,
];
const PREDICTING: &[f64] =
    &[0.0001, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1., 2., 5.];
const ERROR: &[f64] = &[0.025, 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 1., 2., 5.];

/// The time to first token, or the time per token.
#[derive(Debug)]
pub struct MeasureSeries {
    pub predicted: Histogram,
    /// The latest request's forecast and what was observed.
    pub latest: Option<(f64, f64)>,
    /// Whether the latest request with an objective missed it.
    pub has_missed: Option<bool>,
    pub misses: u64,
}

#[derive(Debug)]
pub struct PredictionSeries {
    pub measures: [MeasureSeries; 2],
    pub predicting: Histogram,
    pub latest_predicting: Option<f64>,
    /// In the order of [`Measure::ALL`].
    pub errors: [Histogram; 3],
}

impl Default for PredictionSeries {
    fn default() -> Self {
        let measures = [bounds::LATENCY, PER_TOKEN].map(Histogram::new).map(|predicted| {
            MeasureSeries { predicted, latest: None, has_missed: None, misses: 0 }
        });
        let (predicting, errors) = (Histogram::new(PREDICTING), [ERROR; 3].map(Histogram::new));
        Self { measures, predicting, latest_predicting: None, errors }
    }
}

#[derive(Debug, Default)]
pub struct PredictionMetrics {
    /// By producer, model and target model.
    pub series: Mutex<BTreeMap<[Arc<str>; 3], PredictionSeries>>,
}

impl PredictionMetrics {
    /// Records a request that has ended. One with no reply takes no label set.
    pub fn record(&self, producer: &PredictorSpec, labels: &Labels, timing: &Timing) {
        if Measure::ALL.iter().all(|&measure| timing.observed(measure).is_none()) {
            return;
        }
        let mut all = self.series.lock();
        let mut key = [&producer.info.name, &labels.model, &labels.target_model].map(Arc::clone);
        if all.len() >= MAX_LABEL_SETS && !all.contains_key(&key) {
            key[1..].fill(OVERFLOW.into());
        }
        let series = all.entry(key).or_default();
        if producer.predicts {
            series.predicting.observe_time(timing.predicted_in);
            series.latest_predicting = Some(timing.predicted_in.as_secs_f64());
        }
        for (measure, errors) in Measure::ALL.into_iter().zip(&series.errors) {
            timing.error(measure).into_iter().for_each(|error| errors.observe(error));
        }
        let wait = (producer.wait_measure(), timing.objectives.first_token);
        let pace =
            producer.is_streaming.then_some((Measure::PerToken, timing.objectives.per_token));
        for ((measure, objective), series) in
            [wait].into_iter().chain(pace).zip(&mut series.measures)
        {
            let Some(observed) = timing.observed(measure) else { continue };
            series.predicted.observe(timing.forecast.of(measure));
            series.latest = Some((timing.forecast.of(measure), observed));
            if let Some(has_missed) = objective.map(|time| observed > time.as_secs_f64()) {
                series.has_missed = Some(has_missed);
                series.misses += u64::from(has_missed);
            }
        }
    }
}
