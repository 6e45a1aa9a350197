//! The work on a request body that grows with its size. It needs no lock and can run on any thread.

use std::sync::Arc;

use twox_hash::XxHash3_64;

use super::{Picker, Refusal, headers::Headers, tokenizer::RenderJob};
use crate::core::{
    payload::{Api, MediaCosts, Request},
    scheduler::{Demand, IndexSpec},
};
use crate::telemetry::Labels;

/// Scanning more than this would delay the tokens of other streams by over a millisecond.
const INLINE_SCAN_BYTES: usize = 1 << 20;
/// A name lasts as long as its stream, and after a rewrite it is written into every event.
const MAX_MODEL_BYTES: usize = 1024;

#[derive(Debug)]
pub struct Inspection {
    pub picker: Arc<Picker>,
    /// `None` for a body that is not read.
    pub api: Option<Api>,
    pub body: Vec<u8>,
    pub headers: Arc<Headers>,
    /// False if a changed model name would not reach the engine.
    pub may_rewrite: bool,
}

#[derive(Debug)]
pub struct Inspected {
    /// As it should reach the engine.
    pub body: Vec<u8>,
    pub summary: Summary,
    pub demand: Demand,
}

impl Inspected {
    fn unread(body: Vec<u8>, demand: Demand) -> (Self, Option<RenderJob>) {
        (Self { body, summary: Summary::default(), demand }, None)
    }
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
    pub prompt_tokens: u32,
}

impl Summary {
    pub fn labels(&self, headers: &Headers, picker: &Picker) -> Labels {
        let of = |objective: &str| picker.pool.rules.load().priorities.get(objective).copied();
        let priority = headers.objective().and_then(|objective| of(&objective)).unwrap_or(0);
        let tenant = headers.fairness_id(&picker.policy().identity_headers);
        Labels::new(&self.model, &self.target_model, tenant.as_deref(), priority)
    }

    pub fn is_rewritten(&self) -> bool {
        self.model != self.target_model
    }
}

impl Inspection {
    pub fn is_quick(&self) -> bool {
        self.body.len() <= INLINE_SCAN_BYTES && self.picker.tokenizer.load().is_none()
    }

    pub fn run(self) -> Result<Inspected, Refusal> {
        self.scan().map(|(inspected, _)| inspected)
    }

    /// Scans a large body on another thread, and waits for any tokenizer.
    pub async fn run_slowly(self) -> Result<Inspected, Refusal> {
        let (mut inspected, rendering) = match self.body.len() > INLINE_SCAN_BYTES {
            true => {
                tokio::task::spawn_blocking(|| self.scan()).await.map_err(|_| Refusal::Bug)??
            }
            false => self.scan()?,
        };
        if let Some(job) = rendering
            && let Some(tokens) = job.run().await
        {
            inspected.demand.set_tokens(tokens);
        }
        Ok(inspected)
    }

    fn scan(self) -> Result<(Inspected, Option<RenderJob>), Refusal> {
        let Self { picker, api, mut body, headers, may_rewrite } = self;
        let policy = picker.policy();
        let Some(api) = api.filter(|_| !body.is_empty()) else {
            let demand = if body.is_empty() {
                Demand::unjudged(policy, true)
            } else {
                Demand::unread(policy, true)
            };
            return Ok(Inspected::unread(body, demand));
        };
        let costs = MediaCosts { hints: headers.video_hints(), ..policy.media };
        let request = match Request::scan(api, &body, &costs) {
            Ok(request) => request,
            // With no path to say otherwise, it may well be an upload of audio.
            Err(_) if api == Api::Unnamed => {
                return Ok(Inspected::unread(body, Demand::unread(policy, true)));
            }
            Err(error) => return Err(Refusal::BadJson(error.locate(&body).to_string())),
        };
        // A rule beats the header.
        let rules = picker.pool.rules.load_full();
        let rule = rules.rewrite_of(&request.model).filter(|_| may_rewrite);
        let drawn = rule.map(|rule| rule.draw(&mut fastrand::Rng::new()).to_owned());
        let rewrite = headers.model_rewrite().filter(|_| may_rewrite);
        let target_model = drawn.or(rewrite).unwrap_or_else(|| request.model.clone());
        let rendering = picker.tokenizer.load().as_ref().and_then(|tokenizer| {
            let adapter = if picker.adapters.contains(&target_model) { &*target_model } else { "" };
            let block_tokens = policy.indexes.iter().find_map(IndexSpec::exact_block_tokens);
            let authorization = headers.get("authorization");
            tokenizer.job(&request, &body, authorization.as_deref(), adapter, block_tokens)
        });
        let fingerprint = Some(XxHash3_64::oneshot(&body));
        let shorten = |name: &str| name[..name.floor_char_boundary(MAX_MODEL_BYTES)].to_owned();
        let target_model = if target_model == request.model {
            shorten(&target_model)
        } else if request.model.len() > MAX_MODEL_BYTES {
            return Err(Refusal::ModelTooLong(MAX_MODEL_BYTES));
        } else {
            request.set_model(&mut body, &target_model);
            target_model
        };
        let demand = Demand::of(&request, &target_model, policy, &picker.pool.members());
        let (demand, model) = (Demand { fingerprint, ..demand }, shorten(&request.model));
        let summary = Summary {
            is_understood: true,
            asks_for_stream: request.stream,
            model,
            target_model,
            rule: rule.map(|rule| Arc::clone(&rule.source)),
            ..Summary::default()
        };
        Ok((Inspected { body, summary, demand }, rendering))
    }
}
