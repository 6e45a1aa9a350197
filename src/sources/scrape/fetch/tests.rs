use std::{
    convert::Infallible,
    net::Ipv4Addr,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use axum::{
    body::Body,
    response::{IntoResponse, Redirect, Response},
};
use futures_util::{FutureExt as _, stream};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt as _, AsyncWriteExt as _, BufReader},
    net::TcpListener,
};

use super::*;
use crate::app::flags::ServeFlags;
use crate::sources::scrape::read_page;

const VLLM: &str = "vllm:num_requests_waiting 3\n";
const LLAMA_CPP: &str = "llamacpp:requests_deferred 3\n";

struct Server {
    origin: String,
    asked: Arc<Mutex<Vec<String>>>,
}

impl Server {
    /// `answer` is given the server's origin, and each request's path and query.
    async fn start(answer: impl Fn(&str, &str) -> Response + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let origin = format!("http://{}", listener.local_addr().unwrap());
        let server = Self { origin: origin.clone(), asked: Arc::default() };
        let (asked, answer) = (server.asked.clone(), Arc::new(answer));
        let routes = axum::Router::new().fallback(async move |url: Uri| {
            asked.lock().push(url.to_string());
            answer(&origin, &url.to_string())
        });
        tokio::spawn(async { axum::serve(listener, routes).await });
        server
    }

    fn url(&self, path: &str) -> Uri {
        format!("{}{path}", self.origin).parse().unwrap()
    }

    fn fetcher(&self, path: &str) -> Fetcher {
        Fetcher::new(self.url(path), &access())
    }

    fn take_asked(&self) -> Vec<String> {
        std::mem::take(&mut self.asked.lock())
    }
}

fn access() -> Access {
    ServeFlags::default().scrape.access.access().unwrap()
}

async fn reading(fetcher: &mut Fetcher) -> Result<Reading, ScrapeError> {
    Ok(fetcher.scrape(read_page, &[]).await?.1)
}

#[tokio::test]
async fn a_redirect_within_the_origin_is_followed_once_and_remembered() {
    for (status, location) in
        [(307, "ORIGIN/metrics/"), (301, "/metrics/"), (302, "metrics/"), (308, "/a/../metrics/#b")]
    {
        let server = Server::start(move |origin, path| match path {
            "/metrics/" => VLLM.into_response(),
            _ => {
                let location = [("location", location.replace("ORIGIN", origin))];
                (StatusCode::from_u16(status).unwrap(), location).into_response()
            }
        })
        .await;
        let mut fetcher = server.fetcher("/metrics");
        for _ in 0..2 {
            assert_eq!(reading(&mut fetcher).await.unwrap().waiting, Some(3), "{location}");
        }
        assert_eq!(server.take_asked(), ["/metrics", "/metrics/", "/metrics/"]);
    }
}

#[tokio::test]
async fn a_redirect_that_has_moved_is_followed_anew() {
    let version = Arc::new(AtomicU32::new(0));
    let served = version.clone();
    let server = Server::start(move |_, path| {
        let current = format!("/v{}", served.load(Relaxed));
        match path {
            "/metrics" => Redirect::temporary(&current).into_response(),
            _ if path == current => VLLM.into_response(),
            _ => StatusCode::NOT_FOUND.into_response(),
        }
    })
    .await;
    let mut fetcher = server.fetcher("/metrics");
    for _ in 0..2 {
        assert_eq!(reading(&mut fetcher).await.unwrap().waiting, Some(3));
        version.fetch_add(1, Relaxed);
    }
}

#[tokio::test]
async fn a_redirect_to_another_origin_or_in_a_loop_is_an_error() {
    let other = Server::start(|_, _| VLLM.into_response()).await;
    let elsewhere = other.url("/metrics").to_string();
    for location in [elsewhere.clone(), elsewhere.replace("http:", ""), "/metrics".into()] {
        let server =
            Server::start(move |_, _| Redirect::temporary(&location).into_response()).await;
        let error = reading(&mut server.fetcher("/metrics")).await.unwrap_err();
        assert!(matches!(error, ScrapeError::Status(StatusCode::TEMPORARY_REDIRECT)), "{error}");
    }
    assert_eq!(other.take_asked(), [""; 0]);
    let url = other.url("/metrics");
    assert_eq!(within_origin(&url, &elsewhere.replace("http:", "https:")), None);
}

