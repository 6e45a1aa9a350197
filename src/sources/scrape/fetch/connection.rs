//! GETs from one model server, within limits on time and memory.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Context as _;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, StatusCode, Uri, header};
use http_body_util::{BodyExt as _, Empty, Limited};
use hyper::body::{Body as _, Incoming};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout_at},
};
use url::{Position, Url};

use super::ScrapeError;
use crate::support::{
    address::origin_of,
    http_client::{self, HttpClient, read_token, root_cause},
    tls::Trust,
};

pub const MAX_PAGE_BYTES: usize = 16 << 20;
/// A page up to this size never waits for another. The usual one has a fifth of it.
const SMALL_PAGE_BYTES: usize = 256 << 10;
/// What all larger pages may hold at once.
const LARGE_PAGES_BYTES: usize = 8 * MAX_PAGE_BYTES;
const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_REDIRECTS: usize = 5;

/// What all calls to the model servers share: a bearer token, TLS settings and room for pages.
#[derive(Clone, Debug)]
pub struct Access {
    token: Option<(PathBuf, HeaderValue)>,
    tls: rustls::ClientConfig,
    room: Arc<Semaphore>,
}

impl Access {
    pub fn new(token_file: Option<&Path>, trust: &Trust) -> anyhow::Result<Self> {
        let load = |path: &Path| {
            let token =
                read_token(path).with_context(|| format!("--scrape-token-file {path:?}"))?;
            anyhow::Ok((path.to_owned(), token))
        };
        let token = token_file.map(load).transpose()?;
        let room = Arc::new(Semaphore::new(LARGE_PAGES_BYTES));
        Ok(Self { token, tls: trust.client_config()?, room })
    }
}

pub struct Page {
    /// Where it was found, after any redirects.
    pub url: Uri,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    _room: Option<OwnedSemaphorePermit>,
}

/// A client with one connection to its server, which closes when this is dropped.
pub struct Connection {
    client: HttpClient<Empty<Bytes>>,
    token: Option<(PathBuf, HeaderValue)>,
    room: Arc<Semaphore>,
}

impl Connection {
    pub fn new(access: &Access) -> Self {
        let client = http_client::new(access.tls.clone());
        Self { client, token: access.token.clone(), room: Arc::clone(&access.room) }
    }

    /// Any status but a success is an error. Redirects are followed within the URL's origin, so
    /// that a server cannot send usher, or its token, anywhere else.
    pub async fn get(&mut self, mut url: Uri, accept: &'static str) -> Result<Page, ScrapeError> {
        let (deadline, mut redirects) = (Instant::now() + TIMEOUT, 0..MAX_REDIRECTS);
        loop {
            let (head, body) = self.ask(url.clone(), accept, deadline).await?.into_parts();
            if head.status.is_success() {
                let (body, room) = self.read(body, deadline).await?;
                return Ok(Page { url, headers: head.headers, body, _room: room });
            }
            // The connection is kept only if the body is read.
            _ = timeout_at(deadline, Limited::new(body, SMALL_PAGE_BYTES).collect()).await;
            // The key may have been rotated.
            if matches!(head.status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
                && let Some((path, token)) = &mut self.token
                && let Ok(current) = read_token(path)
            {
                *token = current;
            }
            let is_followed = head.status.is_redirection() && redirects.next().is_some();
            let location = head.headers.get(header::LOCATION).filter(|_| is_followed);
            let next = location.and_then(|location| within_origin(&url, location.to_str().ok()?));
            url = next.ok_or(ScrapeError::Status(head.status))?;
        }
    }

    async fn ask(
        &self,
        url: Uri,
        accept: &'static str,
        deadline: Instant,
    ) -> Result<Response<Incoming>, ScrapeError> {
        let mut request = http::Request::new(Empty::new());
        *request.uri_mut() = url;
        request.headers_mut().insert(header::ACCEPT, HeaderValue::from_static(accept));
        if let Some((_, token)) = &self.token {
            request.headers_mut().insert(header::AUTHORIZATION, token.clone());
        }
        let response = timeout_at(deadline, self.client.request(request)).await;
        response.map_err(|_| ScrapeError::TimedOut)?.map_err(|error| unreachable(&error))
    }

    /// A large page takes all the room that it may need at once, so that no two wait for each other.
    async fn read(
        &self,
        mut body: Incoming,
        mut deadline: Instant,
    ) -> Result<(Vec<u8>, Option<OwnedSemaphorePermit>), ScrapeError> {
        let stated = body.size_hint().exact().map(|bytes| bytes as usize);
        let most = stated.unwrap_or(MAX_PAGE_BYTES);
        let mut page = Vec::with_capacity(stated.unwrap_or(0).min(SMALL_PAGE_BYTES));
        let mut room = None;
        while let Some(frame) =
            timeout_at(deadline, body.frame()).await.map_err(|_| ScrapeError::TimedOut)?
        {
            let frame = frame.map_err(|error| unreachable(&error))?;
            let Some(data) = frame.data_ref() else { continue };
            let length = page.len() + data.len();
            if length.max(most) > MAX_PAGE_BYTES {
                return Err(ScrapeError::TooLarge);
            }
            if length > SMALL_PAGE_BYTES && room.is_none() {
                let began = Instant::now();
                room = Arc::clone(&self.room).acquire_many_owned(most as u32).await.ok();
                // The wait is not the server's fault.
                deadline += began.elapsed();
                page.reserve_exact(most - page.len());
            }
            page.extend_from_slice(data);
        }
        Ok((page, room))
    }
}

/// Resolves `reference` against `url`, unless that changes the scheme, the host or the port.
pub fn within_origin(url: &Uri, reference: &str) -> Option<Uri> {
    let base = Url::parse(&url.to_string()).ok()?;
    let next = base.join(reference).ok().filter(|next| next.origin() == base.origin())?;
    format!("{}{}", origin_of(url), &next[Position::BeforePath..Position::AfterQuery]).parse().ok()
}

fn unreachable(error: &(dyn std::error::Error + 'static)) -> ScrapeError {
    ScrapeError::Unreachable(root_cause(error))
}
