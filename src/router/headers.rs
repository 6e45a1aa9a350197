//! The HTTP headers that the endpoint picker protocol defines.

use std::{borrow::Cow, net::SocketAddr, time::Duration};

use twox_hash::XxHash3_64;

use crate::core::{
    payload::{AudioHints, Framing, VideoHints},
    scheduler::{Assignment, FIRST_TOKEN_SLO, HeaderLookup, PER_TOKEN_SLO, Stage},
};
use crate::support::text;

pub const DESTINATION: &str = "x-gateway-destination-endpoint";
pub const SUBSET: &str = "x-gateway-destination-endpoint-subset";
pub const SERVED: &str = "x-gateway-destination-endpoint-served";
pub const DROPPED_REASON: &str = "x-llm-d-request-dropped-reason";
pub const QUEUE_DURATION: &str = "x-llm-d-flow-queue-duration-ms";
pub const REQUEST_ID: &str = "x-request-id";
/// Each can say that a request's body is compressed. The second is SGLang's.
pub const COMPRESSION: [&str; 2] = ["content-encoding", "x-body-compressed"];

// The newer name comes first, and wins even when it is empty.
const MODEL_REWRITE: [&str; 2] = ["x-llm-d-model-name-rewrite", "x-gateway-model-name-rewrite"];
pub const OBJECTIVE: [&str; 2] = ["x-llm-d-inference-objective", "x-gateway-inference-objective"];
pub const FAIRNESS: [&str; 2] =
    ["x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id"];

const CREDENTIALS: [&str; 5] =
    ["authorization", "proxy-authorization", "cookie", "api-key", "x-api-key"];

/// Limits on a whole request, with their units in seconds. OpenAI's and Anthropic's SDKs send the first two.
const TIME_LIMITS: [(&str, f64); 5] = [
    ("x-stainless-timeout", 1.0),
    ("x-stainless-read-timeout", 1.0),
    ("x-envoy-expected-rq-timeout-ms", 1e-3),
    ("x-envoy-upstream-rq-timeout-ms", 1e-3),
    ("x-envoy-upstream-rq-per-try-timeout-ms", 1e-3),
];

const QUEUE_TTL: &str = "x-llm-d-inference-ttl";

// A pod's sidecar connects to the addresses in these. Older sidecars know only the second name.
const PREFILLER: &[&str] = &["x-llm-d-prefiller-host-port", "x-prefiller-host-port"];
const ENCODERS: &[&str] = &["x-llm-d-encoder-hosts-ports", "x-encoder-hosts-ports"];
const CACHE_SOURCE: &[&str] = &["x-llm-d-kv-cache-source-host-port", "x-kv-cache-source-host-port"];
const RANK: &str = "x-data-parallel-host-port";
const FOR_SIDECAR: [&[&str]; 4] = [PREFILLER, ENCODERS, CACHE_SOURCE, &[RANK]];

/// Names a data-parallel rank behind one port, in vLLM and SGLang.
const ENGINE_RANK: &str = "x-data-parallel-rank";

const VIDEO: [&str; 3] =
    ["x-llm-d-video-fps", "x-llm-d-video-duration-seconds", "x-llm-d-video-resolution"];
const AUDIO: [&str; 2] = ["x-llm-d-audio-duration-seconds", "x-llm-d-audio-bytes-per-second"];

/// Headers that only the picker reads or sets. A client's copy never reaches a pod.
const CONTROL: [&[&str]; 10] = [
    &[ENGINE_RANK, "x-override-routed-dp-rank", "x-override-disagg-prefill-dp-rank"],
    &MODEL_REWRITE,
    &FAIRNESS,
    &[SUBSET, SERVED, DROPPED_REASON, QUEUE_DURATION],
    &OBJECTIVE,
    &FIRST_TOKEN_SLO,
    &PER_TOKEN_SLO,
    &VIDEO,
    &AUDIO,
    &[QUEUE_TTL, "x-llm-d-pin-host-port", "x-llm-d-revision-decision-id"],
];

/// Every header by which a client could choose its tenant, priority, model or server.
pub fn steering() -> impl Iterator<Item = &'static str> {
    CONTROL.into_iter().chain(FOR_SIDECAR).flatten().copied().chain([DESTINATION])
}

