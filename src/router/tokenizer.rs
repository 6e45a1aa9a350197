//! Gets a request's real tokens from vLLM's render endpoint.

mod render_copy;
mod renderers;

use std::{
    collections::BTreeMap,
    error::Error,
    num::NonZeroUsize,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use http::{
    HeaderValue, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE},
};
use http_body_util::BodyExt as _;
use lru::LruCache;
use parking_lot::Mutex;
pub use renderers::{Discovery, Renderers};
use serde::Deserialize;
use tokio::{
    sync::{Semaphore, oneshot, watch},
    time::timeout,
};
use tracing::{info, warn};
use twox_hash::XxHash3_64;

use super::Claim;
use crate::core::{
    index::{Cursor, Mark, TokenKeys},
    payload::{Api, MediaItem, Request},
    pool::Pool,
    scheduler::Tokenized,
};
use crate::support::{
    http_client::{self, HttpClient, root_cause},
    loan::LoanedBody,
    log::Throttle,
};
use crate::telemetry::{RenderFailure, RenderMetrics};

const MAX_REPLY_BYTES: usize = 32 << 20;
/// The largest reply parsed inline. More would delay other streams' tokens by over a millisecond.
const INLINE_REPLY_BYTES: usize = 256 << 10;
const CACHED_PROMPTS: NonZeroUsize = NonZeroUsize::new(256).unwrap();
const MAX_CACHED_KEYS: usize = 8192;
const CHUNK_BYTES: usize = 64 << 10;
/// The failures in a row that make an outage. A busy server refuses a call now and then.
const OUTAGE_FAILURES: u32 = 3;
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub struct TokenizerSpec {
    /// The plugin's name, for its metrics.
    pub name: String,
    pub renderers: Renderers,
    pub model: String,
    /// Whether a call asks for the least output, so that any prompt that fits the context renders.
    pub asks_for_one_token: bool,
    pub timeout: Duration,
    pub media_timeout: Duration,
}

/// One request's call to the tokenizer. It has no `Debug`, since it holds the prompt.
pub struct RenderJob {
    tokenizer: Arc<Tokenizer>,
    api: Api,
    /// The part of the path between `/v1/` and `/render`.
    route: &'static str,
    /// The client's Authorization header, which a server with an API key requires here too.
    authorization: Option<HeaderValue>,
    body: Arc<Vec<u8>>,
    /// The budget for that copy of the body, and then for the reply.
    claim: Claim,
    salt: Vec<u8>,
    adapter: String,
    /// The exact index's block size, if there is such an index.
    block_tokens: Option<u32>,
    timeout: Duration,
}

#[derive(Debug)]
pub struct Tokenizer {
    pub spec: TokenizerSpec,
    pub metrics: RenderMetrics,
    client: HttpClient<LoanedBody>,
    pool: Arc<Pool>,
    turns: AtomicUsize,
    is_down: watch::Sender<bool>,
    record: Mutex<Record>,
    /// The right to go on with a call that no request waits for.
    orphan: Semaphore,
    next_probe_at: Mutex<Instant>,
    cache: Mutex<LruCache<u64, Tokenized>>,
}

/// How the latest calls went.
#[derive(Debug, Default)]
struct Record {
    answered_at: Option<Instant>,
    failures: u32,
}

impl Record {
    /// Counts the failure of a call that began at `started`, and tells whether it shows an outage.
    fn shows_outage(&mut self, failure: &Failure, started: Instant) -> bool {
        self.failures = self.failures.saturating_add(failure.counts.into());
        // If others were answered meanwhile, this prompt may merely be long.
        let is_silent = failure.kind == RenderFailure::Timeout
            && self.answered_at.is_none_or(|at| at < started);
        is_silent || failure.counts && self.failures >= OUTAGE_FAILURES
    }
}

