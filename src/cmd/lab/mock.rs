//! `usher mock`: an OpenAI-style server that runs the engine model in real time.

mod events;
mod metrics;
mod replies;
mod tokenizer;

use std::{
    convert::Infallible,
    io::{self, Write as _},
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::Context as _;
use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::{DefaultBodyLimit, State},
    http::{HeaderMap, StatusCode, Uri, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
    serve::ListenerExt as _,
};
use events::{Blocks, Publisher};
use futures_util::{Stream, StreamExt as _, future::join_all, stream};
use parking_lot::Mutex;
use replies::Reply;
use serde_json::json;
use tokenizer::Tokenizer;
use tokio::sync::{Notify, mpsc};

use super::{
    TokenLength,
    engine::{Dealer, Engine, EngineFlags, Job, Spec, Stats, Token},
};
use crate::app::flags::values;
use crate::core::payload::{Api, Request};
use crate::sources::scrape::MAX_PAGE_BYTES;
use crate::support::{
    process::{Signals, listen},
    text,
};

#[derive(Debug, clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    /// The port to serve on; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The address to listen on
    #[arg(long, value_name = "IP", default_value_t = Ipv4Addr::LOCALHOST.into())]
    bind_address: IpAddr,
    /// The model to list in /v1/models. Requests may name any
    #[arg(long, value_name = "NAME", default_value = "mock")]
    model: String,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    token_length: TokenLength,
    /// Leave cached_tokens out of usage, as vLLM does without --enable-prompt-tokens-details
    #[arg(long)]
    no_cached_tokens: bool,
    /// Keep no prefix cache
    #[arg(long)]
    no_prefix_caching: bool,
    /// Simulate no engine, but answer at once, with tokens this far apart
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    #[arg(conflicts_with_all = ["speed", "no_prefix_caching", "kv_tokens"])]
    #[arg(conflicts_with_all = ["preset", "host_tier", "host_tokens", "scale"])]
    token_interval: Option<Duration>,
    /// Serve this saved scrape on /metrics, whole, whatever the load or the query
    #[arg(long, value_name = "FILE")]
    metrics_file: Option<PathBuf>,
    /// Publish KV-cache events on this port, as vLLM does; each further rank takes the next
    #[arg(long, value_name = "PORT", conflicts_with_all = ["token_interval", "no_prefix_caching"])]
    kv_events_port: Option<u16>,
    /// Replay missed KV-cache events on this port
    #[arg(long, value_name = "PORT", requires = "kv_events_port")]
    kv_replay_port: Option<u16>,
}

const BLOCK_TOKENS: u32 = 16;
const DEFAULT_OUTPUT_TOKENS: u32 = 16;
const RANK_HEADER: &str = "x-data-parallel-rank";

struct Listener {
    tokens: mpsc::UnboundedSender<Token>,
    /// The prompt's blocks, if KV events are published.
    blocks: Option<Blocks>,
}

struct Rank {
    engine: Mutex<Engine<Listener>>,
    /// As in vLLM, the gauges move only when a step ends.
    published: Mutex<Stats>,
    has_work: Notify,
    publisher: Option<Arc<Publisher>>,
}

