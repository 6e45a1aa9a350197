//! Plays Envoy's part against an exchange.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Waker},
    time::{Duration, Instant},
};

use envoy_types::pb::{
    envoy::{
        config::core::v3::{HeaderMap, HeaderValue, Metadata},
        extensions::filters::http::ext_proc::v3::processing_mode::BodySendMode as Mode,
        service::ext_proc::v3::{
            CommonResponse, HttpBody, HttpHeaders, HttpTrailers, ProcessingRequest,
            ProcessingResponse, ProtocolConfiguration, body_mutation::Mutation,
            processing_request::Request, processing_response::Response,
        },
    },
    google::protobuf::{ListValue, Struct, Value, value::Kind},
};
use prost::Message as _;

use crate::app::flags::ServeFlags;
use crate::core::scheduler::RequestFeatures;
use crate::extproc::{
    Exchange, Settings,
    codec::{Inbound, Outbound},
    metadata,
};
use crate::router::{Budget, ParseJob, Router};
use crate::telemetry::Metrics;
use crate::testing::{policy, pool_of};

pub const MAX_BODY: usize = 1 << 20;
pub const MAX_LABEL_SETS: usize = 10;

pub struct Rig(pub Arc<Router>, pub Arc<Budget>);

impl Rig {
    pub fn new(endpoints: usize) -> Self {
        Self::configured("", endpoints)
    }

    pub fn configured(config: &str, endpoints: usize) -> Self {
        let metrics = Metrics::new(MAX_LABEL_SETS);
        let router = Router::new(pool_of(endpoints), policy(config), metrics, Default::default());
        Self(Arc::new(router), Budget::new(MAX_BODY))
    }

    pub fn stream(&self) -> Stream {
        self.stream_with(|settings| settings.requests_usage = false)
    }

    pub fn stream_with(&self, change: impl FnOnce(&mut Settings)) -> Stream {
        let mut settings =
            Settings { budget: Arc::clone(&self.1), ..Settings::with_limit(MAX_BODY) };
        change(&mut settings);
        let now = Instant::now();
        Stream { exchange: Exchange::new(Arc::clone(&self.0), Arc::new(settings), now), now }
    }

    /// Runs one chat request through to the end of its reply.
    pub fn complete(&self, headers: &[(&str, &str)], body: &str, code: u16, reply: &str) {
        let mut stream = self.stream();
        stream.request(super::CHAT, headers, body);
        stream.send(status(code, &[]));
        stream.send(download(reply, true));
    }

    pub fn in_flight(&self) -> Vec<u32> {
        self.0.pool.members().iter().map(|endpoint| endpoint.in_flight.load(Relaxed)).collect()
    }

    pub fn page(&self) -> String {
        ServeFlags::default().metrics_view().render(&self.0, Instant::now())
    }

    /// The value of the first series that starts with `prefix`.
    pub fn metric(&self, prefix: &str) -> Option<f64> {
        let page = self.page();
        let line = page.lines().find(|line| line.starts_with(prefix))?;
        Some(line.rsplit(' ').next().unwrap().parse().unwrap())
    }
}

pub struct Stream {
    exchange: Exchange,
    pub now: Instant,
}

impl Stream {
    pub fn send(&mut self, message: ProcessingRequest) -> Vec<Reply> {
        let message = Inbound::decode(message.encode_to_vec().into()).unwrap();
        if let Some(parse_job) = self.exchange.handle(message, self.now) {
            self.exchange.handle_parsed(parse_job.run(), self.now);
        }
        self.replies()
    }

    pub fn end_upload_unparsed(mut self) -> ParseJob {
        self.exchange.end_upload(false).unwrap().unwrap()
    }

    pub fn features(&self) -> &RequestFeatures {
        &self.exchange.tracker.as_ref().unwrap().assignment().features
    }

    pub fn held_by_features(&self) -> usize {
        self.features().held_bytes()
    }

    pub fn takes_no_messages(&self) -> bool {
        self.exchange.takes_no_messages()
    }

    /// Fires the exchange's idle timeout, if it has one.
    pub fn fall_silent(&mut self) -> Vec<Reply> {
        if self.exchange.idle_timeout().is_some()
            && let Some(parse_job) = self.exchange.handle_idle_timeout(self.now)
        {
            self.exchange.handle_parsed(parse_job.run(), self.now);
        }
        self.replies()
    }

    /// Lets time pass, and flow control act.
    pub fn wait(&mut self, time: Duration) -> Vec<Reply> {
        self.now += time;
        while self.exchange.router.settle_one(self.now) {}
        let _ = self.exchange.poll_queue(&mut Context::from_waker(Waker::noop()), || self.now);
        self.replies()
    }

    fn replies(&mut self) -> Vec<Reply> {
        let through_the_wire = |message: Outbound| {
            let mut bytes = Vec::new();
            message.encode(&mut bytes);
            Reply::from(ProcessingResponse::decode(&*bytes).unwrap())
        };
        std::iter::from_fn(|| self.exchange.poll_message()).map(through_the_wire).collect()
    }

    pub fn request(&mut self, path: &str, headers: &[(&str, &str)], body: &str) -> Vec<Reply> {
        let mut replies = self.send(post(path, headers));
        replies.extend(self.send(upload(body, true)));
        replies
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.exchange.handle_close(self.now);
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub kind: &'static str,
    pub set: BTreeMap<String, String>,
    pub removed: Vec<String>,
    pub body: Option<String>,
    pub ends: bool,
    pub clears_route: bool,
    pub status: Option<i32>,
    metadata: Option<Struct>,
}

impl Reply {
    /// The destination header's value, which the metadata must repeat.
    pub fn destination(&self) -> &str {
        let header = &self.set["x-gateway-destination-endpoint"];
        assert_eq!(self.metadata, Some(metadata::destination(header.clone(), &Vec::new())));
        header
    }