#[derive(Deserialize)]
struct Rendered {
    token_ids: Vec<u32>,
    features: Option<Features>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Features {
    mm_hashes: BTreeMap<String, Vec<String>>,
    mm_placeholders: BTreeMap<String, Vec<Placeholder>>,
}

#[derive(Deserialize)]
struct Placeholder {
    offset: u32,
    #[serde(default)]
    length: u32,
}

/// Why a call brought no tokens.
struct Failure {
    kind: RenderFailure,
    cause: String,
    /// Whether it counts against the tokenizer. False if the fault may be this request's alone.
    counts: bool,
    /// Whether another server might do better.
    is_worth_a_retry: bool,
}

impl Failure {
    fn of_tokenizer(kind: RenderFailure, cause: impl Into<String>) -> Self {
        Self { kind, cause: cause.into(), counts: true, is_worth_a_retry: true }
    }

    fn late(limit: Duration) -> Self {
        Self::of_tokenizer(RenderFailure::Timeout, format!("no answer within {limit:?}"))
    }
}

impl Tokenizer {
    pub fn new(spec: TokenizerSpec, pool: Arc<Pool>) -> anyhow::Result<Self> {
        let trust = spec.renderers.trust();
        Ok(Self {
            spec,
            pool,
            turns: AtomicUsize::new(0),
            metrics: RenderMetrics::default(),
            client: http_client::with_buffer(trust.client_config()?, 256 << 10),
            is_down: watch::Sender::new(false),
            record: Mutex::default(),
            orphan: Semaphore::new(1),
            next_probe_at: Mutex::new(Instant::now()),
            cache: Mutex::new(LruCache::sparse(CACHED_PROMPTS)),
        })
    }

    pub fn is_down(&self) -> bool {
        *self.is_down.borrow()
    }

    /// Prepares a call for the `body` that `request` was read from. `None` for an unsupported API, or
    /// if the budget cannot spare a copy of the body.
    pub fn job(
        self: &Arc<Self>,
        request: &Request,
        body: &[u8],
        authorization: Option<&str>,
        adapter: &str,
        block_tokens: Option<u32>,
        mut claim: Claim,
    ) -> Option<RenderJob> {
        static NO_ROOM: Throttle = Throttle::new();
        let route = match request.api {
            Api::Completions => "completions",
            Api::Chat => "chat/completions",
            Api::Messages => "messages",
            Api::Responses => "responses",
            _ => return None,
        };
        if !claim.resize_if_spare(body.len() + request.cache_salt.len()) {
            if NO_ROOM.allows(Instant::now()) {
                warn!("--max-buffered-bytes is half used, so large requests skip the tokenizer");
            }
            return None;
        }
        let has_media = request.prompt.has_media();
        let body = render_copy::of(body, &self.spec, has_media && request.api != Api::Completions)?;
        let mut authorization = authorization.and_then(|text| HeaderValue::from_str(text).ok());
        authorization.iter_mut().for_each(|value| value.set_sensitive(true));
        Some(RenderJob {
            tokenizer: Arc::clone(self),
            api: request.api,
            route,
            authorization,
            body: body.into(),
            claim,
            salt: request.cache_salt.clone(),
            adapter: adapter.to_owned(),
            block_tokens,
            timeout: if has_media { self.spec.media_timeout } else { self.spec.timeout },
        })
    }

    fn set_fault(&self, fault: Option<String>) {
        let is_down = fault.is_some();
        if !self.is_down.send_if_modified(|was| std::mem::replace(was, is_down) != is_down) {
            return;
        }
        match fault {
            Some(error) => {
                warn!(error, "no tokenizer, so the approximate index stands in until it answers")
            }
            None => info!("the tokenizer answers again"),
        }
    }
}

impl RenderJob {
    /// Gets the tokens. While the tokenizer is down, returns at once and probes in the background.
    pub async fn run(self) -> Option<Tokenized> {
        let tokenizer = Arc::clone(&self.tokenizer);
        // A longer text may be tokenized differently from its start, and a chat template may hold
        // the date. Only a completion that is the very same is sure to have the same tokens.
        let seed = XxHash3_64::oneshot(self.adapter.as_bytes())
            ^ u64::from(self.block_tokens.unwrap_or(0));
        let digest =
            (self.api == Api::Completions).then(|| XxHash3_64::oneshot_with_seed(seed, &self.body));
        let known = digest.and_then(|digest| tokenizer.cache.lock().get(&digest).cloned());
        if known.is_some() {
            return known;
        }
        if tokenizer.is_down() {
            self.probe_if_due();
            return None;
        }
        let mut is_down = tokenizer.is_down.subscribe();
        let (sender, receiver) = oneshot::channel();
        tokio::spawn(self.call_for(sender));
        let read = tokio::select! {
            read = receiver => read.ok()?,
            _ = is_down.wait_for(|&is_down| is_down) => None,
        };
        let is_small = |read: &&Tokenized| {
            read.keys.as_ref().map_or(0, |keys| keys.keys.len()) + read.media_spans.len()
                <= MAX_CACHED_KEYS
        };
        if let Some((digest, read)) = digest.zip(read.as_ref().filter(is_small).cloned()) {
            tokenizer.cache.lock().put(digest, read);
        }
        read
    }

