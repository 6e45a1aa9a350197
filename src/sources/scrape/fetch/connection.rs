//! GETs from one model server, within limits on time and memory.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Context as _;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, StatusCode, Uri, header, response::Parts};
use http_body_util::Empty;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout_at},
};
use tower::ServiceExt as _;
use url::{Position, Url};

use super::{
    ScrapeError,
    call::{Call, Socket},
};
use crate::support::{
    address::origin_of,
    http_client::{self, Connector, IDLE_TIMEOUT, read_token, root_cause},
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
    connector: Connector,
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
        Ok(Self { token, connector: http_client::connector(trust.client_config()?), room })
    }
}

pub struct Page {
    /// Where it was found, after any redirects.
    pub url: Uri,
    pub headers: HeaderMap,
    pub body: Bytes,
    _room: Option<OwnedSemaphorePermit>,
}

/// A client with one connection to each port that it asks. They close when this is dropped.
pub struct Connection {
    access: Access,
    idle: Vec<Idle>,
    last_page_bytes: usize,
}

struct Idle {
    socket: Socket,
    last_url: Uri,
    since: Instant,
}

impl Connection {
    pub fn new(access: &Access) -> Self {
        Self { access: access.clone(), idle: Vec::new(), last_page_bytes: 0 }
    }

    /// Any status but a success is an error. Redirects are followed within the URL's origin, so
    /// that a server cannot send usher, or its token, anywhere else.
    pub async fn get(&mut self, mut url: Uri, accept: &'static str) -> Result<Page, ScrapeError> {
        let (deadline, mut redirects) = (Instant::now() + TIMEOUT, 0..MAX_REDIRECTS);
        loop {
            let asked = timeout_at(deadline, self.ask(&url, accept)).await;
            let (head, mut call) = asked.map_err(|_| ScrapeError::TimedOut)??;
            // An error's body is read too, since otherwise the connection could not be kept.
            let limit = if head.status.is_success() { MAX_PAGE_BYTES } else { SMALL_PAGE_BYTES };
            let body = self.read(&mut call, limit, deadline).await;
            let keep = |socket| Idle { socket, last_url: url.clone(), since: Instant::now() };
            self.idle.extend(call.into_socket().map(keep));
            if head.status.is_success() {
                let (body, room) = body?;
                self.last_page_bytes = body.len();
                return Ok(Page { url, headers: head.headers, body, _room: room });
            }
            // The key may have been rotated.
            if matches!(head.status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
                && let Some((path, token)) = &mut self.access.token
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

    async fn ask(&mut self, url: &Uri, accept: &'static str) -> Result<(Parts, Call), ScrapeError> {
        self.idle.retain(|idle| idle.since.elapsed() < IDLE_TIMEOUT);
        let is_same_origin = |Idle { last_url, .. }: &mut Idle| {
            (last_url.scheme(), last_url.authority()) == (url.scheme(), url.authority())
        };
        let kept = self.idle.extract_if(.., is_same_origin).next();
        // The server may have closed it meanwhile.
        if let Some(Idle { socket, .. }) = kept
            && let Ok(started) =
                Call::start(socket, self.request(url, accept)?, self.last_page_bytes).await
        {
            return Ok(started);
        }
        let connect = Box::pin(self.access.connector.clone().oneshot(url.clone()));
        let socket = Box::new(connect.await.map_err(|error| unreachable(&*error))?);
        Call::start(socket, self.request(url, accept)?, self.last_page_bytes)
            .await
            .map_err(|error| unreachable(&error))
    }

    fn request(
        &self,
        url: &Uri,
        accept: &'static str,
    ) -> Result<Request<Empty<Bytes>>, ScrapeError> {
        let authority = url.authority().map_or("", |authority| authority.as_str());
        let mut request =
            Request::get(url.path_and_query().cloned().map_or_else(Uri::default, Uri::from))
                .header(
                    header::HOST,
                    authority.rsplit_once('@').map_or(authority, |(_, host)| host),
                )
                .header(header::ACCEPT, HeaderValue::from_static(accept));
        if let Some((_, token)) = &self.access.token {
            request = request.header(header::AUTHORIZATION, token);
        }
        request.body(Empty::new()).map_err(|error| unreachable(&error))
    }

    /// A large page takes all the room that it may need at once, so that no two wait for each other.
    async fn read(
        &self,
        call: &mut Call,
        limit: usize,
        mut deadline: Instant,
    ) -> Result<(Bytes, Option<OwnedSemaphorePermit>), ScrapeError> {
        let stated = call.stated_bytes();
        let most = stated.unwrap_or(limit);
        let (mut page, mut room) = (Vec::new(), None);
        loop {
            let chunk = timeout_at(deadline, call.next_chunk()).await;
            let chunk = chunk.map_err(|_| ScrapeError::TimedOut)?;
            let Some(data) = chunk.map_err(|error| unreachable(&error))? else {
                return Ok((page.into(), room));
            };
            if stated == Some(data.len()) {
                return Ok((data, None));
            }
            let length = page.len() + data.len();
            if length.max(most) > limit {
                return Err(ScrapeError::TooLarge);
            }
            if length > SMALL_PAGE_BYTES && room.is_none() {
                let began = Instant::now();
                room = Arc::clone(&self.access.room).acquire_many_owned(most as u32).await.ok();
                // The wait is not the server's fault.
                deadline += began.elapsed();
                page.reserve_exact(most - page.len());
            }
            page.reserve_exact(
                stated.unwrap_or(0).min(SMALL_PAGE_BYTES).saturating_sub(page.len()),
            );
            page.extend_from_slice(&data);
        }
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