struct Mock {
    model: String,
    spec: Spec,
    tokenizer: Tokenizer,
    ranks: Vec<Rank>,
    dealer: Mutex<Dealer>,
    reports_cached_tokens: bool,
    token_interval: Option<Duration>,
    saved_page: Option<Bytes>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut signals = Signals::new()?;
    let listener = listen::bind(Some(args.bind_address), args.port, "--port")?;
    let spec = Spec { caches_prefixes: !args.no_prefix_caching, ..args.engine.spec(BLOCK_TOKENS) };
    let read = |path: PathBuf| {
        let page = text::read_file(&path, MAX_PAGE_BYTES as u64);
        page.map(Bytes::from).with_context(|| format!("--metrics-file {path:?}"))
    };
    let topic = format!("kv@{}@{}", listener.local_addr()?, args.model);
    let start_rank = |rank: u16| -> anyhow::Result<Rank> {
        let bind = |port: u16, flag| {
            let port = port.checked_add(if port == 0 { 0 } else { rank });
            let port = port.with_context(|| format!("{flag} leaves no port for rank {rank}"))?;
            listen::bind(Some(args.bind_address), port, flag)
        };
        let live = args.kv_events_port.map(|port| bind(port, "--kv-events-port")).transpose()?;
        let replay = args.kv_replay_port.map(|port| bind(port, "--kv-replay-port")).transpose()?;
        Ok(Rank {
            engine: Mutex::new(Engine::new(spec)),
            published: Mutex::default(),
            has_work: Notify::new(),
            publisher: live.map(|live| Publisher::start(topic.clone(), rank, live, replay)),
        })
    };
    let mock = Arc::new(Mock {
        ranks: (0..args.engine.ranks).map(start_rank).collect::<Result<_, _>>()?,
        dealer: Mutex::default(),
        model: args.model,
        spec,
        tokenizer: Tokenizer::new(args.token_length),
        reports_cached_tokens: !args.no_cached_tokens,
        token_interval: args.token_interval,
        saved_page: args.metrics_file.map(read).transpose()?,
    });
    let router = Router::new()
        .route("/health", get(async || ()))
        .route("/metrics", get(metrics::page))
        .route("/metrics/", get(metrics::page))
        .route("/v1/models", get(list_models))
        .fallback(infer)
        .layer(DefaultBodyLimit::max(128 << 20))
        .with_state(Arc::clone(&mock));
    writeln!(io::stdout(), "simulated model server at http://{}", listener.local_addr()?)?;
    let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
    tokio::select! {
        result = axum::serve(listener, router) => result?,
        _ = join_all(mock.ranks.iter().map(run_engine)) => {}
        _ = signals.next() => {}
    }
    Ok(())
}

async fn run_engine(rank: &Rank) {
    let mut due = tokio::time::Instant::now();
    loop {
        if rank.engine.lock().is_idle() {
            rank.has_work.notified().await;
            due = tokio::time::Instant::now();
        }
        let (mut tokens, mut stored) = (Vec::new(), Vec::new());
        rank.engine.lock().abort(|listener| listener.tokens.is_closed());
        due += rank.engine.lock().step(|listener, token| {
            tokens.push((listener.tokens.clone(), token));
            let blocks = listener.blocks.as_ref().filter(|_| token.index == 0);
            let on_gpu = token.cached_tokens - token.host_tokens;
            stored.extend(blocks.and_then(|blocks| blocks.stored_after(on_gpu)));
        });
        if let Some(publisher) = &rank.publisher {
            publisher.publish(stored, rank.engine.lock().take_evictions());
        }
        tokio::time::sleep_until(due).await;
        *rank.published.lock() = rank.engine.lock().stats();
        // A client that has left is aborted before the next step.
        tokens.into_iter().for_each(|(listener, token)| _ = listener.send(token));
    }
}

async fn list_models(State(mock): State<Arc<Mock>>) -> Json<serde_json::Value> {
    let model = json!({"id": mock.model, "object": "model", "created": 0, "owned_by": "usher"});
    Json(json!({"object": "list", "data": [model]}))
}