#[tokio::test]
async fn another_path_gives_its_status() {
    let server = Server::start(|_, path| match path {
        "/health" => StatusCode::OK.into_response(),
        _ => StatusCode::SERVICE_UNAVAILABLE.into_response(),
    })
    .await;
    let mut fetcher = server.fetcher("/metrics?a=b");
    assert_eq!(fetcher.status_of("/health").await.unwrap(), 200);
    assert_eq!(fetcher.status_of("/ready").await.unwrap(), 503);
}

fn props(slots: u32) -> Response {
    format!(r#"{{"total_slots":{slots},"default_generation_settings":{{"n_ctx":100}}}}"#)
        .into_response()
}

#[tokio::test]
async fn llama_cpp_is_asked_for_its_props_once_in_each_run() {
    let run = Arc::new(AtomicU32::new(0));
    let served = run.clone();
    let server = Server::start(move |_, path| match (served.load(Relaxed), path) {
        (0, _) => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        (run, "/props") => props(run),
        (run @ ..3, _) => ([(props::START_TIME, run.to_string())], LLAMA_CPP).into_response(),
        _ => LLAMA_CPP.into_response(),
    })
    .await;
    let mut fetcher = server.fetcher("/metrics");
    // The last two runs give no start time, but are seen to load.
    for slots in [1, 2, 3, 0, 4] {
        run.store(slots, Relaxed);
        for _ in 0..3 {
            let sizes =
                reading(&mut fetcher).await.ok().and_then(|r| r.slots.zip(r.capacity_tokens));
            assert_eq!(sizes, (slots > 0).then_some((slots.into(), 100 * u64::from(slots))));
        }
        let asked = server.take_asked().into_iter().filter(|path| path == "/props");
        assert_eq!(asked.count(), usize::from(slots > 0));
    }
}

#[tokio::test]
async fn missing_props_cost_no_reading_and_few_requests() {
    for (status, expected) in [(200, 1), (404, 1), (503, 3)] {
        let server = Server::start(move |_, path| match path {
            "/props" => (StatusCode::from_u16(status).unwrap(), "{}").into_response(),
            _ => LLAMA_CPP.into_response(),
        })
        .await;
        let mut fetcher = server.fetcher("/metrics");
        for _ in 0..5 {
            let reading = reading(&mut fetcher).await.unwrap();
            assert_eq!((reading.waiting, reading.slots), (Some(3), None));
        }
        assert_eq!(server.take_asked().len(), 5 + expected, "{status}");
    }
}

#[tokio::test]
async fn no_request_makes_a_llama_cpp_router_load_a_model() {
    let server = Server::start(|_, _| LLAMA_CPP.into_response()).await;
    for path in ["/api/metrics?model=a%2Fb", "/api/metrics?model=a%2Fb&autoload=false"] {
        reading(&mut server.fetcher(path)).await.unwrap();
        let expected = ["metrics", "props"].map(|p| format!("/api/{p}?model=a%2Fb&autoload=false"));
        assert_eq!(server.take_asked(), expected);
    }
}

#[tokio::test]
async fn only_eight_pages_of_the_largest_size_are_held_and_a_small_one_never_waits() {
    let chunked = |kibibytes| {
        let chunk = Ok::<_, Infallible>(Bytes::from(vec![b'\n'; 1 << 10]));
        Body::from_stream(stream::iter(vec![chunk; kibibytes])).into_response()
    };
    let server = Server::start(move |_, path| chunked(path[1..].parse().unwrap())).await;
    let access = access();
    let get = |path| {
        let (mut connection, url) = (Connection::new(&access), server.url(path));
        tokio::spawn(async move { connection.get(url, "*/*").await })
    };
    let mut held = Vec::new();
    for _ in 0..8 {
        held.push(get("/257").await.unwrap().unwrap());
    }
    let mut ninth = get("/257");
    for _ in 0..3 {
        assert_eq!(get("/256").await.unwrap().unwrap().body.len(), 256 << 10);
    }
    assert!((&mut ninth).now_or_never().is_none());
    held.pop();
    assert_eq!(ninth.await.unwrap().unwrap().body.len(), 257 << 10);
    assert!(matches!(get("/16385").await.unwrap(), Err(ScrapeError::TooLarge)));
}

/// Answers each request on a socket with the next of `replies`, and then closes the socket.
/// Returns its URL, and the heads that it has read on each socket.
async fn serve_raw(replies: &'static [&'static str]) -> (Uri, Arc<Mutex<Vec<Vec<String>>>>) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let url = format!("http://{}/a?b", listener.local_addr().unwrap()).parse().unwrap();
    let sockets = Arc::<Mutex<Vec<Vec<String>>>>::default();
    let heads = sockets.clone();
    tokio::spawn(async move {
        loop {
            let mut socket = BufReader::new(listener.accept().await.unwrap().0);
            heads.lock().push(Vec::new());
            for reply in replies {
                let mut head = String::new();
                while socket.read_line(&mut head).await.is_ok_and(|bytes| bytes > 2) {}
                if head.is_empty() {
                    break;
                }
                heads.lock().last_mut().unwrap().push(head);
                socket.write_all(reply.as_bytes()).await.unwrap();
            }
        }
    });
    (url, sockets)
}

