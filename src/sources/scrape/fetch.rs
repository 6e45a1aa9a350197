//! Fetches one server's metrics page, and names the likely fix when it cannot.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context as _;
use bytes::Bytes;
use http::{HeaderValue, StatusCode, Uri, header, uri::PathAndQuery};
use http_body_util::{BodyExt as _, Empty, LengthLimitError, Limited};

use super::{Engine, filter::Filter};
use crate::core::pool::Reading;
use crate::support::{
    http_client::{self, HttpClient, read_token, root_cause},
    tls::Trust,
};

pub const MAX_PAGE_BYTES: usize = 16 << 20;
const TIMEOUT: Duration = Duration::from_secs(3);
/// trtllm-serve answers JSON on `/metrics`, and Prometheus text here.
const TRTLLM_PATH: &str = "/prometheus/metrics";

#[derive(Debug, thiserror::Error)]
pub enum ScrapeError {
    #[error("{0}; check that the server is running and listens on this address")]
    Unreachable(String),
    #[error("no answer within 3 s; the server is hung, or is llama.cpp in a long prefill")]
    TimedOut,
    #[error("HTTP {0}; {fix}", fix = fix_for(*.0))]
    Status(StatusCode),
    #[error("the page is larger than 16 MiB")]
    TooLarge,
    #[error(
        "the page is JSON, not Prometheus text; trtllm-serve needs return_perf_metrics and \
         enable_iter_perf_stats"
    )]
    Json,
    #[error(
        "no metric of vLLM, SGLang, TensorRT-LLM, Triton, TGI, llama.cpp or gufo is there; check \
         that these are a model server's metrics, and that vLLM runs without --disable-log-stats"
    )]
    UnknownEngine,
}

impl ScrapeError {
    pub fn is_silence(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::TimedOut)
    }
}

fn fix_for(status: StatusCode) -> &'static str {
    match status.as_u16() {
        401 | 403 => "put the server's API key in a file and pass --scrape-token-file",
        501 => "start llama.cpp with --metrics",
        404 => {
            "start SGLang with --enable-metrics or llama.cpp with --metrics, or, if its metrics are \
 elsewhere (Triton's are on port 8002), serve with --model-server-metrics-path and -port"
        }
        400 => "llama.cpp in router mode needs --model-server-metrics-path '/metrics?model=NAME'",
        503 => "the server may still be loading its model",
        300..400 => "set --model-server-metrics-path to where it redirects",
        _ => "see the server's own log",
    }
}

/// The bearer token and TLS settings for calls to the model servers.
#[derive(Clone, Debug)]
pub struct Access {
    token: Option<(PathBuf, HeaderValue)>,
    tls: rustls::ClientConfig,
}

impl Access {
    pub fn new(token_file: Option<&Path>, trust: &Trust) -> anyhow::Result<Self> {
        let load = |path: &Path| {
            let token =
                read_token(path).with_context(|| format!("--scrape-token-file {path:?}"))?;
            anyhow::Ok((path.to_owned(), token))
        };
        let token = token_file.map(load).transpose()?;
        Ok(Self { token, tls: trust.client_config()? })
    }
}

type Found = (Engine, Reading);

/// A client with one connection to its server, which closes when this is dropped.
pub struct Fetcher {
    client: HttpClient<Empty<Bytes>>,
    url: Uri,
    token: Option<(PathBuf, HeaderValue)>,
    filter: Filter,
}

impl Fetcher {
    pub fn new(url: Uri, access: &Access) -> Self {
        let client = http_client::new(access.tls.clone());
        Self { client, url, token: access.token.clone(), filter: Filter::Undecided }
    }

    pub fn port(&self) -> Option<u16> {
        self.url.port_u16()
    }

