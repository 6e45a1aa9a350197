//! `usher mock`: an OpenAI-style server that runs the engine model in real time.

mod metrics;
mod replies;

use std::{
    convert::Infallible,
    io::{self, Write as _},
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::{DefaultBodyLimit, State},
    http::{StatusCode, Uri, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
    serve::ListenerExt as _,
};
use futures_util::{StreamExt as _, stream};
use parking_lot::Mutex;
use replies::Reply;
use serde_json::json;
use tokio::sync::{Notify, mpsc};

use super::engine::{Engine, Job, Spec, Stats, Token};
use crate::{
    app::{Signals, listen},
    payload::{Api, MediaCosts, Parsers, Request},
    prefix::hash_blocks,
};

#[derive(Debug, clap::Args)]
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
    /// The size of the KV cache
    #[arg(long, value_name = "N", default_value_t = 400_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(64..=1 << 28))]
    kv_tokens: u32,
    /// 1 is roughly an 8B model on an H100; 0.5 takes twice as long
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0, value_parser = speed)]
    speed: f64,
}

fn speed(text: &str) -> Result<f64, &'static str> {
    let speed = text.parse().ok().filter(|speed| (0.001..=1e6).contains(speed));
    speed.ok_or("expected a number from 0.001 to 1000000")
}

const BLOCK_TOKENS: u32 = 16;
const DEFAULT_OUTPUT_TOKENS: u32 = 16;

type Listener = mpsc::UnboundedSender<Token>;

struct Mock {
    model: String,
    spec: Spec,
    engine: Mutex<Engine<Listener>>,
    /// As in vLLM, the gauges move only when a step ends.
    published: Mutex<Stats>,
    has_work: Notify,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut signals = Signals::new()?;
    let listener = listen::bind(Some(args.bind_address), args.port, "--port")?;
    let spec = Spec { kv_tokens: args.kv_tokens, block_tokens: BLOCK_TOKENS, speed: args.speed };
    let mock = Arc::new(Mock {
        model: args.model,
        spec,
        engine: Mutex::new(Engine::new(spec)),
        published: Mutex::default(),
        has_work: Notify::new(),
    });
    let router = Router::new()
        .route("/health", get(async || ()))
        .route("/metrics", get(metrics::page))
        .route("/v1/models", get(list_models))
        .fallback(infer)
        .layer(DefaultBodyLimit::max(128 << 20))
        .with_state(Arc::clone(&mock));
    writeln!(io::stdout(), "simulated model server at http://{}", listener.local_addr()?)?;
    let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
    tokio::select! {
        result = axum::serve(listener, router) => result?,
        () = run_engine(&mock) => {}
        _ = signals.next() => {}
    }
    Ok(())
}

async fn run_engine(mock: &Mock) {
    let mut due = tokio::time::Instant::now();
    loop {
        if mock.engine.lock().is_idle() {
            mock.has_work.notified().await;
            due = tokio::time::Instant::now();
        }
        let mut tokens = Vec::new();
        mock.engine.lock().abort(Listener::is_closed);
        due += mock.engine.lock().step(|listener, token| tokens.push((listener.clone(), token)));
        tokio::time::sleep_until(due).await;
        *mock.published.lock() = mock.engine.lock().stats();
        // A client that has left is aborted before the next step.
        tokens.into_iter().for_each(|(listener, token)| _ = listener.send(token));
    }
}

async fn list_models(State(mock): State<Arc<Mock>>) -> Json<serde_json::Value> {
    let model = json!({"id": mock.model, "object": "model", "created": 0, "owned_by": "usher"});
    Json(json!({"object": "list", "data": [model]}))
}

async fn infer(State(mock): State<Arc<Mock>>, uri: Uri, body: Bytes) -> Response {
    let Some(api) = Parsers::ALL.api_of(uri.path()).filter(Reply::is_simulated) else {
        return error(StatusCode::NOT_FOUND, format!("{} is not simulated", uri.path()));
    };
    let request = match Request::scan(api, &body, &MediaCosts::default()) {
        Ok(request) => request,
        Err(problem) => return error(StatusCode::BAD_REQUEST, problem.locate(&body).to_string()),
    };
    let prompt_tokens = request.prompt.tokens();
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
    let blocks = hash_blocks(
        &request.prompt,
        &request.model,
        &request.cache_salt,
        BLOCK_TOKENS,
        (prompt_tokens / BLOCK_TOKENS) as usize,
    );

    let (listener, mut tokens) = mpsc::unbounded_channel();
    mock.engine.lock().submit(Job { tag: listener, prompt_tokens, blocks, output_tokens });
    mock.has_work.notify_one();

    let model = if request.model.is_empty() { &mock.model } else { &request.model };
    let reply = Reply::new(api, model, prompt_tokens, &body);
    let mut tokens = stream::poll_fn(move |cx| tokens.poll_recv(cx));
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

fn error(status: StatusCode, message: String) -> Response {
    let error =
        json!({"message": message, "type": "invalid_request_error", "code": status.as_u16()});
    (status, Json(json!({"error": error}))).into_response()
}
