//! Finds out whether an endpoint accepts connections, has loaded, and has started afresh.

use std::{io::ErrorKind, pin::pin, sync::atomic::Ordering::Relaxed, time::Duration};

use http::StatusCode;
use tokio::{net::TcpStream, sync::watch, time::timeout};
use tracing::{info, warn};

use super::{Fetcher, ScrapeError};
use crate::core::pool::{Endpoint, Reading};

/// With no scrape to show that the port is open for this long, we connect to it.
const TIMEOUT: Duration = Duration::from_millis(1500);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// The time after which a pending scrape marks the endpoint as silent.
const SILENCE: Duration = Duration::from_millis(500);
/// Some exporters work out their start time anew for each page.
const START_JITTER_SECONDS: u64 = 2;

/// Tracks whether the endpoint accepts connections. `answers` tells whether each scrape of the
/// serving port was answered; its sender must outlive this future.
pub async fn watch_port(
    endpoint: &Endpoint,
    mut answers: watch::Receiver<bool>,
    is_scraped: bool,
    on_change: impl Fn(),
) {
    let name = &endpoint.target.name;
    // A reload starts this anew.
    let mut fault = (!endpoint.is_reachable()).then_some(ErrorKind::ConnectionRefused);
    loop {
        let pause = if fault.is_some() { RETRY_INTERVAL } else { TIMEOUT };
        let has_answered = timeout(pause, answers.changed()).await.is_ok() && *answers.borrow();
        let connect = timeout(TIMEOUT, TcpStream::connect(endpoint.target.address));
        let found = match has_answered {
            true => None,
            false => match connect.await.map(|result| result.map_err(|error| error.kind())) {
                Ok(Ok(_)) => None,
                Ok(Err(
                    kind @ (ErrorKind::ConnectionRefused
                    | ErrorKind::HostUnreachable
                    | ErrorKind::NetworkUnreachable),
                )) => Some(kind),
                // A time-out may be a busy server, and anything else a fault of our own.
                _ => {
                    endpoint.is_unconfirmed.store(false, Relaxed);
                    continue;
                }
            },
        };
        match (fault, found) {
            (None, Some(cause)) => warn!(endpoint = name, %cause, "takes no connections"),
            (Some(cause), None) => {
                info!(endpoint = name, "takes connections again");
                let has_restarted = cause == ErrorKind::ConnectionRefused;
                endpoint.restarts.fetch_add(u32::from(has_restarted), Relaxed);
                endpoint.is_unconfirmed.store(is_scraped && !has_answered, Relaxed);
                endpoint.scrape_now.notify_one();
            }
            (None, None) if !has_answered => endpoint.is_unconfirmed.store(false, Relaxed),
            _ => {}
        }
        fault = found;
        endpoint.was_closed.fetch_or(fault == Some(ErrorKind::ConnectionRefused), Relaxed);
        if endpoint.is_refusing.swap(fault.is_some(), Relaxed) != fault.is_some() {
            on_change();
        }
    }
}

pub async fn noting_silence<T>(
    endpoint: &Endpoint,
    scrape: impl Future<Output = Result<T, ScrapeError>>,
) -> Result<T, ScrapeError> {
    let mut scrape = pin!(scrape);
    let result = match timeout(SILENCE, &mut scrape).await {
        Ok(result) => result,
        Err(_) => {
            endpoint.is_silent.store(true, Relaxed);
            scrape.await
        }
    };
    endpoint.is_silent.store(matches!(result, Err(ScrapeError::TimedOut)), Relaxed);
    result
}

/// A 503 on the metrics alone may be the exporter's, so the health check must agree.
pub async fn is_loading<T>(scrape: &Result<T, ScrapeError>, fetcher: &mut Fetcher) -> bool {
    const UNAVAILABLE: StatusCode = StatusCode::SERVICE_UNAVAILABLE;
    matches!(scrape, Err(ScrapeError::Status(UNAVAILABLE)))
        && matches!(fetcher.status_of("/health").await, Ok(UNAVAILABLE))
}

pub fn note_loading(endpoint: &Endpoint, is_loading: bool) {
    if !endpoint.is_loading.swap(is_loading, Relaxed) && is_loading {
        info!(endpoint = endpoint.target.name, "set aside, because it is still loading");
    }
}

/// Detects an engine restart or a device loss by comparing a new reading with the last.
pub fn detect_resets(endpoint: &Endpoint, reading: &Reading) {
    let (name, before) = (&endpoint.target.name, &endpoint.snapshot().reading);
    match (before.halted, reading.halted) {
        (None, Some(why)) => warn!(endpoint = name, "set aside, because the engine {why}"),
        (Some(_), None) => info!(endpoint = name, "the engine takes work again"),
        _ => {}
    }
    // `watch_port` counts a restart that closed the port.
    let is_counted = endpoint.was_closed.swap(false, Relaxed);
    let both = |field: fn(&Reading) -> Option<u64>| field(before).zip(field(reading));
    if both(|r| r.started_at).is_some_and(|(was, is)| was.abs_diff(is) > START_JITTER_SECONDS)
        || both(|r| r.prefix_queries).is_some_and(|(was, is)| is < was)
    {
        info!(endpoint = name, "the engine has restarted, so its prefixes are forgotten");
        endpoint.restarts.fetch_add(u32::from(!is_counted), Relaxed);
    } else if both(|r| r.device_losses).is_some_and(|(was, is)| is > was) {
        warn!(endpoint = name, "the engine has lost its device");
        endpoint.device_losses.fetch_add(1, Relaxed);
    }
}
