//! The HTTP/1.1 client that the tokenizer, traces and the subcommands share, and its connector.

use std::{error::Error, path::Path, time::Duration};

use anyhow::Context as _;
use http::{HeaderValue, header::InvalidHeaderValue};
use hyper::body::Body;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};

use crate::support::text;

/// vLLM and llama.cpp close a connection after 5 idle seconds, and would take a request sent at
/// that moment with it.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

/// Each connection keeps its buffer, and `usher load` opens thousands.
const BUFFER_BYTES: usize = 16 << 10;

pub type Connector = HttpsConnector<HttpConnector>;
pub type HttpClient<B> = Client<Connector, B>;

pub fn new<B: Body<Data: Send> + Send>(tls: rustls::ClientConfig) -> HttpClient<B> {
    with_buffer(tls, BUFFER_BYTES)
}

pub fn with_buffer<B: Body<Data: Send> + Send>(
    tls: rustls::ClientConfig,
    bytes: usize,
) -> HttpClient<B> {
    let mut builder = Client::builder(TokioExecutor::new());
    builder.pool_idle_timeout(IDLE_TIMEOUT).http1_max_buf_size(bytes).build(connector(tls))
}

pub fn connector(tls: rustls::ClientConfig) -> Connector {
    let mut tcp = HttpConnector::new();
    tcp.set_nodelay(true);
    tcp.enforce_http(false);
    let connector = HttpsConnectorBuilder::new().with_tls_config(tls);
    connector.https_or_http().enable_http1().wrap_connector(tcp)
}

/// An `authorization` header from a file that holds a bearer token.
pub fn read_token(path: &Path) -> anyhow::Result<HeaderValue> {
    let text = text::read_file(path, 64 << 10)?;
    let token = text.trim();
    anyhow::ensure!(!token.is_empty(), "the file is empty");
    bearer(token).context("the file must hold one token on one line")
}

pub fn bearer(token: &str) -> Result<HeaderValue, InvalidHeaderValue> {
    let mut value = HeaderValue::try_from(format!("Bearer {token}"))?;
    value.set_sensitive(true);
    Ok(value)
}

pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    anyhow::Chain::new(error).last().unwrap_or(error).to_string()
}
