//! Polls each endpoint's metrics and port, and publishes what it finds to the pool.

mod engines;
mod exporter;
mod exposition;
mod fetch;
mod filter;
mod measures;
mod models;
mod pace;
mod pasted;
mod reach;
mod settings;
#[cfg(test)]
mod tests;

use std::{
    mem,
    sync::{Arc, Once, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

pub use engines::{CustomEngine, Engine, Extraction, MetricSpec, Renames, engine_names, read_page};
pub use exporter::{Exporter, follow_exporters};
pub use fetch::{Access, Fetcher, MAX_PAGE_BYTES, ScrapeError};
pub use measures::CustomMetric;
pub use models::ListSource;
use models::Lister;
pub use models::read_model_list;
pub use pace::Pace;
pub use pasted::recover_samples;
pub use settings::{Overrides, Settings};
use tokio::{
    sync::watch,
    time::{sleep, sleep_until},
};
use tracing::{info, warn};

use crate::core::pool::{Endpoint, Scraping};
use crate::router::Router;

/// A server that keeps failing is asked this often, so that its own log stays readable.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The least time between the scrapes that `scrape_now` triggers, however many streams fail.
const URGENT_SCRAPE_GAP: Duration = Duration::from_millis(50);
/// A fault that comes and goes, as time-outs do on a busy llama.cpp, is logged this seldom.
const RELOG_INTERVAL: Duration = Duration::from_secs(300);

/// The number of endpoints that share a wake-up, and so have their pages in memory at once.
const GROUP_SIZE: u32 = 10;
const GROUPS: u32 = 20;
const GROUP_GAP: Duration = Duration::from_micros(2500);

struct Scraper {
    router: Arc<Router>,
    /// `None` if the config wants no metrics.
    scraping: Option<(Settings, Access)>,
    /// `None` if no lists of models are wanted.
    lists: Option<ListSource>,
}

pub async fn follow(
    router: Arc<Router>,
    scraping: Option<(Settings, Access)>,
    lists: Option<ListSource>,
) {
    let pool = Arc::clone(&router.pool);
    pool.is_scraped.store(scraping.is_some(), Relaxed);
    let scraper = Arc::new(Scraper { router, scraping, lists });
    let started_at = Instant::now();
    let mut origins =
        (0..GROUP_SIZE * GROUPS).map(|n| started_at + n / GROUP_SIZE * GROUP_GAP).cycle();
    let start = |endpoint: &Arc<Endpoint>| {
        observe(endpoint.clone(), scraper.clone(), origins.next().unwrap_or(started_at))
    };
    super::run_for_each(&pool, start).await;
}

async fn observe(endpoint: Arc<Endpoint>, scraper: Arc<Scraper>, origin: Instant) {
    let (answered, answers) = watch::channel(false);
    let scrape = async {
        let Scraper { router, scraping, lists } = &*scraper;
        let url = scraping.as_ref().map(|(settings, _)| settings.url_of(&endpoint, &router.pool));
        let lister =
            lists.as_ref().map(|source| Lister::new(source, &endpoint, &router.pool, url.clone()));
        if let Some(((settings, access), url)) = scraping.as_ref().zip(url) {
            let fetcher = Fetcher::new(url, access);
            return poll(&endpoint, router, settings, fetcher, lister, origin, &answered).await;
        }
        reach::note_loading(&endpoint, false);
        endpoint.is_unconfirmed.store(false, Relaxed);
        let Some(mut lister) = lister else { return };
        loop {
            lister.update(&endpoint, router.pool.members().len(), None, None).await;
            router.flow_control.wake();
            sleep(RETRY_INTERVAL).await;
        }
    };
    let is_scraped = scraper.scraping.is_some();
    let on_change = || {
        scraper.router.flow_control.wake();
        scraper.router.metrics.changes.notify_one();
    };
    tokio::join!(scrape, reach::watch_port(&endpoint, answers, is_scraped, on_change));
}

/// Scrapes begin on ticks that are counted from `origin`.
async fn poll(
    endpoint: &Endpoint,
    router: &Router,
    settings: &Settings,
    mut fetcher: Fetcher,
    mut lister: Option<Lister>,
    origin: Instant,
    answered: &watch::Sender<bool>,
) {
    let pace = Pace::new(settings.interval);
    let mut own_names = settings.renames.names();
    own_names.extend(settings.extraction.measured_names());
    let lacks = Once::new();
    let read = |page: &str| {
        let lifetime = pace.longest() + settings.staleness;
        if let Some(name) = settings.extraction.measure(page, endpoint, lifetime) {
            router.metrics.scrapes.unrecognised.fetch_add(1, Relaxed);
            lacks.call_once(|| warn!(endpoint = endpoint.target.name, "its metrics lack {name}"));
        }
        settings.renames.apply(page, settings.extraction.read(page, &endpoint.labels.load()))
    };
    let tick_by = |time| sleep_until((origin + pace.round_down(time)).into());
    let (mut log, mut pause) = (StateLog::default(), pace.shortest());
    let mut restarts = endpoint.restarts.load(Relaxed);
    let mut condition = Default::default();
    tick_by(Duration::ZERO).await;
    loop {
        let (began, ours_before) = (origin.elapsed(), endpoint.in_flight.load(Relaxed));
        let was_unconfirmed = endpoint.is_unconfirmed.load(Relaxed);
        let result = reach::noting_silence(endpoint, fetcher.scrape(read, &own_names)).await;
        let is_loading = reach::is_loading(&result, &mut fetcher).await;
        let is_answered = !result.as_ref().is_err_and(ScrapeError::is_silence);
        let is_serving_port = fetcher.port() == Some(endpoint.target.address.port());
        let reading = result.as_ref().ok().map(|(_, reading)| reading);
        reading.inspect(|reading| reach::detect_resets(endpoint, reading));
        // Another model may have taken the address, so the list is read before it is used again.
        if let Some(lister) = &mut lister {
            let is_away = is_loading || !is_answered && is_serving_port;
            let restarts_now = endpoint.restarts.load(Relaxed);
            if is_away | (mem::replace(&mut restarts, restarts_now) != restarts_now) {
                lister.note_absence();
            }
            if !is_away {
                let pool_size = router.pool.members().len();
                lister.update(endpoint, pool_size, Some(&mut fetcher), reading).await;
            }
        }
        reach::note_loading(endpoint, is_loading);
        if is_serving_port {
            answered.send_replace(is_answered);
        }
        let has_failed = result.is_err();
        let halted = reading.and_then(|reading| reading.halted);
        let found = (has_failed, is_loading, halted, endpoint.restarts.load(Relaxed));
        if mem::replace(&mut condition, found) != found {
            router.metrics.changes.notify_one();
        }
        match result {
            Ok((engine, reading)) => {
                // A request that began or ended meanwhile is ours, not another client's.
                let ours = ours_before.max(endpoint.in_flight.load(Relaxed));
                let due_at = Instant::now() + pace.longest();
                endpoint.publish(reading, ours, due_at, settings.staleness);
                log.success(endpoint, engine);
                pause = pace.shortest();
            }
            Err(error) => {
                log.failure(endpoint, &error);
                let errors = &router.metrics.scrapes;
                match error {
                    ScrapeError::UnknownEngine | ScrapeError::Json => {
                        errors.unrecognised.fetch_add(1, Relaxed)
                    }
                    _ => errors.unfetched.fetch_add(1, Relaxed),
                };
                pause = (pause * 2).min(RETRY_INTERVAL).max(pace.shortest());
            }
        }
        // If the serving port gave no answer, `watch_port` finds out why.
        if was_unconfirmed && (is_answered || !is_serving_port) {
            endpoint.is_unconfirmed.store(false, Relaxed);
        }
        router.flow_control.wake();
        let demanded = async {
            pace.demand(endpoint).await;
            tick_by(origin.elapsed() + pace.shortest()).await;
        };
        let urgent = async {
            endpoint.scrape_now.notified().await;
            sleep_until((origin + began + URGENT_SCRAPE_GAP).into()).await;
        };
        tokio::select! {
            () = tick_by(began + if has_failed { pause } else { pace.longest() }) => {}
            () = demanded, if !has_failed => {}
            () = urgent => {}
        }
    }
}

/// Logs changes of state, not scrapes.
#[derive(Default)]
struct StateLog {
    engine: Option<Engine>,
    last_fault: Option<(String, Instant)>,
}

impl StateLog {
    fn success(&mut self, endpoint: &Endpoint, engine: Engine) {
        *endpoint.scraping.lock() = Scraping { engine: Some(engine.name()), fault: None };
        if self.engine.replace(engine) != Some(engine) {
            info!(endpoint = endpoint.target.name, engine = engine.name(), "reading metrics");
        }
    }

    fn failure(&mut self, endpoint: &Endpoint, error: &ScrapeError) {
        let fault = error.to_string();
        endpoint.scraping.lock().fault = Some(fault.clone());
        let is_known = self.last_fault.as_ref().is_some_and(|(logged, at)| {
            *logged == fault && (self.engine.is_none() || at.elapsed() < RELOG_INTERVAL)
        });
        if !is_known {
            warn!(endpoint = endpoint.target.name, "no metrics, so its load is unknown: {fault}");
            self.engine = None;
            self.last_fault = Some((fault, Instant::now()));
        }
    }
}
