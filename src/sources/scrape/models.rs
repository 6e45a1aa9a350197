//! Learns what an endpoint serves: from `/v1/models` or, failing that, from its metrics' labels.

mod document;
#[cfg(test)]
mod tests;

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

pub use document::read_model_list;
use http::Uri;
use tokio::time::timeout;
use tracing::info;

use super::{Access, Fetcher, Settings};
use crate::core::pool::{Endpoint, Model, ModelList, Pool, Reading};

/// The whole pool is asked at most twice a second, so that a large idle one costs next to nothing.
const INTERVAL_PER_ENDPOINT: Duration = Duration::from_millis(500);
const SHORTEST_INTERVAL: Duration = Duration::from_secs(2);
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);
/// A sign that the list has changed cuts the interval to this share.
const HASTE: u32 = 8;
/// The next scrape waits for the list, so this is short.
const TIMEOUT: Duration = Duration::from_secs(1);
const MOST_LOGGED: usize = 8;

/// Where lists are read.
#[derive(Clone, Debug)]
pub enum ListSource {
    BesideMetrics,
    /// As `models-data-source` says. It has its own `Access` unless the scrape's will do.
    Configured(Box<Settings>, Option<Box<Access>>),
}

pub struct Lister {
    url: Uri,
    own_fetcher: Option<Fetcher>,
    fixed_interval: Option<Duration>,
    /// `None` if the next chance is to be taken.
    asked_at: Option<Instant>,
    failures: u32,
    /// Whether the server has been away since its list was read, and may be another now.
    is_doubtful: bool,
}

impl Lister {
    /// `metrics` is the scrape's URL, if there is a scrape.
    pub fn new(
        source: &ListSource,
        endpoint: &Endpoint,
        pool: &Pool,
        metrics: Option<Uri>,
    ) -> Self {
        let (url, own_fetcher, fixed_interval) = match source {
            ListSource::BesideMetrics => (url_beside(metrics, endpoint), None, None),
            ListSource::Configured(settings, access) => {
                let url = settings.url_of(endpoint, pool);
                let fetcher = access.as_ref().map(|access| Fetcher::new(url.clone(), access));
                (url, fetcher, settings.interval)
            }
        };
        Self { url, own_fetcher, fixed_interval, asked_at: None, failures: 0, is_doubtful: false }
    }

    pub fn note_absence(&mut self) {
        (self.asked_at, self.failures, self.is_doubtful) = (None, 0, true);
    }

    /// Reads the list if that is due. `reading` is that of the scrape that has just ended.
    pub async fn update(
        &mut self,
        endpoint: &Endpoint,
        pool_size: usize,
        shared: Option<&mut Fetcher>,
        reading: Option<&Reading>,
    ) {
        let known = endpoint.models();
        let mut shown = reading.into_iter().flat_map(names_in);
        let has_news =
            shown.any(|name| known.as_ref().is_none_or(|list| list.find(name).is_none()));
        let is_wanted = has_news || endpoint.models_wanted.load(Relaxed);
        let mut list = None;
        if self.is_due(pool_size, is_wanted, Instant::now()) {
            endpoint.models_wanted.store(false, Relaxed);
            list = self.fetch(shared).await;
        }
        let keeps_whole_list = !self.is_doubtful && known.as_ref().is_some_and(|own| own.is_whole);
        if list.is_none() && has_news && !keeps_whole_list {
            list = reading.and_then(|reading| shown_by(reading, known.as_deref()));
        }
        let Some(list) = list else { return };
        self.is_doubtful = false;
        if known.as_ref().is_none_or(|known| !document::is_same(known, &list)) {
            let models = Vec::from_iter(list.names().take(MOST_LOGGED));
            info!(endpoint = endpoint.target.name, ?models, "read its list of models");
            endpoint.publish_models(list);
        }
    }

    fn is_due(&self, pool_size: usize, is_wanted: bool, now: Instant) -> bool {
        let usual = INTERVAL_PER_ENDPOINT.saturating_mul(pool_size as u32);
        let usual = usual.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
        let interval = match (self.fixed_interval, self.failures) {
            (Some(fixed), _) => fixed,
            (None, 0) if is_wanted => usual / HASTE,
            (None, 0) => usual,
            (None, failures) => (TIMEOUT * (1 << failures.min(8)) / 4).min(LONGEST_INTERVAL),
        };
        self.asked_at.is_none_or(|at| now >= at + interval)
    }

    async fn fetch(&mut self, shared: Option<&mut Fetcher>) -> Option<ModelList> {
        let fetcher = self.own_fetcher.as_mut().or(shared)?;
        let page = timeout(TIMEOUT, fetcher.get(self.url.clone(), "application/json")).await;
        let list = page.ok().and_then(Result::ok).and_then(|page| read_model_list(&page));
        self.asked_at = Some(Instant::now());
        self.failures = if list.is_some() { 0 } else { self.failures.saturating_add(1) };
        list
    }
}

/// The list is on the serving port, under llama.cpp's `--api-prefix` if its metrics are.
fn url_beside(metrics: Option<Uri>, endpoint: &Endpoint) -> Uri {
    let address = endpoint.target.address;
    let metrics = metrics.filter(|url| url.port_u16() == Some(address.port()));
    let scheme = metrics.as_ref().and_then(Uri::scheme_str).unwrap_or("http");
    let prefix = metrics.as_ref().and_then(|url| url.path().strip_suffix("/metrics"));
    let prefix = prefix.filter(|&prefix| prefix != "/prometheus").unwrap_or("");
    format!("{scheme}://{address}{prefix}/v1/models").parse().unwrap_or_default()
}

/// The base model and the adapters that a scrape shows.
fn names_in(reading: &Reading) -> impl Iterator<Item = &str> {
    let slots = reading.lora.iter().filter(|_| reading.model.is_some());
    let adapters = slots.flat_map(|slots| slots.running.iter().chain(&slots.waiting));
    reading.model.iter().chain(adapters).map(String::as_str)
}

/// The list that metrics give. An adapter leaves them when it is idle, so earlier ones are kept.
fn shown_by(reading: &Reading, known: Option<&ModelList>) -> Option<ModelList> {
    let base = reading.model.as_deref()?;
    let adapters = names_in(reading).filter(|&name| name != base);
    let earlier = known.filter(|list| list.find(base).is_some()).map_or(&[][..], ModelList::models);
    let models = adapters.map(|name| Model::adapter(name, base)).chain(earlier.iter().cloned());
    let models = [Model::base(base)].into_iter().chain(models).take(document::MAX_MODELS);
    Some(ModelList::new(models.collect(), false))
}