fn positive(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|&number| number > 0.0)
}

pub fn list<'a>(addresses: impl Iterator<Item = &'a SocketAddr>) -> String {
    Vec::from_iter(addresses.map(SocketAddr::to_string)).join(",")
}

/// The headers that tell the destination which rank to use, and which other endpoints to call.
pub fn for_pod(assignment: &Assignment) -> Vec<(&'static str, String)> {
    let helpers = |stage| {
        let parts = assignment.helpers.iter().filter(|helper| helper.stage == stage);
        list(parts.map(|helper| &helper.endpoint.target.address))
    };
    let primary_port = assignment.features.policy.handler.primary_port;
    let rank = primary_port.map(|_| &assignment.endpoint.target.address);
    let all = [
        (PREFILLER, helpers(Stage::Prefill)),
        (ENCODERS, helpers(Stage::Encode)),
        (&[RANK], list(rank.into_iter())),
        (&[ENGINE_RANK], assignment.rank.map(|rank| rank.to_string()).unwrap_or_default()),
        (CACHE_SOURCE, list(assignment.cache_source.iter())),
    ];
    let given = all.iter().filter(|(_, value)| !value.is_empty());
    given.flat_map(|(names, value)| names.iter().map(|&name| (name, value.clone()))).collect()
}

#[derive(Debug, Default)]
pub struct Headers(pub Vec<(String, Vec<u8>)>);

