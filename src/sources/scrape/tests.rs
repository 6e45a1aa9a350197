use std::net::Ipv4Addr;

use axum::{extract::State, http::Uri};
use parking_lot::Mutex;
use tokio::{net::TcpListener, runtime::Handle, task::yield_now};

use super::*;
use crate::app::flags::ServeFlags;
use crate::core::{
    pool::{Discovered, Pool, Target},
    scheduler::RequestFeatures,
};
use crate::router::RouteRequest;
use crate::telemetry::Metrics;
use crate::testing::policy;

const GAUGES: &str = "vllm:num_requests_waiting 3\nvllm:kv_cache_usage_perc 0.5\n";

type Asked = Arc<Mutex<Vec<String>>>;

/// A server with a large page, which answers a filter with `filtered`.
async fn serve(filtered: &'static str) -> (std::net::SocketAddr, Asked) {
    let page = async move |State(asked): State<Asked>, url: Uri| {
        asked.lock().push(url.to_string());
        let whole = || GAUGES.to_owned() + &"# filler\n".repeat(1000);
        if url.query().is_some() { filtered.into() } else { whole() }
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let asked = Asked::default();
    let address = listener.local_addr().unwrap();
    let routes = axum::Router::new().fallback(page).with_state(asked.clone());
    tokio::spawn(async { axum::serve(listener, routes).await });
    (address, asked)
}

#[tokio::test]
async fn r02_vllm_is_asked_for_few_series_unless_that_loses_any() {
    let partial = "vllm:num_requests_waiting 3\n";
    for (filtered, expected) in [(GAUGES, "wfff"), ("", "wfwww"), (partial, "wfwww")] {
        let (address, asked) = serve(filtered).await;
        let access = ServeFlags::default().scrape.access.access().unwrap();
        let mut fetcher =
            Fetcher::new(format!("http://{address}/metrics").parse().unwrap(), &access);
        for _ in 0..4 {
            let (_, reading) = fetcher.scrape(read_page, &["jobs".into()]).await.unwrap();
            assert_eq!((reading.waiting, reading.kv_usage), (Some(3), Some(0.5)));
        }
        let asked = asked.lock();
        let kinds: String =
            asked.iter().map(|url| if url == "/metrics" { 'w' } else { 'f' }).collect();
        assert_eq!(kinds, expected);
        assert!(asked[1].starts_with("/metrics/?name%5B%5D=vllm:") && asked[1].ends_with("=jobs"));
    }
}

#[test]
fn r12_a_new_start_time_or_a_lower_counter_is_a_restart() {
    let resets = |before: &str, after: &str| {
        let read = |lines| read_page(&format!("{GAUGES}{lines}")).unwrap().1;
        let endpoint = Pool::numbered(1).members()[0].clone();
        endpoint.publish(read(before), 0, Instant::now(), Duration::ZERO);
        reach::detect_resets(&endpoint, &read(after));
        [&endpoint.restarts, &endpoint.device_losses].map(|count| count.load(Relaxed))
    };
    for (name, before, after, expected) in [
        ("process_start_time_seconds", 1000, 1060, [1, 0]),
        ("process_start_time_seconds", 1000, 1001, [0, 0]),
        ("vllm:prefix_cache_queries_total", 9, 0, [1, 0]),
        ("vllm:prefix_cache_queries_total", 9, 10, [0, 0]),
        ("gufo_device_lost_total", 1, 2, [0, 1]),
        ("gufo_device_lost_total", 1, 1, [0, 0]),
    ] {
        let [before, after] = [before, after].map(|value| format!("{name} {value}"));
        assert_eq!(resets(&before, &after), expected, "{before} to {after}");
        assert_eq!(resets("", &after), [0, 0]);
    }
}

#[tokio::test]
async fn a_restart_that_closes_the_port_and_resets_the_counters_counts_once() {
    let counted = |queries| read_page(&format!("vllm:prefix_cache_queries {queries}")).unwrap().1;
    for is_scraped_first in [false, true] {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let target = Target::new("pod".into(), String::new(), socket.local_addr().unwrap());
        let pool = Pool::default();
        pool.replace([Discovered { target, labels: Default::default() }]);
        let endpoint = pool.members()[0].clone();
        let scrape = |queries| {
            reach::detect_resets(&endpoint, &counted(queries));
            endpoint.publish(counted(queries), 0, Instant::now(), Duration::ZERO);
        };
        let (answered, answers) = watch::channel(false);
        let changed = tokio::sync::Notify::new();
        let restart = async {
            scrape(9);
            answered.send_replace(false);
            changed.notified().await;
            is_scraped_first.then(|| scrape(1));
            answered.send_replace(true);
            changed.notified().await;
            scrape(1);
            assert_eq!(endpoint.restarts.load(Relaxed), 1);
            scrape(0);
        };
        tokio::select! {
            () = reach::watch_port(&endpoint, answers, true, || changed.notify_one()) => {}
            () = restart => {}
        }
        assert_eq!(endpoint.restarts.load(Relaxed), 2);
    }
}

#[tokio::test]
async fn r04_a_thousand_endpoints_come_and_go_and_leave_no_task_index_or_series() {
    let (address, _) = serve(GAUGES).await;
    let (pool, flags) = (Arc::new(Pool::default()), ServeFlags::default());
    let router =
        Arc::new(Router::new(pool.clone(), policy(""), Metrics::new(9), Default::default()));
    let scraping = (flags.scrape.settings(), flags.scrape.access.access().unwrap());
    tokio::spawn(follow(router.clone(), Some(scraping), None));
    let tasks = || Handle::current().metrics().num_alive_tasks();
    let tasks_before = tasks();

    for number in 0..1000 {
        let target = Target::new(format!("pod-{number}"), String::new(), address);
        pool.replace([Discovered { target, labels: Default::default() }]);
        let features = RequestFeatures::hashed(router.policy(), &[], |_, _| vec![number]);
        let in_flight = router
            .dispatch(&RouteRequest::bare(&router, features), Default::default(), Instant::now())
            .unwrap();
        // Some leave before their first scrape, and some with a connection open.
        while number % 10 == 0
            && in_flight.assignment().endpoint.snapshot().reading.waiting.is_none()
        {
            yield_now().await;
        }
        yield_now().await;
    }
    let last = Arc::downgrade(&pool.members()[0]);
    pool.replace([]);
    // The server has a task for each connection, so this counts sockets too.
    let settled = async {
        while tasks() > tasks_before {
            yield_now().await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), settled).await.unwrap();
    assert!(!flags.metrics_view().render(&router, Instant::now()).contains("pod-"));
    assert_eq!((router.index_sizes()[0].1, last.strong_count()), (0, 0));
}
