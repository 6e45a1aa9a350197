//! One OpenTelemetry span for each request, between the caller's and the engine's.

mod export;
mod settings;

use std::{
    collections::HashMap,
    env,
    time::{Duration, SystemTime},
};

use opentelemetry::{
    Context, KeyValue,
    propagation::TextMapPropagator as _,
    trace::{SpanBuilder, SpanKind, Status, TraceContextExt as _, TracerProvider as _},
};
use opentelemetry_sdk::{
    Resource,
    propagation::TraceContextPropagator,
    trace::{SdkTracer, SdkTracerProvider},
};
use settings::Settings;
use tracing::{info, warn};

use super::Decision;
use crate::core::scheduler::HeaderLookup;

#[derive(Debug)]
pub struct Tracer {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

impl Tracer {
    /// The tracer that the `OTEL_` variables describe; `None` unless they ask for OTLP. They are
    /// often set for a whole cluster, so no mistake in them keeps usher from serving.
    pub fn from_environment() -> Option<Self> {
        let Settings { sampler, names_service, collector } =
            Settings::read(&|name| env::var(name).ok())?;
        let exporter = export::Exporter::new(collector)
            .inspect_err(|error| warn!("nothing is traced; check the OTEL_ variables: {error:#}"))
            .ok()?;
        let mut resource = Resource::builder();
        if !names_service {
            resource = resource.with_service_name("usher");
        }
        let provider = SdkTracerProvider::builder()
            .with_resource(resource.build())
            .with_sampler(sampler)
            .with_batch_exporter(exporter)
            .build();
        info!("exporting traces over OTLP");
        Some(Self { tracer: provider.tracer("usher"), provider })
    }

    pub fn start(&self, arrived_at: SystemTime, headers: &dyn HeaderLookup) -> Span {
        let found = |name: &str| Some((name.to_owned(), headers.header(name)?.into_owned()));
        let caller: HashMap<_, _> =
            ["traceparent", "tracestate"].into_iter().filter_map(found).collect();
        let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &caller);
        let span = SpanBuilder::from_name("gateway.request").with_kind(SpanKind::Server);
        let span = span.with_start_time(arrived_at).start_with_context(&self.tracer, &parent);
        Span(parent.with_span(span))
    }

    /// Blocks until the last spans are sent, or for `timeout`.
    pub fn shut_down(&self, timeout: Duration) {
        // The exporter has already logged it if the collector is unreachable.
        let _ = self.provider.shutdown_with_timeout(timeout);
    }
}

#[derive(Debug)]
pub struct Span(Context);

impl Span {
    pub fn headers(&self) -> Vec<(String, String)> {
        let mut headers = HashMap::new();
        TraceContextPropagator::new().inject_context(&self.0, &mut headers);
        headers.into_iter().filter(|(_, value)| !value.is_empty()).collect()
    }

    pub fn end(self, decision: &Decision) {
        let span = self.0.span();
        let Some(ending) = decision.ending.get().filter(|_| span.is_recording()) else { return };
        let pick = decision.picks.first();
        let usage = ending.usage.unwrap_or_default();
        let chosen = pick.map(|pick| pick.chosen());
        let texts = [
            ("gen_ai.request.model", Some(&*decision.labels.model)),
            ("usher.target_model", Some(&decision.labels.target_model)),
            ("usher.request_id", Some(&decision.request_id)),
            ("usher.endpoint", chosen.map(|chosen| &*chosen.endpoint.target.name)),
            ("usher.reason", pick.map(|pick| pick.reason)),
            ("usher.outcome", Some(ending.outcome)),
        ];
        let counts = [
            ("http.response.status_code", ending.status.map(u32::from)),
            ("gen_ai.usage.input_tokens", usage.input),
            ("gen_ai.usage.output_tokens", usage.output),
            ("usher.cached_tokens", usage.cached),
            ("usher.matched_tokens", chosen.map(|chosen| chosen.matched_tokens)),
        ];
        let text = |(key, text): (_, Option<&str>)| Some(KeyValue::new(key, text?.to_owned()));
        let count = |(key, n): (_, Option<u32>)| Some(KeyValue::new(key, i64::from(n?)));
        span.set_attributes(texts.into_iter().filter_map(text));
        span.set_attributes(counts.into_iter().filter_map(count));
        span.set_attribute(KeyValue::new("usher.wait_seconds", decision.wait.as_secs_f64()));
        if let Some(time) = ending.first_token {
            span.add_event_with_timestamp("first token", decision.arrived_at + time, Vec::new());
        }
        if ending.status >= Some(500) {
            span.set_status(Status::error(ending.outcome));
        }
        span.end();
    }
}