    /// A call ends when its request does, but one at a time goes on, so that a time-out is noticed
    /// even if every client gives up first.
    async fn call_for(self, mut request: oneshot::Sender<Option<Tokenized>>) {
        let tokenizer = Arc::clone(&self.tokenizer);
        let mut call = pin!(self.call());
        tokio::select! {
            read = &mut call => drop(request.send(read)),
            () = request.closed() => {
                if let Ok(_turn) = tokenizer.orphan.try_acquire() {
                    call.await;
                }
            }
        }
    }

    fn probe_if_due(self) {
        let tokenizer = Arc::clone(&self.tokenizer);
        let (mut due_at, now) = (tokenizer.next_probe_at.lock(), Instant::now());
        if *due_at <= now {
            *due_at = now + self.timeout + PROBE_INTERVAL;
            let probed = Arc::clone(&tokenizer);
            tokio::spawn(async move {
                self.call().await;
                *probed.next_probe_at.lock() = Instant::now() + PROBE_INTERVAL;
            });
        }
    }

    async fn call(self) -> Option<Tokenized> {
        static REFUSED: Throttle = Throttle::new();
        let (tokenizer, started) = (Arc::clone(&self.tokenizer), Instant::now());
        let result = self.render().await;
        let failure = result.as_ref().err();
        tokenizer.metrics.record(failure.map(|failure| failure.kind), started.elapsed());
        match failure {
            None => {
                *tokenizer.record.lock() =
                    Record { answered_at: Some(Instant::now()), failures: 0 };
                tokenizer.set_fault(None);
            }
            Some(failure) if tokenizer.record.lock().shows_outage(failure, started) => {
                tokenizer.set_fault(Some(failure.cause.clone()));
            }
            Some(Failure { cause, .. }) => {
                if REFUSED.allows(Instant::now()) {
                    warn!(cause, "no tokens for a request, so the approximate index places it");
                }
            }
        }
        result.ok()
    }

    async fn render(mut self) -> Result<Tokenized, Failure> {
        let limit = self.timeout;
        let reply =
            timeout(limit, self.ask_in_turn()).await.map_err(|_| Failure::late(limit))??;
        let read = match reply.len() > INLINE_REPLY_BYTES {
            true => tokio::task::spawn_blocking(move || self.read(&reply)).await.ok().flatten(),
            false => self.read(&reply),
        };
        read.ok_or_else(|| {
            Failure::of_tokenizer(RenderFailure::Decode, "its reply has no token_ids")
        })
    }

    fn failure_of(&self, status: StatusCode) -> Failure {
        let (hint, counts) = match (status.as_u16(), self.api) {
            // These may be the request's own fault, which the engine will tell its client.
            (400 | 401 | 413 | 422 | 500, _) => ("", false),
            (404 | 405 | 501, Api::Messages | Api::Responses) => {
                ("; this vLLM cannot render that API", false)
            }
            (403, _) => ("; vLLM needs --enable-scale-out", true),
            _ => ("", true),
        };
        let is_worth_a_retry = matches!(status.as_u16(), 408 | 429 | 500..);
        let cause = format!("HTTP {status}{hint}");
        Failure { kind: RenderFailure::Status, cause, counts, is_worth_a_retry }
    }

