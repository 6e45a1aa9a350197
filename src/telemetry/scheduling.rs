//! Metrics of the scheduler, its plugins and its prefix indexes.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;

use super::{
    OVERFLOW,
    histogram::{Histogram, bounds},
    page::escaped_len,
};
use crate::core::{
    payload::{BYTES_PER_TOKEN, Modalities},
    pool::Endpoint,
    scheduler::{Assignment, PluginInfo, Policy, Stage},
};

/// The room on the page for picks by endpoint and model, whose number is the product of the two.
const PICK_ROOM_BYTES: usize = 512 << 10;
/// The models that an endpoint shows even when that room is full, as it is in a large pool.
const MIN_MODELS_PER_ENDPOINT: usize = 4;

/// A plugin's extension point, name and type.
type StepKey = (&'static str, Arc<str>, &'static str);

#[derive(Debug)]
pub struct Hits {
    pub ratio: Histogram,
    pub bytes: Histogram,
}

/// An index's name, the role of the endpoint that prefills, and the prompt's modalities.
type PredictionKey = (Arc<str>, &'static str, Modalities);

/// Histograms of prompt tokens, and of the cached tokens that one index predicts.
#[derive(Debug)]
pub struct Predictions {
    pub prompt: Histogram,
    pub picked: Histogram,
    pub best_ranked: Histogram,
    pub best_available: Histogram,
    pub media: Histogram,
    pub picked_media: Histogram,
}

impl Default for Predictions {
    fn default() -> Self {
        let [prompt, picked, best_ranked, best_available, media, picked_media] =
            [bounds::TOKENS; 6].map(Histogram::new);
        Self { prompt, picked, best_ranked, best_available, media, picked_media }
    }
}

#[derive(Debug)]
pub struct SchedulingMetrics {
    pub duration: Histogram,
    pub steps: Mutex<BTreeMap<StepKey, Histogram>>,
    /// Prefix hits by index name.
    pub hits: Mutex<BTreeMap<Arc<str>, Hits>>,
    pub predictions: Mutex<BTreeMap<PredictionKey, Predictions>>,
    /// Failed picks by target model.
    pub failures: Mutex<BTreeMap<Arc<str>, u64>>,
    /// Disaggregation decisions by target model and decision type.
    pub splits: Mutex<BTreeMap<(Arc<str>, &'static str), u64>>,
    pub pick_room_bytes: usize,
    pick_bytes: AtomicUsize,
}

impl Default for SchedulingMetrics {
    fn default() -> Self {
        Self {
            duration: Histogram::new(bounds::SCHEDULING),
            predictions: Mutex::default(),
            steps: Mutex::default(),
            hits: Mutex::default(),
            failures: Mutex::default(),
            splits: Mutex::default(),
            pick_room_bytes: PICK_ROOM_BYTES,
            pick_bytes: AtomicUsize::new(0),
        }
    }
}

impl SchedulingMetrics {
    pub fn record_step(&self, point: &'static str, step: &PluginInfo, took: Duration) {
        let mut steps = self.steps.lock();
        let entry = steps.entry((point, Arc::clone(&step.name), step.kind));
        entry.or_insert_with(|| Histogram::new(bounds::FAST)).observe_time(took);
    }

    pub fn record(&self, target_model: &Arc<str>, assignment: Option<&Assignment>, took: Duration) {
        self.duration.observe_time(took);
        let Some(assignment @ Assignment { endpoint, features, matched, helpers, .. }) = assignment
        else {
            *self.failures.lock().entry(Arc::clone(target_model)).or_default() += 1;
            return;
        };
        self.count_pick(endpoint, target_model);
        helpers.iter().for_each(|helper| _ = helper.endpoint.helper_picks.fetch_add(1, Relaxed));
        if features.has_body && !features.policy.handler.helper_stages.is_empty() {
            let has = |stage| helpers.iter().any(|helper| helper.stage == stage);
            let decision = match (has(Stage::Encode), has(Stage::Prefill)) {
                (false, false) => "decode-only",
                (false, true) => "prefill-decode",
                (true, false) => "encode-decode",
                (true, true) => "encode-prefill-decode",
            };
            *self.splits.lock().entry((Arc::clone(target_model), decision)).or_default() += 1;
        }
        let indexes = features.policy.indexes.iter().zip(&features.chains).zip(matched);
        for ((index, chain), &matched) in indexes.filter(|((_, chain), _)| chain.units() > 0) {
            let mut all = self.hits.lock();
            let hits = all.entry(Arc::clone(&index.name)).or_insert_with(|| Hits {
                ratio: Histogram::new(bounds::RATIO),
                bytes: Histogram::new(bounds::HIT_BYTES),
            });
            hits.ratio.observe(matched as f64 / chain.units() as f64);
            hits.bytes.observe((matched * chain.unit_tokens() as usize * BYTES_PER_TOKEN) as f64);
        }
        if features.prompt_tokens > 0 {
            self.record_predictions(assignment);
        }
    }

    fn count_pick(&self, endpoint: &Endpoint, target_model: &Arc<str>) {
        let mut picks = endpoint.picks.lock();
        if let Some(count) = picks.get_mut(target_model) {
            return *count += 1;
        }
        if picks.len() < MIN_MODELS_PER_ENDPOINT
            || self.pick_bytes.load(Relaxed) < self.pick_room_bytes
        {
            self.pick_bytes.fetch_add(pick_bytes(target_model), Relaxed);
            picks.insert(Arc::clone(target_model), 1);
        } else {
            *picks.entry(OVERFLOW.into()).or_default() += 1;
        }
    }

    /// Drops the series of the target models that are `gone`, and recounts the room that is taken.
    pub fn forget_models(&self, gone: &HashSet<&Arc<str>>, members: &[Arc<Endpoint>]) {
        self.failures.lock().retain(|model, _| !gone.contains(model));
        self.splits.lock().retain(|(model, _), _| !gone.contains(model));
        let bytes_left = |endpoint: &Arc<Endpoint>| {
            let mut picks = endpoint.picks.lock();
            picks.retain(|model, _| !gone.contains(model));
            picks.keys().map(|model| pick_bytes(model)).sum::<usize>()
        };
        self.pick_bytes.store(members.iter().map(bytes_left).sum(), Relaxed);
    }

    /// Records the cache predictions for the endpoint that prefills the prompt.
    fn record_predictions(&self, assignment: &Assignment) {
        let prefiller = assignment.parts().find(|part| part.stage == Stage::Prefill);
        let role = prefiller.map_or("decode", |_| "prefill");
        let features = &assignment.features;
        let mut all = self.predictions.lock();
        for (index, spec) in features.policy.indexes.iter().enumerate() {
            let tokens = |blocks| features.tokens_in(index, blocks).min(features.prompt_tokens);
            let picked = tokens(prefiller.unwrap_or(assignment).matched[index]);
            let best = assignment.best_matches[index];
            let series =
                all.entry((Arc::clone(&spec.name), role, features.modalities)).or_default();
            series.prompt.observe(features.prompt_tokens.into());
            series.picked.observe(picked.into());
            series.best_ranked.observe(tokens(best.ranked).into());
            series.best_available.observe(tokens(best.available).into());
            if spec.exact.is_some() && !features.media_spans.is_empty() {
                let media_before = |end: u32| {
                    let spans = features.media_spans.iter();
                    spans.map(|span| (span.start..span.end.min(end)).len() as f64).sum()
                };
                series.media.observe(media_before(u32::MAX));
                series.picked_media.observe(media_before(picked));
            }
        }
    }

    /// Drops the series of plugins that a reload removed.
    pub fn retain(&self, policy: &Policy) {
        let has_plugin = |name: &Arc<str>| {
            policy.plugins.iter().any(|step| step.info.name == *name)
                || policy.predictors.iter().any(|producer| producer.info.name == *name)
        };
        self.steps.lock().retain(|(_, name, _), _| has_plugin(name));
        let is_kept = |name: &Arc<str>| policy.indexes.iter().any(|index| index.name == *name);
        self.hits.lock().retain(|name, _| is_kept(name));
        self.predictions.lock().retain(|(name, ..), _| is_kept(name));
    }
}

/// What one endpoint's picks for a model take on the page, under both of their names.
fn pick_bytes(model: &str) -> usize {
    2 * (180 + escaped_len(model))
}
