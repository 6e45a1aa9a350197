//! The work on a request body that grows with its size. It needs no lock and can run on any thread.

use std::sync::Arc;

use tokio::sync::Semaphore;
use twox_hash::XxHash3_64;

use super::{Claim, Refusal, Router, budget::FREE_BYTES, headers::Headers, tokenizer::RenderJob};
use crate::core::{
    health::Identity,
    index::IndexSpec,
    payload::{Api, MediaCosts, Request},
    scheduler::RequestFeatures,
};
use crate::telemetry::{Labels, Recording};

/// The largest body scanned inline. More would delay other streams' tokens by over a millisecond.
const INLINE_SCAN_BYTES: usize = 1 << 20;
/// A scan copies its body's text, outside the budget, so only this many large ones run at once.
static LARGE_SCANS: Semaphore = Semaphore::const_new(2);
/// The hashes that a request may keep when the budget has none to spare.
const FREE_FEATURE_BYTES: usize = FREE_BYTES / 2;
/// The limit on a model name, which a stream keeps and, after a rewrite, writes into every event.
const MAX_MODEL_BYTES: usize = 1024;

#[derive(Debug)]
pub struct ParseJob {
    pub router: Arc<Router>,
    /// The body's API; `None` for a body that is not parsed.
    pub api: Option<Api>,
    pub body: Vec<u8>,
    /// The body's budget. It goes with the body, since a scan outlasts a client that leaves.
    pub claim: Claim,
    pub headers: Arc<Headers>,
    /// False if a changed model name would not reach the engine.
    pub may_rewrite: bool,
}

#[derive(Debug)]
pub struct Parsed {
    /// The body to forward, after any model rewrite.
    pub body: Vec<u8>,
    pub summary: RequestSummary,
    pub features: RequestFeatures,
    pub claim: Claim,
}

impl Parsed {
    /// Claims the prompt's hashes, or else keeps only those of its start.
    fn claim_features(mut self) -> Self {
        let bytes = self.features.held_bytes();
        if bytes <= FREE_FEATURE_BYTES || self.claim.resize_if_spare(self.body.len() + bytes) {
            return self;
        }
        let RequestFeatures { chains, media_spans, .. } = &mut self.features;
        let kept = FREE_FEATURE_BYTES / size_of::<u64>() / (2 * chains.len().max(1));
        *media_spans = Vec::new();
        for chain in chains {
            chain.hashes = chain.hashes.iter().take(kept).copied().collect();
            if let Some(exact) = &mut chain.exact {
                exact.keys = exact.keys.iter().take(kept).copied().collect();
            }
        }
        self
    }
}

/// The features of a request whose body is not read. If it `has_body` its reply counts for health,
/// and it is never taken for a retry.
pub fn unread_features(router: &Router, has_body: bool) -> RequestFeatures {
    let identity = has_body.then(|| Identity::lone(fastrand::u64(..)));
    RequestFeatures { identity, ..RequestFeatures::empty(router.policy(), has_body) }
}

fn identity_of(request: &Request, body: &[u8]) -> Identity {
    /// With the opening and the length, this much tells bodies apart without hashing all again.
    const TAIL_BYTES: usize = 200;
    let Some(opening) = request.prompt.conversation() else {
        return Identity::lone(XxHash3_64::oneshot(body));
    };
    let conversation = opening ^ XxHash3_64::oneshot(request.model.as_bytes());
    let tail = &body[body.len().saturating_sub(TAIL_BYTES)..];
    Identity { conversation, body: XxHash3_64::oneshot_with_seed(body.len() as u64, tail) }
}

/// What later stages need to know of a request. The default stands for an unparsed one.
#[derive(Debug, Default)]
pub struct RequestSummary {
    pub is_understood: bool,
    pub asks_for_stream: bool,
    /// Whether a reply with no tokens would be a failure.
    pub expects_tokens: bool,
    pub model: String,
    pub target_model: String,
    /// The InferenceModelRewrite that chose the target.
    pub rule: Option<Arc<str>>,
    pub prompt_tokens: u32,
    pub recording: Option<Box<Recording>>,
}

impl RequestSummary {
    pub fn labels(&self, headers: &Headers, router: &Router) -> Labels {
        let of = |objective: &str| router.pool.rules.load().priorities.get(objective).copied();
        let priority = headers.objective().and_then(|objective| of(&objective)).unwrap_or(0);
        let tenant = headers.fairness_id(&router.policy().identity_headers);
        Labels::new(&self.model, &self.target_model, tenant.as_deref(), priority)
    }