    /// `own_names` are the metrics that `read` wants besides the engine's usual ones.
    pub async fn scrape(
        &mut self,
        read: impl Fn(&str) -> Option<Found>,
        own_names: &[String],
    ) -> Result<Found, ScrapeError> {
        if let Filter::InUse { ref url, whole } = self.filter {
            match self.scrape_url(url.clone(), &read).await {
                Ok((found, _)) if whole.is_kept_by(&found.1) => return Ok(found),
                Err(ScrapeError::TimedOut) => {
                    self.filter = Filter::Undecided;
                    return Err(ScrapeError::TimedOut);
                }
                // The server is away, which says nothing of the filter.
                Err(
                    ScrapeError::Unreachable(_)
                    | ScrapeError::Status(StatusCode::SERVICE_UNAVAILABLE),
                ) => self.filter = Filter::Undecided,
                _ => self.filter = Filter::Unsupported,
            }
        }
        let whole = self.scrape_whole(read).await;
        match (&whole, &self.filter) {
            // The filter is not to blame, and a different server may come up at this address.
            (Err(_), _) => self.filter = Filter::Undecided,
            (Ok((found, bytes)), Filter::Undecided) => {
                self.filter = Filter::after_whole_page(&self.url, *bytes, found, own_names);
            }
            _ => {}
        }
        whole.map(|(found, _)| found)
    }

    async fn scrape_whole(
        &mut self,
        read: impl Fn(&str) -> Option<Found>,
    ) -> Result<(Found, usize), ScrapeError> {
        match self.scrape_url(self.url.clone(), &read).await {
            Err(ScrapeError::Json) if self.url.path() == "/metrics" => {
                let mut parts = self.url.clone().into_parts();
                parts.path_and_query = Some(PathAndQuery::from_static(TRTLLM_PATH));
                let url = Uri::from_parts(parts).map_err(|_| ScrapeError::Json)?;
                let found =
                    self.scrape_url(url.clone(), &read).await.map_err(|_| ScrapeError::Json)?;
                self.url = url;
                Ok(found)
            }
            result => result,
        }
    }

    /// Fetches and reads one page, and also returns its size in bytes.
    async fn scrape_url(
        &mut self,
        url: Uri,
        read: impl Fn(&str) -> Option<Found>,
    ) -> Result<(Found, usize), ScrapeError> {
        let page = self.get(url, "text/plain").await?;
        if let [b'[' | b'{', ..] = page.trim_ascii_start() {
            return Err(ScrapeError::Json);
        }
        let (text, _) = encoding_rs::UTF_8.decode_with_bom_removal(&page);
        Ok((read(&text).ok_or(ScrapeError::UnknownEngine)?, page.len()))
    }

    pub async fn get(&mut self, url: Uri, accept: &'static str) -> Result<Bytes, ScrapeError> {
        let mut request = http::Request::new(Empty::new());
        *request.uri_mut() = url;
        request.headers_mut().insert(header::ACCEPT, HeaderValue::from_static(accept));
        if let Some((_, token)) = &self.token {
            request.headers_mut().insert(header::AUTHORIZATION, token.clone());
        }
        let fetch = async {
            let response = self.client.request(request).await.map_err(|e| unreachable(&e))?;
            let status = response.status();
            let body = Limited::new(response.into_body(), MAX_PAGE_BYTES).collect().await;
            match body {
                _ if !status.is_success() => Err(ScrapeError::Status(status)),
                Ok(body) => Ok(body.to_bytes()),
                Err(error) if error.is::<LengthLimitError>() => Err(ScrapeError::TooLarge),
                Err(error) => Err(unreachable(&*error)),
            }
        };
        let result =
            tokio::time::timeout(TIMEOUT, fetch).await.unwrap_or(Err(ScrapeError::TimedOut));
        // The key may have been rotated.
        if let Err(ScrapeError::Status(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)) = result
            && let Some((path, token)) = &mut self.token
            && let Ok(current) = read_token(path)
        {
            *token = current;
        }
        result
    }
}

fn unreachable(error: &(dyn std::error::Error + 'static)) -> ScrapeError {
    ScrapeError::Unreachable(root_cause(error))
}
