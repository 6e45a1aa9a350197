//! Sends spans by OTLP, over gRPC or HTTP, on a thread that no request uses.

use std::{
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use anyhow::{Context as _, bail};
use bytes::Bytes;
use http_body_util::{BodyExt as _, Full, Limited};
use opentelemetry_http::HttpError;
use opentelemetry_otlp::{
    SpanExporter, WithHttpConfig as _, WithTonicConfig as _,
    tonic_types::transport::{Certificate, ClientTlsConfig},
};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    trace::{self, SpanData},
};
use tokio::{runtime::Handle, time::timeout};
use tracing::{info, warn};

use super::otlp_variable;
use crate::support::{
    http_client::{self, HttpClient},
    process::{run_on_own_thread, single_threaded_runtime, vital},
    text,
    tls::Trust,
};

const HTTP_TIMEOUT: Duration = Duration::from_secs(10);

/// A span exporter that logs only when the collector becomes unreachable or recovers.
#[derive(Debug)]
pub struct Exporter {
    inner: SpanExporter,
    runtime: Handle,
    is_failing: AtomicBool,
}

impl Exporter {
    pub fn new() -> anyhow::Result<Self> {
        let runtime = run_on_own_thread("usher-traces".into(), single_threaded_runtime()?)?;
        let _entered = runtime.enter();
        let ca_file = otlp_variable("CERTIFICATE").map(PathBuf::from);
        let is_secure = otlp_variable("ENDPOINT").is_some_and(|url| !url.starts_with("http://"));
        let inner = match otlp_variable("PROTOCOL").as_deref() {
            None | Some("grpc") => {
                let builder = SpanExporter::builder().with_tonic();
                match is_secure {
                    true => builder.with_tls_config(grpc_tls(ca_file)?).build(),
                    false => builder.build(),
                }
            }
            Some("http/protobuf") => {
                let trust = Trust { verifies: is_secure, ca_file, identity: None };
                let client = Client(http_client::new(trust.client_config()?));
                SpanExporter::builder().with_http().with_http_client(client).build()
            }
            Some(other) => {
                bail!("OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf, not {other:?}")
            }
        };
        let inner = inner.context("cannot export traces as the OTEL_ variables ask")?;
        Ok(Self { inner, runtime: runtime.clone(), is_failing: AtomicBool::new(false) })
    }
}

/// The SDK's thread owns the exporter, and so drops it if it dies.
impl Drop for Exporter {
    fn drop(&mut self) {
        if thread::panicking() {
            vital::report_death("the export of traces panicked".into());
        }
    }
}

fn grpc_tls(ca_file: Option<PathBuf>) -> anyhow::Result<ClientTlsConfig> {
    let Some(path) = ca_file else { return Ok(ClientTlsConfig::new().with_native_roots()) };
    let pem =
        text::read_file(&path, 1 << 20).context("cannot read OTEL_EXPORTER_OTLP_CERTIFICATE")?;
    Ok(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)))
}

impl trace::SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        // The SDK calls this on a plain thread of its own.
        let result = self.runtime.block_on(self.inner.export(batch));
        match (&result, self.is_failing.swap(result.is_err(), Relaxed)) {
            (Err(error), false) => warn!(%error, "cannot export traces, so they are dropped"),
            (Ok(()), true) => info!("traces are exported again"),
            _ => {}
        }
        result
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.inner.set_resource(resource);
    }
}

#[derive(Debug)]
struct Client(HttpClient<Full<Bytes>>);

#[async_trait::async_trait]
impl opentelemetry_http::HttpClient for Client {
    async fn send_bytes(
        &self,
        request: http::Request<Bytes>,
    ) -> Result<http::Response<Bytes>, HttpError> {
        let exchange = async {
            let (head, body) = self.0.request(request.map(Full::new)).await?.into_parts();
            let body = Limited::new(body, 1 << 20).collect().await?.to_bytes();
            Ok(http::Response::from_parts(head, body))
        };
        timeout(HTTP_TIMEOUT, exchange).await?
    }
}
