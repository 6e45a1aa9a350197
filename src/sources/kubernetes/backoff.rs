//! Spares an API server that is failing or overloaded.

use std::{io, sync::Arc, time::Duration};

use http::{Request, Response, header::RETRY_AFTER};
use kube::{Client, client::Body};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

const FIRST_PAUSE: Duration = Duration::from_secs(2);
/// As in client-go.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Only this long with no failure resets the pause. One success does not, since a list may succeed
/// each time and its watch fail.
const RECOVERY: Duration = Duration::from_secs(60);
/// A watch that is renewed sooner than this was cut short, as in client-go.
const SHORT_WATCH: Duration = Duration::from_secs(1);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Backoff {
    longest: Duration,
    /// The time of the last failure, and the upper bound of the pause that followed it.
    last: Option<(Instant, Duration)>,
}

impl Backoff {
    pub fn up_to(longest: Duration) -> Self {
        Self { longest, last: None }
    }

    /// The pause after a failure at `now`. It doubles each time, and up to half is taken off at
    /// random so that replicas do not retry in step.
    pub fn pause(&mut self, now: Instant) -> Duration {
        let recent = self.last.filter(|&(at, bound)| now < at + bound + RECOVERY);
        let bound = recent.map_or(FIRST_PAUSE, |(_, bound)| bound * 2).min(self.longest);
        self.last = Some((now, bound));
        jitter(bound)
    }
}

/// The pause after a refused connection. That costs the API server nothing, so it does not grow,
/// and the server's return is noticed soon.
pub fn short_pause() -> Duration {
    jitter(FIRST_PAUSE)
}

fn jitter(bound: Duration) -> Duration {
    bound.mul_f64(1.0 - fastrand::f64() / 2.0)
}

/// A client for one loop, which handles two things that kube does not report. It waits out a
/// `Retry-After`, and turns watches that keep ending early into an error, since kube would renew
/// them without a pause.
pub fn paced(client: &Client) -> Client {
    let (client, namespace) = (client.clone(), client.default_namespace().to_owned());
    let pace = Pace { not_before: Instant::now(), last_watch: None, short_watches: 0 };
    let pace = Arc::new(Mutex::new(pace));
    let call = move |request| send(client.clone(), Arc::clone(&pace), request);
    Client::new(tower::service_fn(call), namespace)
}

struct Pace {
    not_before: Instant,
    /// The start of the last watch that the API server accepted.
    last_watch: Option<Instant>,
    /// How many in a row were cut short. One is normal, as when an API server stops.
    short_watches: u8,
}

impl Pace {
    fn allows_watch(&mut self, now: Instant) -> bool {
        let was_short = self.last_watch.take().is_some_and(|start| now < start + SHORT_WATCH);
        self.short_watches = if was_short { self.short_watches + 1 } else { 0 };
        self.short_watches < 2
    }
}

async fn send(
    client: Client,
    pace: Arc<Mutex<Pace>>,
    request: Request<Body>,
) -> kube::Result<Response<Body>> {
    let not_before = pace.lock().not_before;
    sleep_until(not_before).await;
    let is_watch = request.uri().query().is_some_and(|query| query.contains("watch=true"));
    if is_watch && !pace.lock().allows_watch(Instant::now()) {
        return Err(kube::Error::Service(io::Error::other("its watches keep ending early").into()));
    }
    let response = client.send(request).await?;
    let mut pace = pace.lock();
    if is_watch && response.status().is_success() {
        pace.last_watch = Some(Instant::now());
    }
    let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
    if let Some(seconds) = seconds.and_then(|seconds| seconds.parse().ok()) {
        pace.not_before = Instant::now() + Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER);
    }
    Ok(response)
}

#[cfg(test)]
mod tests;
