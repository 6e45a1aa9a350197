//! Spares an API server that is failing or overloaded.

use std::{sync::Arc, time::Duration};

use http::{Request, header::RETRY_AFTER};
use kube::{Client, client::Body};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

const FIRST_PAUSE: Duration = Duration::from_secs(2);
/// As in client-go.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Only this long with no failure resets the pause. One success does not, since a list may succeed
/// each time and its watch fail.
const RECOVERY: Duration = Duration::from_secs(60);
/// A watch that ends sooner has failed, even if with no error.
const SHORTEST_WATCH: Duration = Duration::from_secs(1);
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

/// A client for one loop, which holds calls back for two causes that kube does not report: a
/// `Retry-After` header, and a watch that ends at once, which it would renew without a pause.
pub fn paced(client: &Client) -> Client {
    let (client, namespace) = (client.clone(), client.default_namespace().to_owned());
    let pace = Arc::new(Mutex::new(Pace {
        not_before: Instant::now(),
        last_watch: None,
        short_watches: Backoff::up_to(LONGEST_PAUSE),
    }));
    let call = move |request: Request<Body>| {
        let (client, pace) = (client.clone(), Arc::clone(&pace));
        async move {
            let is_watch = request.uri().query().is_some_and(|query| query.contains("watch=true"));
            let start = pace.lock().start_of_call(is_watch, Instant::now());
            sleep_until(start).await;
            let response = client.send(request).await?;
            let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
            if let Some(seconds) = seconds.and_then(|seconds| seconds.parse().ok()) {
                let pause = Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER);
                pace.lock().not_before = Instant::now() + pause;
            }
            Ok::<_, kube::Error>(response)
        }
    };
    Client::new(tower::service_fn(call), namespace)
}

struct Pace {
    not_before: Instant,
    last_watch: Option<Instant>,
    short_watches: Backoff,
}

impl Pace {
    fn start_of_call(&mut self, is_watch: bool, now: Instant) -> Instant {
        let mut start = now.max(self.not_before);
        if is_watch {
            if self.last_watch.is_some_and(|at| now < at + SHORTEST_WATCH) {
                start = start.max(now + self.short_watches.pause(now));
            }
            self.last_watch = Some(start);
        }
        start
    }
}

#[cfg(test)]
mod tests;
