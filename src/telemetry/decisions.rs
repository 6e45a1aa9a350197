//! One record for each request: kept for the status page, and given to the log and the tracer.

use std::{
    cmp::Reverse,
    sync::{Arc, OnceLock},
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    DecisionLog, ErrorKind, HoldEnd, Labels, Recorder,
    recent::Recent,
    traces::{Span, Tracer},
};
use crate::core::{
    payload::Usage,
    scheduler::{HeaderLookup, Reasoning},
};

const MAX_ID_BYTES: usize = 128;

/// The record of one request's routing. It holds no prompt text.
#[derive(Debug)]
pub struct Decision {
    /// Counts this process's records from 1, since clients may repeat an id.
    pub number: u64,
    pub request_id: Box<str>,
    pub arrived_at: SystemTime,
    pub labels: Labels,
    pub prompt_tokens: u32,
    /// The time spent in the queue.
    pub wait: Duration,
    /// What ended its hold, if it was held.
    pub hold: Option<HoldEnd>,
    /// The reasoning behind each pick, the destination's first. Empty for a refused request.
    pub picks: Vec<Reasoning>,
    pub ending: OnceLock<Ending>,
}

#[derive(Debug, Default)]
pub struct Ending {
    /// `completed`, `failed`, `abandoned`, `unobserved`, `outside_pool`, or a refusal's code.
    pub outcome: &'static str,
    pub status: Option<u16>,
    /// Why a request that was routed got no whole reply.
    pub error: Option<ErrorKind>,
    /// The endpoint that served the request, if it differs from the pick.
    pub served_by: Option<String>,
    /// Whether the gateway went on to a fallback, because the pick gave no reply.
    pub is_retried: bool,
    pub usage: Option<Usage>,
    pub first_token: Option<Duration>,
    pub duration: Duration,
}

impl Decision {
    /// A record with no picks, for a request that arrived `age` ago.
    pub fn new(id: &str, labels: Labels, age: Duration, wait: Duration) -> Self {
        Self {
            number: 0,
            request_id: Self::truncate_id(id).into(),
            arrived_at: SystemTime::now() - age,
            labels,
            prompt_tokens: 0,
            wait,
            hold: None,
            picks: Vec::new(),
            ending: OnceLock::new(),
        }
    }

    pub fn truncate_id(id: &str) -> &str {
        &id[..id.floor_char_boundary(MAX_ID_BYTES)]
    }

    /// Whether it has ended without a whole reply, or got one only from a fallback.
    pub fn went_wrong(&self) -> bool {
        self.ending.get().is_some_and(|&Ending { outcome, error, is_retried, .. }| {
            let is_sound = matches!(outcome, "completed" | "unobserved" | "outside_pool");
            error.is_some() || is_retried || !is_sound
        })
    }

    pub fn to_json(&self) -> Value {
        let milliseconds = |time: Duration| time.as_micros() as f64 / 1000.0;
        let (pick, ending) = (self.picks.first(), self.ending.get());
        let chosen = pick.map(|pick| pick.chosen());
        let helpers = self.picks.iter().skip(1).map(|pick| &pick.chosen().endpoint.target.name);
        let usage = ending.and_then(|ending| ending.usage);
        json!({
            "time": humantime::format_rfc3339_millis(self.arrived_at).to_string(),
            "request_id": self.request_id,
            "model": &*self.labels.model,
            "target_model": &*self.labels.target_model,
            "fairness_id": &*self.labels.fairness_id,
            "priority": self.labels.priority,
            "endpoint": chosen.map(|chosen| &chosen.endpoint.target.name),
            "helpers": Vec::from_iter(helpers),
            "served_by": ending.and_then(|ending| ending.served_by.as_ref()),
            "reason": pick.map(|pick| pick.reason),
            "prompt_tokens": self.prompt_tokens,
            "matched_tokens": chosen.map(|chosen| chosen.matched_tokens),
            "wait_ms": milliseconds(self.wait),
            "hold": self.hold.map(HoldEnd::name),
            "first_token_ms": ending.and_then(|ending| ending.first_token).map(milliseconds),
            "duration_ms": ending.map(|ending| milliseconds(ending.duration)),
            "usage": usage.map(|Usage { input, output, cached }| json!({"input": input, "output": output, "cached": cached})),
            "status": ending.and_then(|ending| ending.status),
            "error": ending.and_then(|ending| ending.error).map(ErrorKind::name),
            "retried": ending.is_some_and(|ending| ending.is_retried),
            "outcome": ending.map_or("running", |ending| ending.outcome),
        })
    }
}

#[derive(Debug, Default)]
pub struct Decisions {
    recent: Mutex<Recent>,
    pub log: Option<DecisionLog>,
    pub tracer: Option<Tracer>,
    pub recorder: Option<Recorder>,
}

impl Decisions {
    pub fn new(
        log: Option<DecisionLog>,
        tracer: Option<Tracer>,
        recorder: Option<Recorder>,
    ) -> Self {
        Self { recent: Mutex::default(), log, tracer, recorder }
    }

    /// Stores a record and starts its span, under the caller's trace if `headers` name one.
    pub fn open(self: &Arc<Self>, decision: Decision, headers: &dyn HeaderLookup) -> OpenDecision {
        let span =
            self.tracer.as_ref().map(|tracer| Box::new(tracer.start(decision.arrived_at, headers)));
        let decision = self.recent.lock().open(decision);
        OpenDecision { all: Arc::clone(self), decision, span }
    }

    /// Reopens the files, which have been rotated.
    pub fn reopen(&self) {
        self.log.as_ref().inspect(|log| log.reopen());
        self.recorder.as_ref().inspect(|recorder| recorder.turns.reopen());
    }

    /// Writes out what waits, and gives each output `timeout` for it.
    pub fn shut_down(&self, timeout: Duration) {
        self.log.as_ref().inspect(|log| log.flush(timeout));
        self.recorder.as_ref().inspect(|recorder| recorder.turns.flush(timeout));
        self.tracer.as_ref().inspect(|tracer| tracer.shut_down(timeout));
    }

    /// The stored records, newest first.
    pub fn recent(&self) -> Vec<Arc<Decision>> {
        let mut all = Vec::from_iter(self.recent.lock().iter().cloned());
        all.sort_unstable_by_key(|decision| Reverse(decision.number));
        all
    }
}

#[derive(Debug)]
pub struct OpenDecision {
    all: Arc<Decisions>,
    pub decision: Arc<Decision>,
    span: Option<Box<Span>>,
}

impl OpenDecision {
    /// The trace headers that make the engine's span a child of ours.
    pub fn trace_headers(&self) -> Vec<(String, String)> {
        self.span.as_ref().map(|span| span.headers()).unwrap_or_default()
    }

    pub fn close(&mut self, ending: Ending) {
        if self.decision.ending.set(ending).is_ok() {
            self.span.take().into_iter().for_each(|span| span.end(&self.decision));
            self.all.log.as_ref().inspect(|log| log.push(Arc::clone(&self.decision), 1));
        }
    }
}

impl Drop for OpenDecision {
    fn drop(&mut self) {
        // This is freed after the lock is released.
        let _forgotten = self.all.recent.lock().close(self.decision.number);
    }
}