async fn infer(
    State(mock): State<Arc<Mock>>,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let Some(api) = Some(Api::of_path(uri.path())).filter(Reply::is_simulated) else {
        return error(StatusCode::NOT_FOUND, format!("{} is not simulated", uri.path()));
    };
    let request = match Request::scan(api, &body) {
        Ok(request) => request,
        Err(problem) => return error(StatusCode::BAD_REQUEST, problem.locate(&body).to_string()),
    };
    let prompt_tokens = mock.tokenizer.count(&request.prompt);
    let output_tokens = match api {
        Api::Embeddings => 1,
        _ => request.max_tokens.unwrap_or(DEFAULT_OUTPUT_TOKENS).max(1),
    };
    let limit = Engine::<Listener>::max_length(mock.spec);
    if prompt_tokens == 0 {
        return error(StatusCode::BAD_REQUEST, "the request has no prompt".into());
    } else if prompt_tokens.saturating_add(output_tokens) > limit {
        return error(StatusCode::BAD_REQUEST, format!("the context holds only {limit} tokens"));
    }
    if uri.path().ends_with("/render") {
        let rendered = json!({"token_ids": mock.tokenizer.ids(&request.prompt)});
        return Json(if api == Api::Chat { rendered } else { json!([rendered]) }).into_response();
    }
    let rank = match mock.rank_for(&headers) {
        Ok(rank) => rank,
        Err(message) => return error(StatusCode::BAD_REQUEST, message),
    };
    let mut tokens = match mock.token_interval {
        Some(interval) => paced_tokens(interval, output_tokens).boxed(),
        None => modelled_tokens(rank, mock.tokenizer, &request, output_tokens).boxed(),
    };

    let model = if request.model.is_empty() { &mock.model } else { &request.model };
    let reply = Reply::new(api, model, prompt_tokens, &body, mock.reports_cached_tokens);
    if request.stream && api != Api::Embeddings {
        let events = tokens.map(move |token| Ok::<_, Infallible>(reply.events(token)));
        return ([(CONTENT_TYPE, "text/event-stream")], Body::from_stream(events)).into_response();
    }
    while let Some(token) = tokens.next().await {
        if token.is_last {
            return Json(reply.document(token)).into_response();
        }
    }
    error(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping".into())
}

impl Mock {
    /// As in vLLM, a header that is no number is ignored, and one out of range is an error.
    fn rank_for(&self, headers: &HeaderMap) -> Result<&Rank, String> {
        let named = headers.get(RANK_HEADER).and_then(|value| value.to_str().ok()?.parse().ok());
        let Some::<i128>(named) = named else {
            let loads: Vec<_> = self.ranks.iter().map(|rank| rank.engine.lock().stats()).collect();
            return Ok(&self.ranks[self.dealer.lock().deal(&loads)]);
        };
        let rank = usize::try_from(named).ok().and_then(|named| self.ranks.get(named));
        let count = self.ranks.len();
        rank.ok_or_else(|| format!("data_parallel_rank {named} is out of range [0, {count})."))
    }
}

fn modelled_tokens(
    rank: &Rank,
    tokenizer: Tokenizer,
    request: &Request,
    count: u32,
) -> impl Stream<Item = Token> + use<> {
    let blocks = tokenizer.blocks(request);
    let (sender, mut tokens) = mpsc::unbounded_channel();
    let announced = rank.publisher.is_some().then(|| Blocks {
        tokens: tokenizer.ids(&request.prompt),
        hashes: blocks.clone(),
        salt: String::from_utf8_lossy(&request.cache_salt).into_owned(),
    });
    let listener = Listener { tokens: sender, blocks: announced };
    rank.engine.lock().submit(Job::new(listener, tokenizer.count(&request.prompt), blocks, count));
    rank.has_work.notify_one();
    stream::poll_fn(move |cx| tokens.poll_recv(cx))
}

fn paced_tokens(interval: Duration, count: u32) -> impl Stream<Item = Token> {
    stream::iter(0..count).then(move |index| async move {
        if index > 0 && !interval.is_zero() {
            tokio::time::sleep(interval).await;
        }
        Token { index, is_last: index + 1 == count, cached_tokens: 0, host_tokens: 0 }
    })
}

fn error(status: StatusCode, message: String) -> Response {
    let error =
        json!({"message": message, "type": "invalid_request_error", "code": status.as_u16()});
    (status, Json(json!({"error": error}))).into_response()
}
