//! Sends spans by OTLP, over gRPC or HTTP, on a thread that no request uses.

use std::{
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use anyhow::Context as _;
use bytes::Bytes;
use http_body_util::{BodyExt as _, Full, Limited};
use opentelemetry_http::HttpError;
use opentelemetry_otlp::{
    Protocol, SpanExporter, WithExportConfig as _, WithHttpConfig as _, WithTonicConfig as _,
    tonic_types::transport::{Certificate, ClientTlsConfig, Identity},
};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    trace::{self, SpanData},
};
use tokio::{runtime::Handle, time::timeout};
use tracing::{info, warn};

use super::settings::Collector;
use crate::support::{
    http_client::{self, HttpClient},
    process::{run_on_own_thread, single_threaded_runtime, vital},
    text,
    tls::Trust,
};

/// A span exporter that logs only when the collector becomes unreachable or recovers.
#[derive(Debug)]
pub struct Exporter {
    inner: SpanExporter,
    runtime: Handle,
    is_failing: AtomicBool,
}

impl Exporter {
    pub fn new(collector: Collector) -> anyhow::Result<Self> {
        let runtime = run_on_own_thread("usher-traces".into(), single_threaded_runtime()?)?;
        let _entered = runtime.enter();
        let Collector { protocol, url, ca_file, identity, timeout } = collector;
        let is_secure = url.starts_with("https://");
        let inner = if protocol == Protocol::Grpc {
            let mut builder = SpanExporter::builder().with_tonic();
            if is_secure {
                builder = builder.with_tls_config(grpc_tls(ca_file, identity)?);
            }
            builder.with_protocol(protocol).with_endpoint(url).with_timeout(timeout).build()?
        } else {
            let trust = Trust { verifies: is_secure, ca_file, identity };
            let client = Client { inner: http_client::new(trust.client_config()?), timeout };
            let builder = SpanExporter::builder().with_http().with_http_client(client);
            builder.with_protocol(protocol).with_endpoint(url).with_timeout(timeout).build()?
        };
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

fn grpc_tls(
    ca_file: Option<PathBuf>,
    identity: Option<(PathBuf, PathBuf)>,
) -> anyhow::Result<ClientTlsConfig> {
    let read = |path: &Path| {
        text::read_file(path, 1 << 20).with_context(|| format!("cannot read {path:?}"))
    };
    let config = match ca_file {
        Some(path) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(&path)?)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    let Some((certificate, key)) = identity else { return Ok(config) };
    Ok(config.identity(Identity::from_pem(read(&certificate)?, read(&key)?)))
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
struct Client {
    inner: HttpClient<Full<Bytes>>,
    timeout: Duration,
}

#[async_trait::async_trait]
impl opentelemetry_http::HttpClient for Client {
    async fn send_bytes(
        &self,
        request: http::Request<Bytes>,
    ) -> Result<http::Response<Bytes>, HttpError> {
        let exchange = async {
            let (head, body) = self.inner.request(request.map(Full::new)).await?.into_parts();
            let body = Limited::new(body, 1 << 20).collect().await?.to_bytes();
            Ok(http::Response::from_parts(head, body))
        };
        timeout(self.timeout, exchange).await?
    }
}
