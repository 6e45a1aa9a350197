//! Each loop, against a scripted API server and a paused clock.

use serde_json::json;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::*;
use crate::sources::kubernetes::{Cluster, Reviewer, Verdict, lease, watch::Watch};

const TEN_MINUTES: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug)]
enum Answer {
    Status(u16),
    RetryAfter(u64),
    Nothing,
    RefusedConnection,
    EmptyList,
    EmptyWatch,
    ExpiredWatch,
}

/// A cluster that gives one answer to watches and another to all other calls, and counts them.
fn scripted(to_others: Answer, to_watches: Answer) -> (Cluster, Arc<Mutex<usize>>) {
    let calls = Arc::new(Mutex::new(0));
    let counted = Arc::clone(&calls);
    let answer = move |request: Request<Body>| {
        *counted.lock() += 1;
        assert!(*counted.lock() < 10_000, "a loop has no pause");
        let is_watch = request.uri().to_string().contains("watch=true");
        async move {
            let head = Response::builder();
            let (head, body) = match if is_watch { to_watches } else { to_others } {
                Answer::Status(code) => (head.status(code), "failed".into()),
                Answer::RetryAfter(seconds) => {
                    (head.status(429).header(RETRY_AFTER, seconds), "Too many requests".into())
                }
                Answer::Nothing => std::future::pending().await,
                Answer::RefusedConnection => {
                    return Err(io::Error::from(io::ErrorKind::ConnectionRefused));
                }
                Answer::EmptyList => {
                    (head, json!({"metadata": {"resourceVersion": "1"}, "items": []}).to_string())
                }
                Answer::EmptyWatch => (head, String::new()),
                Answer::ExpiredWatch => {
                    let status = json!({"status": "Failure", "reason": "Expired", "code": 410});
                    (head, format!("{}\n", json!({"type": "ERROR", "object": status})))
                }
            };
            Ok(head.body(Body::from(body.into_bytes())).unwrap())
        }
    };
    let client = Client::new(tower::service_fn(answer), "default");
    (Cluster { client, namespace: "default".into() }, calls)
}

#[tokio::test(start_paused = true)]
async fn a_watch_backs_off_however_it_fails() {
    use Answer::*;
    for (to_lists, to_watches, expected) in [
        (Status(500), Nothing, 20..=45),
        (Status(429), Nothing, 20..=45),
        (Status(403), Nothing, 20..=45),
        (Nothing, Nothing, 15..=30),
        (RetryAfter(50), Nothing, 8..=13),
        (EmptyList, Status(503), 40..=90),
        (EmptyList, EmptyWatch, 60..=135),
        (EmptyList, ExpiredWatch, 80..=180),
        (RefusedConnection, Nothing, 300..=600),
    ] {
        let (cluster, calls) = scripted(to_lists, to_watches);
        let watch = Watch {
            what: "pods".into(),
            api: cluster.pods(),
            config: Default::default(),
            is_optional: false,
            digest: Box::new(|_| Some(())),
        };
        timeout(TEN_MINUTES, watch.run(|_| {})).await.unwrap_err();
        let calls = *calls.lock();
        assert!(expected.contains(&calls), "{calls} calls for {to_lists:?}, {to_watches:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_candidate_backs_off_as_far_as_the_leases_duration() {
    for (answer, expected) in [
        (Answer::Status(500), 40..=85),
        (Answer::RetryAfter(50), 8..=13),
        (Answer::RefusedConnection, 299..=301),
    ] {
        let (cluster, calls) = scripted(answer, answer);
        let [duration, renew_deadline, retry_period] = [15, 10, 2].map(Duration::from_secs);
        let settings = lease::Settings { name: None, duration, renew_deadline, retry_period };
        let candidate = lease::Candidate::new(&cluster, settings, "pool", None);
        timeout(TEN_MINUTES, candidate.run(CancellationToken::new(), |_| {})).await.unwrap_err();
        let calls = *calls.lock();
        assert!(expected.contains(&calls), "{calls} calls for {answer:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn readers_of_the_metrics_cannot_keep_a_failing_api_server_busy() {
    let (cluster, calls) = scripted(Answer::Status(500), Answer::Nothing);
    let reviewer = Reviewer::new(&cluster);
    for token in 0..600 {
        assert_eq!(reviewer.review_token(&token.to_string()).await, Verdict::Unknown);
        sleep(Duration::from_millis(100)).await;
    }
    assert!((8..=18).contains(&*calls.lock()));
}

#[test]
fn pauses_double_to_the_limit_and_start_again_after_a_quiet_time() {
    let (mut backoff, mut now) = (Backoff::up_to(LONGEST_PAUSE), Instant::now());
    for (quiet, bound) in [(0, 2), (2, 4), (4, 8), (8, 16), (16, 30), (89, 30), (90, 2)] {
        now += Duration::from_secs(quiet);
        let bound = Duration::from_secs(bound);
        assert!((bound / 2..=bound).contains(&backoff.pause(now)), "{bound:?}");
    }
}