impl Headers {
    pub fn get(&self, name: &str) -> Option<Cow<'_, str>> {
        let (_, value) = self.0.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?;
        Some(String::from_utf8_lossy(value))
    }

    pub fn held_bytes(&self) -> usize {
        let text = self.0.iter().map(|(name, value)| name.len() + value.len());
        size_of_val(&*self.0) + text.sum::<usize>()
    }

    fn first_of(&self, names: &[&str]) -> Option<Cow<'_, str>> {
        names.iter().find_map(|name| self.get(name))
    }

    pub fn path(&self) -> Option<Cow<'_, str>> {
        self.first_of(&[":path", "x-original-path", "x-forwarded-path"])
    }

    /// True if the gateway sends no `:path`. Such a gateway only asks for a destination, then
    /// closes its side of the stream and shows no reply.
    pub fn is_from_bare_gateway(&self) -> bool {
        self.get(":path").is_none()
    }

    /// True for NGINX Gateway Fabric, which takes one address and ignores every other change.
    pub fn is_from_nginx(&self) -> bool {
        self.is_from_bare_gateway() && self.get("x-epp-host").is_some()
    }

    pub fn video_hints(&self) -> VideoHints {
        let [fps, seconds, size] = VIDEO.map(|name| self.get(name));
        let pixels = |(width, height)| Some((positive(width)? * positive(height)?) as u64);
        VideoHints {
            fps: fps.and_then(|text| positive(&text)),
            seconds: seconds.and_then(|text| positive(&text)),
            pixels: size.as_deref().and_then(|text| text.split_once(['x', 'X'])).and_then(pixels),
        }
    }

    pub fn audio_hints(&self) -> AudioHints {
        let [seconds, bytes_per_second] = AUDIO.map(|name| positive(&self.get(name)?));
        AudioHints { seconds, bytes_per_second }
    }

    /// True for a protocol upgrade, which keeps the stream open but sends no body until answered.
    pub fn is_upgrade(&self) -> bool {
        match self.get(":method").as_deref() {
            Some("CONNECT") => true,
            Some("GET") => self.get("upgrade").is_some(),
            // Some clients offer h2c on a POST.
            None => self.get("upgrade").is_some_and(|to| to.eq_ignore_ascii_case("websocket")),
            Some(_) => false,
        }
    }

    pub fn model_rewrite(&self) -> Option<String> {
        self.first_of(&MODEL_REWRITE).filter(|name| !name.is_empty()).map(Cow::into_owned)
    }

    pub fn objective(&self) -> Option<Cow<'_, str>> {
        self.first_of(&OBJECTIVE)
    }

    /// The fairness header, or else the first of `fallbacks` that has a value.
    pub fn fairness_id(&self, fallbacks: &[String]) -> Option<Cow<'_, str>> {
        let others = fallbacks.iter().filter_map(|name| {
            let value = self.get(name).filter(|value| !value.is_empty())?;
            // The id appears in metrics and logs, so a credential is hashed.
            Some(match CREDENTIALS.iter().any(|secret| name.eq_ignore_ascii_case(secret)) {
                true => format!("{:016x}", XxHash3_64::oneshot(value.as_bytes())).into(),
                false => value,
            })
        });
        self.first_of(&FAIRNESS).into_iter().chain(others).find(|id| !id.is_empty())
    }

    /// The destination that another picker chose for the request.
    pub fn destination(&self) -> Option<SocketAddr> {
        self.get(DESTINATION)?.split(',').next()?.trim().parse().ok()
    }

    /// The endpoint behind a destination. It differs if a sidecar forwards to one of its ranks.
    pub fn endpoint_behind(&self, destination: SocketAddr) -> SocketAddr {
        let rank = self.get(RANK).and_then(|rank| rank.parse::<SocketAddr>().ok());
        rank.filter(|_| self.destination() == Some(destination)).unwrap_or(destination)
    }

    pub fn first_token_objective(&self) -> Option<Duration> {
        let milliseconds: f64 = self.first_of(&FIRST_TOKEN_SLO)?.trim().parse().ok()?;
        (0.0..1e12).contains(&milliseconds).then(|| Duration::from_secs_f64(milliseconds / 1e3))
    }

    /// The client's limit on time in the queue. An invalid value is ignored.
    /// The shortest time that the client or the gateway says it will wait for a first token. Of a
    /// limit on the whole request, half is left for the reply.
    pub fn first_token_limit(&self) -> Option<Duration> {
        let in_seconds = |(name, unit): (&str, f64)| {
            let count: f64 = self.get(name)?.trim().parse().ok()?;
            (count > 0.0 && count < 1e9).then(|| Duration::from_secs_f64(count * unit / 2.0))
        };
        let limits = TIME_LIMITS.into_iter().filter_map(in_seconds);
        limits.chain(self.first_token_objective()).chain(self.queue_ttl()).min()
    }

    pub fn queue_ttl(&self) -> Option<Duration> {
        text::parse_duration(self.get(QUEUE_TTL)?.trim()).filter(|ttl| !ttl.is_zero())
    }

    /// The names of the request's headers that must not reach a pod.
    pub fn control_headers(&self) -> impl Iterator<Item = &'static str> {
        self.present(&CONTROL).chain(self.sidecar_headers())
    }

    /// The names of the request's headers that give a host for a sidecar to call.
    pub fn sidecar_headers(&self) -> impl Iterator<Item = &'static str> {
        self.present(&FOR_SIDECAR)
    }

    fn present(&self, names: &'static [&[&str]]) -> impl Iterator<Item = &'static str> {
        names.iter().copied().flatten().copied().filter(|name| self.get(name).is_some())
    }

    pub fn status(&self) -> Option<u16> {
        self.get(":status")?.parse().ok()
    }

    /// The framing of the reply's body; `None` if the content type does not tell.
    pub fn framing(&self) -> Option<Framing> {
        if self.is_compressed() {
            return Some(Framing::Opaque);
        }
        Framing::of_content_type(&self.get("content-type")?)
    }

    fn is_compressed(&self) -> bool {
        self.coding_in("content-encoding").is_some()
    }

    pub fn request_compression(&self) -> Option<Cow<'_, str>> {
        COMPRESSION.iter().find_map(|name| self.coding_in(name))
    }

    fn coding_in(&self, name: &str) -> Option<Cow<'_, str>> {
        self.get(name)
            .filter(|coding| !coding.is_empty() && !coding.eq_ignore_ascii_case("identity"))
    }

    pub fn content_length(&self) -> Option<usize> {
        self.get("content-length")?.parse().ok()
    }
}

impl HeaderLookup for Headers {
    fn header(&self, name: &str) -> Option<Cow<'_, str>> {
        self.get(name)
    }
}