    pub fn message(&self) -> String {
        let body: serde_json::Value = serde_json::from_str(self.body.as_ref().unwrap()).unwrap();
        body["error"]["message"].as_str().unwrap().to_owned()
    }
}

impl From<ProcessingResponse> for Reply {
    fn from(message: ProcessingResponse) -> Self {
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        let mut reply = Self { metadata: message.dynamic_metadata, ..Self::default() };
        let (kind, common) = match message.response.unwrap() {
            Response::RequestHeaders(answer) => ("request headers", answer.response),
            Response::ResponseHeaders(answer) => ("response headers", answer.response),
            Response::RequestBody(answer) => ("request body", answer.response),
            Response::ResponseBody(answer) => ("response body", answer.response),
            Response::RequestTrailers(_) => ("request trailers", None),
            Response::ResponseTrailers(_) => ("response trailers", None),
            Response::ImmediateResponse(refusal) => {
                reply.status = refusal.status.map(|status| status.code);
                reply.body = Some(text(refusal.body));
                let header_mutation = refusal.headers;
                ("refusal", Some(CommonResponse { header_mutation, ..Default::default() }))
            }
            other => panic!("unexpected {other:?}"),
        };
        let common = common.unwrap_or_default();
        let mutation = common.header_mutation.unwrap_or_default();
        let set = mutation.set_headers.into_iter().filter_map(|option| option.header);
        match common.body_mutation.and_then(|body| body.mutation) {
            Some(Mutation::StreamedResponse(chunk)) => {
                (reply.body, reply.ends) = (Some(text(chunk.body)), chunk.end_of_stream);
            }
            Some(Mutation::Body(body)) => reply.body = Some(text(body)),
            Some(Mutation::ClearBody(_)) => reply.body = Some(String::new()),
            None => {}
        }
        Self {
            kind,
            set: set.map(|header| (header.key, text(header.raw_value))).collect(),
            removed: mutation.remove_headers,
            clears_route: common.clear_route_cache,
            ..reply
        }
    }
}

fn message(request: Request) -> ProcessingRequest {
    ProcessingRequest { request: Some(request), ..Default::default() }
}

fn header_list(pairs: &[(&str, &str)], end_of_stream: bool) -> HttpHeaders {
    let header = |&(key, value): &(&str, &str)| HeaderValue {
        key: key.into(),
        raw_value: value.into(),
        ..Default::default()
    };
    let headers = Some(HeaderMap { headers: pairs.iter().map(header).collect() });
    HttpHeaders { headers, end_of_stream, ..Default::default() }
}

fn chunk(text: &str, end_of_stream: bool) -> HttpBody {
    HttpBody { body: text.into(), end_of_stream, ..Default::default() }
}

pub fn headers(pairs: &[(&str, &str)], ends: bool) -> ProcessingRequest {
    message(Request::RequestHeaders(header_list(pairs, ends)))
}

pub fn post(path: &str, more: &[(&str, &str)]) -> ProcessingRequest {
    headers(&[&[(":method", "POST"), (":path", path)], more].concat(), false)
}

pub fn status(code: u16, more: &[(&str, &str)]) -> ProcessingRequest {
    let code = code.to_string();
    message(Request::ResponseHeaders(header_list(&[&[(":status", &*code)], more].concat(), false)))
}

pub fn list_models() -> ProcessingRequest {
    headers(&[(":path", "/v1/models")], true)
}

pub fn upload(text: &str, ends: bool) -> ProcessingRequest {
    message(Request::RequestBody(chunk(text, ends)))
}

pub fn upload_bytes(body: &[u8], end_of_stream: bool) -> ProcessingRequest {
    message(Request::RequestBody(HttpBody {
        body: body.into(),
        end_of_stream,
        ..Default::default()
    }))
}

pub fn download(text: &str, ends: bool) -> ProcessingRequest {
    message(Request::ResponseBody(chunk(text, ends)))
}

pub fn request_trailers() -> ProcessingRequest {
    message(Request::RequestTrailers(HttpTrailers::default()))
}

pub fn response_trailers() -> ProcessingRequest {
    message(Request::ResponseTrailers(HttpTrailers::default()))
}

pub fn in_modes(request: Mode, response: Mode, first: ProcessingRequest) -> ProcessingRequest {
    let config = ProtocolConfiguration {
        request_body_mode: request.into(),
        response_body_mode: response.into(),
        ..Default::default()
    };
    ProcessingRequest { protocol_config: Some(config), ..first }
}

fn protobuf(json: &serde_json::Value) -> Value {
    let kind = match json {
        serde_json::Value::String(text) => Kind::StringValue(text.clone()),
        serde_json::Value::Array(items) => {
            Kind::ListValue(ListValue { values: items.iter().map(protobuf).collect() })
        }
        other => Kind::NumberValue(other.as_f64().unwrap()),
    };
    Value { kind: Some(kind) }
}

fn one_field(namespace: &str, key: &str, value: &serde_json::Value) -> Metadata {
    let fields = Struct { fields: [(key.into(), protobuf(value))].into() };
    Metadata { filter_metadata: [(namespace.into(), fields)].into(), ..Default::default() }
}

pub fn subset_hint(value: &serde_json::Value) -> Metadata {
    one_field("envoy.lb.subset_hint", "x-gateway-destination-endpoint-subset", value)
}

pub fn served(address: &str) -> Metadata {
    one_field("envoy.lb", "x-gateway-destination-endpoint-served", &address.into())
}
