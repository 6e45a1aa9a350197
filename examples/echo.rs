//! The floor for benchmarks: a full-duplex ext_proc service, on one thread, that only echoes.
//!
//! Usage: `echo PORT ENDPOINT...`. Requests go to the endpoints in turn.

use std::{
    net::Ipv4Addr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use envoy_types::pb::envoy::{
    config::core::v3::{HeaderValue, HeaderValueOption},
    service::ext_proc::v3::{
        BodyMutation, BodyResponse, CommonResponse, HeaderMutation, HeadersResponse, HttpBody,
        ProcessingRequest, ProcessingResponse, StreamedBodyResponse,
        body_mutation::Mutation,
        external_processor_server::{ExternalProcessor, ExternalProcessorServer},
        processing_request::Request,
        processing_response::Response,
    },
};
use futures_util::{StreamExt as _, TryStreamExt as _, stream::BoxStream};
use tonic::{Status, Streaming, transport::Server};

struct Echo {
    endpoints: Vec<String>,
    turn: AtomicUsize,
}

#[tonic::async_trait]
impl ExternalProcessor for Echo {
    type ProcessStream = BoxStream<'static, Result<ProcessingResponse, Status>>;

    async fn process(
        &self,
        request: tonic::Request<Streaming<ProcessingRequest>>,
    ) -> Result<tonic::Response<Self::ProcessStream>, Status> {
        let endpoint =
            self.endpoints[self.turn.fetch_add(1, Relaxed) % self.endpoints.len()].clone();
        let replies = request.into_inner().map_ok(move |message| ProcessingResponse {
            response: message.request.map(|request| answer(request, &endpoint)),
            ..Default::default()
        });
        Ok(tonic::Response::new(replies.boxed()))
    }
}

fn answer(request: Request, endpoint: &str) -> Response {
    match request {
        Request::RequestHeaders(_) => Response::RequestHeaders(route_to(endpoint)),
        Request::ResponseHeaders(_) => Response::ResponseHeaders(Default::default()),
        Request::RequestBody(chunk) => Response::RequestBody(echo(chunk)),
        Request::ResponseBody(chunk) => Response::ResponseBody(echo(chunk)),
        Request::RequestTrailers(_) => Response::RequestTrailers(Default::default()),
        Request::ResponseTrailers(_) => Response::ResponseTrailers(Default::default()),
    }
}

fn route_to(endpoint: &str) -> HeadersResponse {
    let key = "x-gateway-destination-endpoint".into();
    let header = Some(HeaderValue { key, raw_value: endpoint.into(), ..Default::default() });
    let set_headers = vec![HeaderValueOption { header, ..Default::default() }];
    let header_mutation = Some(HeaderMutation { set_headers, ..Default::default() });
    HeadersResponse { response: Some(CommonResponse { header_mutation, ..Default::default() }) }
}

fn echo(HttpBody { body, end_of_stream, .. }: HttpBody) -> BodyResponse {
    let chunk = StreamedBodyResponse { body, end_of_stream, ..Default::default() };
    let body_mutation = Some(BodyMutation { mutation: Some(Mutation::StreamedResponse(chunk)) });
    BodyResponse { response: Some(CommonResponse { body_mutation, ..Default::default() }) }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [port, endpoints @ ..] = &arguments[..] else {
        anyhow::bail!("usage: echo PORT ENDPOINT...")
    };
    anyhow::ensure!(!endpoints.is_empty(), "no endpoint was given");
    let echo = Echo { endpoints: endpoints.to_vec(), turn: AtomicUsize::new(0) };
    Server::builder()
        .initial_connection_window_size(i32::MAX as u32)
        .initial_stream_window_size(256 << 10)
        .serve((Ipv4Addr::LOCALHOST, port.parse()?).into(), ExternalProcessorServer::new(echo))
        .await?;
    Ok(())
}
