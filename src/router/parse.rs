//! The work on a request body that grows with its size. It needs no lock and can run on any thread.

use std::sync::Arc;

use tokio::sync::Semaphore;
use twox_hash::XxHash3_64;

use super::{
    BodyPlan, Claim, Refusal, RequestIds, Router, body::Contents, budget::FREE_BYTES,
    headers::Headers, tokenizer::RenderJob,
};
use crate::core::{
    health::Identity,
    index::IndexSpec,
    payload::{
        Api, MediaCosts, MediaItem, Request, Route, TransferParams, UsageRemoval, find_query_model,
        query_with_model,
    },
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
    /// `None` for a body that is not parsed.
    pub plan: Option<BodyPlan>,
    pub body: Vec<u8>,
    /// How much of `body` to read, if that is not the client's whole body.
    pub only_first: Option<usize>,
    pub max_unpacked_bytes: usize,
    /// The body's budget. It goes with the body, since a scan outlasts a client that leaves.
    pub claim: Claim,
    pub headers: Arc<Headers>,
    /// False if a changed model name would not reach the engine.
    pub may_rewrite: bool,
    /// Whether to ask for the usage of a stream whose client does not.
    pub requests_usage: bool,
}

#[derive(Debug)]
pub struct Parsed {
    /// The body to forward, after any edits.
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

/// Describes a request whose body, if it has one, is not read. Its query may still name a model.
pub fn read_headers_alone(
    router: &Router,
    headers: &Headers,
    has_body: bool,
    may_rewrite: bool,
) -> (RequestSummary, RequestFeatures) {
    let features = unread_features(router, has_body);
    let ids = router.ids.read(headers, has_body.then_some(&[]));
    let summary = RequestSummary { ids, ..RequestSummary::default() };
    let Some(model) = query_model(headers) else { return (summary, features) };
    let (target, rule) = choose_target(router, headers, &model, may_rewrite);
    let path = target.as_ref().and_then(|target| rewritten_path(headers, target));
    let target_model = target.filter(|_| path.is_some()).unwrap_or_else(|| model.clone());
    let summary = RequestSummary {
        is_understood: true,
        model,
        target_model: target_model.clone(),
        rule,
        edits: Edits { affect_reply: path.is_some(), path, ..Edits::default() },
        ..summary
    };
    (summary, RequestFeatures { target_model, ..features })
}

fn query_model(headers: &Headers) -> Option<String> {
    find_query_model(&headers.path()?).filter(|model| model.len() <= MAX_MODEL_BYTES)
}

fn rewritten_path(headers: &Headers, target: &str) -> Option<String> {
    query_with_model(&headers.get(":path")?, target)
}

/// The model that takes the place of `model`, if another does, and the rule that matched.
fn choose_target(
    router: &Router,
    headers: &Headers,
    model: &str,
    may_rewrite: bool,
) -> (Option<String>, Option<Arc<str>>) {
    if !may_rewrite {
        return (None, None);
    }
    // An InferenceModelRewrite takes precedence over the rewrite header.
    let rules = router.pool.rules.load();
    let rule = rules.rewrite_of(model);
    let drawn = rule.map(|rule| rule.draw(&mut fastrand::Rng::new()).to_owned());
    let target = drawn.or_else(|| headers.model_rewrite()).filter(|target| target != model);
    (target, rule.map(|rule| Arc::clone(&rule.source)))
}

fn identity_of(request: &Request, body: &[u8]) -> Identity {
    /// With the opening and the length, this much tells bodies apart without hashing all again.
    const TAIL_BYTES: usize = 200;
    let Some(opening) = request.prompt.conversation() else {
        // The start of an upload is much like that of any other, so none is taken for a retry.
        let is_main = request.api.is_main();
        return Identity::lone(if is_main { XxHash3_64::oneshot(body) } else { fastrand::u64(..) });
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
    /// Whether its API's replies are text that can say how many tokens were used.
    pub has_usage: bool,
    /// Whether a reply with no tokens would be a failure.
    pub expects_tokens: bool,
    pub model: String,
    pub target_model: String,
    /// The InferenceModelRewrite that chose the target.
    pub rule: Option<Arc<str>>,
    pub prompt_tokens: u32,
    pub recording: Option<Box<Recording>>,
    pub edits: Edits,
    pub ids: RequestIds,
    /// Set if usher has asked for usage that the client must not see.
    pub usage_removal: Option<UsageRemoval>,
    /// Set if the policy may limit KV transfers. It holds offsets, so nothing else may edit the body.
    pub transfer_params: Option<TransferParams>,
}

/// How the request that goes on differs from the client's.
#[derive(Debug, Default)]
pub struct Edits {
    /// The bytes by which the body has grown; `None` if it is untouched.
    pub growth: Option<isize>,
    pub is_decompressed: bool,
    pub path: Option<String>,
    /// Whether there may be something to undo in the reply.
    pub affect_reply: bool,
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
        !self.may_be_large() && !self.router.makes_requests_wait()
    }

    fn may_be_large(&self) -> bool {
        let is_large = self.only_first.unwrap_or(self.body.len()) > INLINE_SCAN_BYTES;
        self.plan.as_ref().is_some_and(|plan| is_large || plan.is_compressed())
    }

    pub fn run(self) -> Result<Parsed, Refusal> {
        self.parse().map(|(parsed, _)| parsed.claim_features())
    }

    /// Scans a large body on another thread, and waits for any tokenizer or burst window.
    pub async fn run_slowly(self) -> Result<Parsed, Refusal> {
        let router = Arc::clone(&self.router);
        let (mut parsed, rendering) = match self.may_be_large() {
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
        parsed = parsed.claim_features();
        router.join_bursts(&mut parsed.features).await;
        Ok(parsed)
    }

    /// Scans the body and hashes its prompt. Also returns the tokenizer call, if one is needed.
    fn parse(mut self) -> Result<(Parsed, Option<RenderJob>), Refusal> {
        let mut ids = None;
        let (mut parsed, rendering) = match self.plan.take().filter(|_| !self.body.is_empty()) {
            Some(plan) => {
                let Self { router, body, only_first, max_unpacked_bytes, claim, headers, .. } =
                    &mut self;
                let find_ids = |text: &[u8]| ids = Some(router.ids.read(headers, Some(text)));
                match plan.read(body, *only_first, *max_unpacked_bytes, claim, find_ids)? {
                    Some(contents) => self.hash(plan.route, contents)?,
                    None => (self.leave_unread(), None),
                }
            }
            None => (self.leave_unread(), None),
        };
        parsed.summary.ids = ids.unwrap_or(parsed.summary.ids);
        let Parsed { body, mut claim, .. } = parsed;
        // Any unpacked copy has gone.
        claim.shrink_to(body.len());
        Ok((Parsed { body, claim, ..parsed }, rendering))
    }

    fn leave_unread(self) -> Parsed {
        let Self { router, body, only_first, claim, headers, may_rewrite, .. } = self;
        let (summary, mut features) = read_headers_alone(&router, &headers, true, may_rewrite);
        features.identity.take_if(|_| body.is_empty() && only_first.is_none());
        Parsed { body, summary, features, claim }
    }

    /// Chooses the target model, hashes the prompt for it, and edits the body.
    fn hash(
        self,
        route: Route,
        contents: Contents,
    ) -> Result<(Parsed, Option<RenderJob>), Refusal> {
        let Self { router, mut body, claim, headers, may_rewrite, requests_usage, .. } = self;
        let Contents { mut request, unpacked, was_compressed, is_whole } = contents;
        let in_query = request.model.is_empty().then(|| query_model(&headers)).flatten();
        let takes_model = request.takes_model();
        request.model = in_query.clone().unwrap_or(request.model);
        // The rest of a packed body could not follow a start that has been unpacked.
        let may_edit = may_rewrite && (is_whole || unpacked.is_none());
        let is_too_long = request.model.len() > MAX_MODEL_BYTES;
        let may_rewrite = may_edit && (route.is_strict || !is_too_long);
        let (target, rule) = choose_target(&router, &headers, &request.model, may_rewrite);
        if target.is_some() && is_too_long {
            return Err(Refusal::ModelTooLong(MAX_MODEL_BYTES));
        }
        let shorten = |name: &str| name[..name.floor_char_boundary(MAX_MODEL_BYTES)].to_owned();
        let target_model = target.clone().unwrap_or_else(|| shorten(&request.model));

        let policy = router.policy();
        let text = unpacked.as_deref().unwrap_or(&body);
        let (hints, audio_hints) = (headers.video_hints(), headers.audio_hints());
        request.prompt.media_costs = MediaCosts { hints, audio_hints, ..policy.media };
        let rendering =
            router.tokenizer.load().as_ref().filter(|_| is_whole).and_then(|tokenizer| {
                let adapter = router.adapters.named_by(&target_model);
                let block_tokens = policy.indexes.iter().find_map(IndexSpec::exact_block_tokens);
                let authorization = headers.get("authorization");
                tokenizer.job(
                    &request,
                    text,
                    authorization.as_deref(),
                    adapter,
                    block_tokens,
                    claim.sibling(),
                )
            });
        let identity = Some(identity_of(&request, text));
        let lists_media = request.api == Api::Generate && !policy.encoder_caches.is_empty();
        let listed_media = lists_media.then(|| MediaItem::listed_in(text));

        let asks_usage =
            requests_usage && may_edit && route.takes_stream_options && request.lacks_usage();
        let mut edits = Edits {
            path: in_query.and(target.as_ref()).and_then(|target| rewritten_path(&headers, target)),
            affect_reply: target.is_some() || asks_usage,
            ..Edits::default()
        };
        let new_model = target.filter(|_| takes_model);
        let limits_transfers =
            !policy.transfer_policies.is_empty() && may_edit && is_whole && request.api.generates();
        if new_model.is_some() || asks_usage || limits_transfers {
            let length = body.len();
            body = unpacked.unwrap_or(body);
            request.edit(&mut body, new_model.as_deref(), asks_usage);
            edits.growth = Some(body.len() as isize - length as isize);
            edits.is_decompressed = was_compressed;
        }

        let features = RequestFeatures::of(&request, &target_model, policy, &router.pool.members());
        let mut features = RequestFeatures { identity, ..features };
        features.media_items.extend(listed_media.into_iter().flatten());
        let recorder = router.metrics.decisions.recorder.as_ref();
        let summary = RequestSummary {
            recording: recorder.and_then(|recorder| recorder.begin(&request, &target_model)),
            transfer_params: limits_transfers.then(|| TransferParams::find(&body)).flatten(),
            is_understood: true,
            asks_for_stream: request.stream,
            has_usage: request.api.is_main() || request.api == Api::SglangGenerate,
            expects_tokens: is_whole && request.api.generates() && request.max_tokens != Some(0),
            model: shorten(&request.model),
            target_model,
            rule,
            edits,
            usage_removal: asks_usage.then(|| UsageRemoval {
                only_adds_event: request.api == Api::Generate,
                is_continuous: request.asks_for_continuous_usage(),
            }),
            ..RequestSummary::default()
        };
        Ok((Parsed { body, summary, features, claim }, rendering))
    }
}
