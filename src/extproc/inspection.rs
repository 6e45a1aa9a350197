//! The work on a request body that grows with its size. It needs no lock and can run on any thread.

use std::sync::Arc;

use twox_hash::XxHash3_64;

use super::Refusal;
use crate::{
    payload::{Api, MediaCosts, Request, VideoHints},
    picker::Picker,
    schedule::Demand,
};

#[derive(Debug)]
pub struct Inspection {
    pub picker: Arc<Picker>,
    pub api: Api,
    pub body: Vec<u8>,
    pub rewrite: Option<String>,
    pub hints: VideoHints,
}

#[derive(Debug)]
pub struct Inspected {
    /// As it should reach the engine.
    pub body: Vec<u8>,
    pub summary: Summary,
    pub demand: Demand,
}

/// The default is a request that was not read.
#[derive(Debug, Default)]
pub struct Summary {
    pub is_understood: bool,
    pub asks_for_stream: bool,
    pub model: String,
    pub target_model: String,
    /// The InferenceModelRewrite that chose the target.
    pub rule: Option<Arc<str>>,
}

impl Summary {
    pub fn is_rewritten(&self) -> bool {
        self.model != self.target_model
    }
}

pub fn fingerprint_of(bytes: &[u8]) -> u64 {
    XxHash3_64::oneshot(bytes)
}

impl Inspection {
    pub fn run(self) -> Result<Inspected, Refusal> {
        let Self { picker, api, mut body, rewrite, hints } = self;
        let policy = picker.policy();
        if body.is_empty() {
            return Ok(Inspected {
                body,
                summary: Summary::default(),
                demand: Demand::unread(policy, true),
            });
        }
        let request = Request::scan(api, &body, &MediaCosts { hints, ..policy.media })
            .map_err(|error| Refusal::BadJson(error.locate(&body).to_string()))?;
        // A rule beats the header.
        let rules = picker.pool.rules.load_full();
        let rule = rules.rewrite_of(&request.model);
        let drawn = rule.map(|rule| rule.draw(&mut fastrand::Rng::new()).to_owned());
        let target_model = drawn.or(rewrite).unwrap_or_else(|| request.model.clone());
        if target_model != request.model {
            request.set_model(&mut body, &target_model);
        }
        let mut demand = Demand::of(&request, &target_model, policy, &picker.pool.members());
        demand.fingerprint = Some(fingerprint_of(&body));
        let (model, asks_for_stream) = (request.model, request.stream);
        let summary = Summary {
            is_understood: true,
            asks_for_stream,
            model,
            target_model,
            rule: rule.map(|rule| Arc::clone(&rule.source)),
        };
        Ok(Inspected { body, summary, demand })
    }
}
