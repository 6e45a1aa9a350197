use std::net::Ipv4Addr;

use envoy_types::pb::envoy::service::ext_proc::v3::{
    HttpHeaders, ProcessingRequest, external_processor_client::ExternalProcessorClient,
    processing_request::Request,
};
use fastrand::Rng;
use futures_util::stream;
use tokio::sync::mpsc;

use super::*;
use crate::app::flags::ServeFlags;
use crate::core::scheduler::{Candidate, Filter, Observer, PluginContext};
use crate::extproc;
use crate::router::Router;
use crate::telemetry::Metrics;
use crate::testing::{policy, pool_of};

fn server(routes: axum::Router) -> Arc<Server> {
    Arc::new(Server::new(routes, Protocol::Grpc, &PortErrors::new("test")))
}

/// A filter that panics under the scheduler's lock, on the second request.
#[derive(Debug)]
struct Bomb(std::sync::atomic::AtomicU32);

impl Observer for Bomb {}

impl Filter for Bomb {
    fn filter(&self, _: PluginContext, _: &mut Vec<Candidate>, _: &mut Rng) {
        assert_ne!(self.0.fetch_add(1, Relaxed), 1, "a planted bug");
    }
}

#[tokio::test]
async fn a_panic_ends_its_own_stream_and_no_other_on_the_connection() {
    let mut policy = Arc::into_inner(policy("")).unwrap();
    let profile = &mut policy.profiles[0];
    profile.filters.push(profile.picker.with(Arc::new(Bomb(0.into()))));
    let router =
        Arc::new(Router::new(pool_of(1), policy.into(), Metrics::new(1), Default::default()));
    let routes = extproc::routes(router.clone(), ServeFlags::default().routing.settings(false));
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(server(routes).accept(listener));

    let client = ExternalProcessorClient::connect(url).await.unwrap();
    let message = |request| ProcessingRequest { request: Some(request), ..Default::default() };
    let open = async || {
        let (sender, mut messages) = mpsc::unbounded_channel();
        let headers = HttpHeaders { end_of_stream: true, ..Default::default() };
        sender.send(message(Request::RequestHeaders(headers))).unwrap();
        let messages = stream::poll_fn(move |cx| messages.poll_recv(cx));
        let mut replies = client.clone().process(messages).await.ok()?.into_inner();
        replies.message().await.ok()??;
        Some((sender, replies))
    };

    let (earlier, mut replies) = open().await.unwrap();
    assert!(open().await.is_none());
    let _later = open().await.unwrap();
    earlier.send(message(Request::ResponseHeaders(HttpHeaders::default()))).unwrap();
    assert!(replies.message().await.unwrap().is_some());
    assert_eq!(router.metrics.decisions.recent().len(), 2);
}

#[tokio::test]
async fn nagles_algorithm_is_off_on_each_connection() {
    let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    drop(std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap());
    let (socket, peer) = listener.accept().unwrap();
    socket.set_nonblocking(true).unwrap();
    let same_socket = socket.try_clone().unwrap();
    server(axum::Router::new()).serve(socket, peer).await;
    assert!(same_socket.nodelay().unwrap());
}
