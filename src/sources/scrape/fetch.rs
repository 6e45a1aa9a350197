//! Fetches one server's metrics page, wherever that server keeps it.

mod call;
mod connection;
mod error;
mod props;
#[cfg(test)]
mod tests;

use bytes::Bytes;
pub use connection::{Access, MAX_PAGE_BYTES};
use connection::{Connection, within_origin};
pub use error::ScrapeError;
use http::{StatusCode, Uri};
use props::Props;

use super::{Engine, filter::Filter};
use crate::core::pool::Reading;

/// trtllm-serve answers JSON on `/metrics`, and Prometheus text here.
const TRTLLM_PATH: &str = "/prometheus/metrics";

type Found = (Engine, Reading);

struct Scraped {
    found: Found,
    url: Uri,
    bytes: usize,
}

/// Scrapes over one connection, which closes when this is dropped.
pub struct Fetcher {
    connection: Connection,
    url: Uri,
    /// Where the last whole page was found, which spares the next scrape a redirect.
    found_at: Option<Uri>,
    filter: Filter,
    props: Props,
}

impl Fetcher {
    pub fn new(url: Uri, access: &Access) -> Self {
        Self {
            connection: Connection::new(access),
            url: props::without_autoload(url),
            found_at: None,
            filter: Filter::Undecided,
            props: Props::default(),
        }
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
        let mut result = self.scrape_metrics(read, own_names).await;
        match &mut result {
            Ok((Engine::LlamaCpp, reading)) => {
                self.props.add_to(reading, &mut self.connection, &self.url).await;
            }
            // llama.cpp does not answer during a long prefill.
            Err(ScrapeError::TimedOut) => {}
            _ => self.props = Props::default(),
        }
        result
    }

    /// The status of another path, such as `/health`, on the metrics' origin. Only silence is an
    /// error.
    pub async fn status_of(&mut self, path: &str) -> Result<StatusCode, ScrapeError> {
        let url = within_origin(&self.url, path);
        let url = url.ok_or_else(|| ScrapeError::Unreachable(format!("{path:?} is no path")))?;
        match self.connection.get(url, "*/*").await {
            Ok(_) | Err(ScrapeError::TooLarge) => Ok(StatusCode::OK),
            Err(ScrapeError::Status(status)) => Ok(status),
            Err(error) => Err(error),
        }
    }

    pub async fn get(&mut self, url: Uri, accept: &'static str) -> Result<Bytes, ScrapeError> {
        Ok(self.connection.get(url, accept).await?.body)
    }

    async fn scrape_metrics(
        &mut self,
        read: impl Fn(&str) -> Option<Found>,
        own_names: &[String],
    ) -> Result<Found, ScrapeError> {
        if let Filter::InUse { ref url, whole } = self.filter {
            match self.scrape_url(url.clone(), &read).await {
                Ok(Scraped { found, .. }) if whole.is_kept_by(&found.1) => return Ok(found),
                Err(ScrapeError::TimedOut) => {
                    self.filter = Filter::Undecided;
                    return Err(ScrapeError::TimedOut);
                }
                Err(error) if error.is_absence() => self.filter = Filter::Undecided,
                _ => self.filter = Filter::Unsupported,
            }
        }
        // After a failure the filter is not to blame, and a different server may come up here.
        let Scraped { found, url, bytes } =
            self.scrape_whole(read).await.inspect_err(|_| self.filter = Filter::Undecided)?;
        if let Filter::Undecided = self.filter {
            self.filter = Filter::after_whole_page(&url, bytes, &found, own_names);
        }
        self.found_at = Some(url);
        Ok(found)
    }

    async fn scrape_whole(
        &mut self,
        read: impl Fn(&str) -> Option<Found>,
    ) -> Result<Scraped, ScrapeError> {
        if let Some(url) = self.found_at.take().filter(|url| *url != self.url) {
            match self.scrape_url(url, &read).await {
                Err(error) if !error.is_absence() => {}
                result => return result,
            }
        }
        match self.scrape_url(self.url.clone(), &read).await {
            Err(ScrapeError::Json) if self.url.path() == "/metrics" => {
                let url = within_origin(&self.url, TRTLLM_PATH).ok_or(ScrapeError::Json)?;
                self.scrape_url(url, &read).await.map_err(|_| ScrapeError::Json)
            }
            result => result,
        }
    }

    async fn scrape_url(
        &mut self,
        url: Uri,
        read: impl Fn(&str) -> Option<Found>,
    ) -> Result<Scraped, ScrapeError> {
        let page = self.connection.get(url, "text/plain").await?;
        if let [b'[' | b'{', ..] = page.body.trim_ascii_start() {
            return Err(ScrapeError::Json);
        }
        self.props.note_start_time(page.headers.get(props::START_TIME));
        let (text, _) = encoding_rs::UTF_8.decode_with_bom_removal(&page.body);
        let found = read(&text).ok_or(ScrapeError::UnknownEngine)?;
        Ok(Scraped { found, bytes: page.body.len(), url: page.url })
    }
}