    async fn ask_in_turn(&mut self) -> Result<Vec<u8>, Failure> {
        let Tokenizer { spec, pool, turns, .. } = &*self.tokenizer;
        let urls = spec.renderers.urls(pool, &spec.model, turns.fetch_add(1, Relaxed));
        let limit = spec.renderers.attempt_timeout().unwrap_or(self.timeout);
        let cause = "no endpoint is up and fits endpointDiscovery";
        let mut failure = Failure::of_tokenizer(RenderFailure::Connection, cause);
        for url in urls {
            match timeout(limit, self.post(&url))
                .await
                .unwrap_or_else(|_| Err(Failure::late(limit)))
            {
                Err(failed) if failed.is_worth_a_retry => failure = failed,
                result => return result,
            }
        }
        Err(failure)
    }

    async fn post(&mut self, base_url: &str) -> Result<Vec<u8>, Failure> {
        let broken = |error: &(dyn Error + 'static)| {
            Failure::of_tokenizer(RenderFailure::Connection, root_cause(error))
        };
        let url = format!("{base_url}/v1/{}/render", self.route);
        let mut request = http::Request::post(url).header(CONTENT_TYPE, "application/json");
        if let Some(value) = &self.authorization {
            request = request.header(AUTHORIZATION, value);
        }
        let request = request.body(LoanedBody::of(&self.body, CHUNK_BYTES));
        let reply = self.tokenizer.client.request(request.map_err(|error| broken(&error))?).await;
        let (head, mut body) = reply.map_err(|error| broken(&error))?.into_parts();
        if head.status != StatusCode::OK {
            return Err(self.failure_of(head.status));
        }

        let mut reply = Vec::new();
        while let Some(frame) = body.frame().await {
            let chunk = frame.map_err(|error| broken(&error))?.into_data().unwrap_or_default();
            let length = reply.len() + chunk.len();
            // The tokens take about as much again once they are parsed.
            if length > MAX_REPLY_BYTES || !self.claim.resize_if_spare(self.body.len() + 2 * length)
            {
                let cause = "its reply is over 32 MiB, or --max-buffered-bytes is half used".into();
                return Err(Failure {
                    kind: RenderFailure::Status,
                    cause,
                    counts: false,
                    is_worth_a_retry: false,
                });
            }
            reply.extend_from_slice(&chunk);
        }
        Ok(reply)
    }

    /// Parses the tokenizer's reply. Of several prompts, the first is matched and all are counted.
    fn read(&self, reply: &[u8]) -> Option<Tokenized> {
        let prompts: Result<Vec<Rendered>, _> = match self.api {
            Api::Completions => serde_json::from_slice(reply),
            _ => serde_json::from_slice(reply).map(|one| vec![one]),
        };
        let prompts = prompts.ok()?;
        let first = prompts.first()?;
        let mut marks = Vec::from_iter((!self.salt.is_empty()).then(|| Mark::new(0, &self.salt)));
        let mut items = Vec::new();
        for features in first.features.iter() {
            for (modality, ids) in &features.mm_hashes {
                let positions = features.mm_placeholders.get(modality).into_iter().flatten();
                for (position, id) in positions.zip(ids) {
                    marks.push(Mark::new(position.offset as usize, id.as_bytes()));
                    items.push(MediaItem::named(
                        modality.as_bytes(),
                        id.as_bytes(),
                        position.length,
                    ));
                }
            }
        }
        marks.sort_by_key(|mark| mark.offset);
        let keys_of = |block_tokens| {
            // An engine always computes the last token, since that yields the first output.
            let reusable = first.token_ids.split_last().map_or(&[][..], |(_, rest)| rest);
            let mut keys = Vec::new();
            Cursor::start(&self.adapter).advance(reusable, &marks, block_tokens, &mut keys);
            TokenKeys { block_tokens, keys: keys.into() }
        };
        let count = prompts.iter().map(|prompt| prompt.token_ids.len() as u32).sum();
        let media = first.features.iter().flat_map(|features| features.mm_placeholders.values());
        let span = |media: &Placeholder| media.offset..media.offset.saturating_add(media.length);
        let media_spans = media.flatten().map(span).collect();
        let media_items = MediaItem::distinct(items);
        Some(Tokenized { count, keys: self.block_tokens.map(keys_of), media_spans, media_items })
    }
}

#[cfg(test)]
mod tests;