    pub fn is_rewritten(&self) -> bool {
        self.model != self.target_model
    }
}

impl ParseJob {
    pub fn is_quick(&self) -> bool {
        self.body.len() <= INLINE_SCAN_BYTES && self.router.tokenizer.load().is_none()
    }

    pub fn run(self) -> Result<Parsed, Refusal> {
        self.parse().map(|(parsed, _)| parsed.claim_features())
    }

    /// Scans a large body on another thread, and waits for any tokenizer.
    pub async fn run_slowly(self) -> Result<Parsed, Refusal> {
        let (mut parsed, rendering) = match self.body.len() > INLINE_SCAN_BYTES {
            true => {
                let turn = LARGE_SCANS.acquire().await;
                let scan = tokio::task::spawn_blocking(|| (self.parse(), turn));
                scan.await.map_err(|_| Refusal::Bug)?.0?
            }
            false => self.parse()?,
        };
        if let Some(job) = rendering {
            parsed = parsed.claim_features();
            job.run().await.into_iter().for_each(|tokens| parsed.features.set_tokens(tokens));
        }
        Ok(parsed.claim_features())
    }

    /// Scans the body and hashes its prompt. Also returns the tokenizer call, if one is needed.
    fn parse(self) -> Result<(Parsed, Option<RenderJob>), Refusal> {
        let api = self.api.filter(|_| !self.body.is_empty());
        match api.map(|api| Request::scan(api, &self.body)) {
            Some(Ok(request)) => self.hash(request),
            // With no path to say otherwise, a body that is not JSON may well be an upload of audio.
            Some(Err(error)) if api != Some(Api::Unnamed) => {
                Err(Refusal::BadJson(error.locate(&self.body).to_string()))
            }
            _ => {
                let mut features = unread_features(&self.router, true);
                features.identity.take_if(|_| self.body.is_empty());
                let Self { body, claim, .. } = self;
                Ok((Parsed { body, summary: RequestSummary::default(), features, claim }, None))
            }
        }
    }

    /// Chooses the target model, writes it into the body, and hashes the prompt for it.
    fn hash(self, mut request: Request) -> Result<(Parsed, Option<RenderJob>), Refusal> {
        let Self { router, mut body, claim, headers, may_rewrite, .. } = self;
        // An InferenceModelRewrite takes precedence over the rewrite header.
        let rules = router.pool.rules.load_full();
        let rule = rules.rewrite_of(&request.model).filter(|_| may_rewrite);
        let drawn = rule.map(|rule| rule.draw(&mut fastrand::Rng::new()).to_owned());
        let rewrite = headers.model_rewrite().filter(|_| may_rewrite);
        let target_model = drawn.or(rewrite).unwrap_or_else(|| request.model.clone());

        let policy = router.policy();
        request.prompt.media_costs = MediaCosts { hints: headers.video_hints(), ..policy.media };
        let rendering = router.tokenizer.load().as_ref().and_then(|tokenizer| {
            let adapter = router.adapters.named_by(&target_model);
            let block_tokens = policy.indexes.iter().find_map(IndexSpec::exact_block_tokens);
            let authorization = headers.get("authorization");
            tokenizer.job(
                &request,
                &body,
                authorization.as_deref(),
                adapter,
                block_tokens,
                claim.sibling(),
            )
        });
        let identity = Some(identity_of(&request, &body));
        let shorten = |name: &str| name[..name.floor_char_boundary(MAX_MODEL_BYTES)].to_owned();
        let target_model = if target_model == request.model {
            shorten(&target_model)
        } else if request.model.len() > MAX_MODEL_BYTES {
            return Err(Refusal::ModelTooLong(MAX_MODEL_BYTES));
        } else {
            request.set_model(&mut body, &target_model);
            target_model
        };
        let features = RequestFeatures::of(&request, &target_model, policy, &router.pool.members());
        let features = RequestFeatures { identity, ..features };
        let recorder = router.metrics.decisions.recorder.as_ref();
        let summary = RequestSummary {
            recording: recorder.and_then(|recorder| recorder.begin(&request, &target_model)),
            is_understood: true,
            asks_for_stream: request.stream,
            expects_tokens: request.api.generates() && request.max_tokens != Some(0),
            model: shorten(&request.model),
            target_model,
            rule: rule.map(|rule| Arc::clone(&rule.source)),
            ..RequestSummary::default()
        };
        Ok((Parsed { body, summary, features, claim }, rendering))
    }
}