const SIZED: &str = "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nab";

#[tokio::test]
async fn a_socket_is_used_for_as_long_as_its_server_allows() {
    const CHUNKED: &str = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n\
                           1\r\na\r\n1\r\nb\r\n0\r\nc: d\r\n\r\n";
    const CLOSING: &str = "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 2\r\n\r\nab";
    const OVERLONG: &str = "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nabc";
    const MOVED: &str = "HTTP/1.1 307 Moved\r\nlocation: /c\r\ncontent-length: 1\r\n\r\nx";
    let cases: [(&[&str], &[usize]); 7] = [
        (&[SIZED, CHUNKED, SIZED, SIZED], &[4]),
        (&[MOVED, SIZED, SIZED, SIZED, SIZED], &[5]),
        (&[SIZED, SIZED, SIZED], &[3, 1]),
        (&[SIZED, SIZED, ""], &[3, 2]),
        (&[SIZED, CLOSING, SIZED], &[2, 2]),
        (&[SIZED, OVERLONG, SIZED], &[2, 2]),
        (&["HTTP/1.0 200 OK\r\n\r\nab"], &[1, 1, 1, 1]),
    ];
    for (replies, expected) in cases {
        let (url, sockets) = serve_raw(replies).await;
        let mut connection = Connection::new(&access());
        for _ in 0..4 {
            assert_eq!(connection.get(url.clone(), "*/*").await.unwrap().body, "ab");
        }
        let sockets = sockets.lock();
        assert_eq!(Vec::from_iter(sockets.iter().map(Vec::len)), expected, "{replies:?}");
        let host = url.authority().unwrap();
        assert_eq!(
            sockets[0][0],
            format!("GET /a?b HTTP/1.1\r\nhost: {host}\r\naccept: */*\r\n\r\n")
        );
    }
}

#[tokio::test]
async fn each_port_keeps_its_own_socket() {
    let servers = [serve_raw(&[SIZED; 3]).await, serve_raw(&[SIZED; 3]).await];
    let mut connection = Connection::new(&access());
    for (url, _) in servers.iter().cycle().take(6) {
        connection.get(url.clone(), "*/*").await.unwrap();
    }
    for (_, sockets) in servers {
        assert_eq!(Vec::from_iter(sockets.lock().iter().map(Vec::len)), [3]);
    }
}

#[tokio::test]
async fn a_reply_that_is_cut_short_or_is_no_http_is_an_error() {
    let cases: [&[&str]; 4] = [
        &[""],
        &["SSH-2.0\r\n\r\n"],
        &["HTTP/1.1 200 OK\r\ncontent-length: 3\r\n\r\nab"],
        &["HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n"],
    ];
    for replies in cases {
        let (url, _) = serve_raw(replies).await;
        let result = Connection::new(&access()).get(url, "*/*").await;
        assert!(matches!(result, Err(ScrapeError::Unreachable(_))), "{replies:?}");
    }
}
