//! Builds the replies to Envoy, and keeps them in order until they are sent.

use std::collections::VecDeque;

use bytes::Bytes;
use envoy_types::pb::{
    envoy::{
        config::core::v3::{
            HeaderValue, HeaderValueOption, header_value_option::HeaderAppendAction,
        },
        service::ext_proc::v3::{
            BodyMutation, BodyResponse, CommonResponse, HeaderMutation, HeadersResponse,
            ImmediateResponse, ProcessingResponse, StreamedBodyResponse, TrailersResponse,
            body_mutation::Mutation, processing_response::Response,
        },
        r#type::v3::HttpStatus,
    },
    google::protobuf::Struct,
};

use super::codec::{Chunk, Outbound, Side};
use crate::router::{Refusal, headers::DROPPED_REASON};

/// The largest body chunk. One big message would triple a body's memory and stall other streams.
/// With its framing, a chunk stays within the 64 KiB that some gateways allow a message.
const CHUNK_BYTES: usize = 62_000;

/// Changes to headers, and in the buffered modes to the body.
#[derive(Debug, Default)]
pub struct Changes {
    headers: HeaderMutation,
    pub body: Option<Vec<u8>>,
    /// The metadata that names the destination. Setting it also clears Envoy's route cache.
    pub routing: Option<Struct>,
}

impl Changes {
    /// Replaces every value that the header had.
    pub fn set(&mut self, name: &str, value: impl ToString) {
        let raw_value = value.to_string().into_bytes();
        self.headers.set_headers.push(HeaderValueOption {
            header: Some(HeaderValue { key: name.into(), raw_value, ..Default::default() }),
            append_action: HeaderAppendAction::OverwriteIfExistsOrAdd.into(),
            ..Default::default()
        });
    }

    pub fn remove(&mut self, name: impl Into<String>) {
        self.headers.remove_headers.push(name.into());
    }

    fn into_reply(
        self,
        wrap: impl FnOnce(Option<CommonResponse>) -> Response,
    ) -> ProcessingResponse {
        let replace = |body: Vec<u8>| match body.is_empty() {
            true => Mutation::ClearBody(true),
            false => Mutation::Body(body),
        };
        let common = CommonResponse {
            header_mutation: Some(self.headers).filter(|all| *all != HeaderMutation::default()),
            body_mutation: self.body.map(|body| BodyMutation { mutation: Some(replace(body)) }),
            clear_route_cache: self.routing.is_some(),
            ..Default::default()
        };
        ProcessingResponse { dynamic_metadata: self.routing, ..reply(wrap(Some(common))) }
    }
}

#[derive(Debug, Default)]
pub struct Outbox(VecDeque<Outbound>);

impl Outbox {
    pub fn answer_headers(&mut self, side: Side, changes: Changes) {
        self.push(changes.into_reply(|response| match side {
            Side::Request => Response::RequestHeaders(HeadersResponse { response }),
            Side::Response => Response::ResponseHeaders(HeadersResponse { response }),
        }));
    }

    /// Answers a body message, in the modes where Envoy keeps the bytes and awaits each answer.
    pub fn answer_body(&mut self, side: Side, changes: Changes) {
        self.push(changes.into_reply(|response| body_response(side, response)));
    }

    /// Sends body bytes in full duplex, where Envoy forwards only what is sent back.
    pub fn stream_body(&mut self, side: Side, body: Bytes, end_of_stream: bool) {
        if end_of_stream || !body.is_empty() {
            self.0.push_back(Outbound::Chunk(side, Chunk { body, end_of_stream }));
        }
    }

    /// Gives the last message dynamic metadata, which a bare chunk has no place for.
    pub fn attach(&mut self, metadata: Struct) {
        let message = match self.0.pop_back() {
            Some(Outbound::Other(message)) => *message,
            Some(Outbound::Chunk(side, Chunk { mut body, end_of_stream })) => {
                let tail = body.split_off(body.len().saturating_sub(CHUNK_BYTES / 2));
                self.stream_body(side, body, false);
                whole_chunk(side, tail, end_of_stream)
            }
            None => whole_chunk(Side::Response, Bytes::new(), false),
        };
        self.push(ProcessingResponse { dynamic_metadata: Some(metadata), ..message });
    }

    pub fn answer_trailers(&mut self, side: Side) {
        self.push(reply(match side {
            Side::Request => Response::RequestTrailers(TrailersResponse::default()),
            Side::Response => Response::ResponseTrailers(TrailersResponse::default()),
        }));
    }

    /// Answers the client with a JSON document, in the place of a model server.
    pub fn answer_client(&mut self, document: String) {
        let mut changes = Changes::default();
        changes.set("content-type", "application/json");
        self.push(reply(Response::ImmediateResponse(ImmediateResponse {
            status: Some(HttpStatus { code: http::StatusCode::OK.as_u16().into() }),
            headers: Some(changes.headers),
            body: document.into_bytes(),
            details: "usher_answered".into(),
            grpc_status: None,
        })));
    }

    pub fn refuse(&mut self, refusal: &Refusal) {
        let mut changes = Changes::default();
        changes.set("content-type", "application/json");
        if refusal.status() == http::StatusCode::TOO_MANY_REQUESTS {
            changes.set("retry-after", 1);
        }
        if let Some(reason) = refusal.dropped_reason() {
            changes.set(DROPPED_REASON, reason);
        }
        self.push(reply(Response::ImmediateResponse(ImmediateResponse {
            status: Some(HttpStatus { code: refusal.status().as_u16().into() }),
            headers: Some(changes.headers),
            body: refusal.body().into_bytes(),
            details: format!("usher_{}", refusal.code()),
            grpc_status: None,
        })));
    }

    /// The next message. A large body is split only as fast as the connection takes it.
    pub fn pop(&mut self) -> Option<Outbound> {
        match self.0.front_mut()? {
            Outbound::Chunk(side, Chunk { body, .. }) if body.len() > CHUNK_BYTES => {
                let head = Chunk { body: body.split_to(CHUNK_BYTES), end_of_stream: false };
                Some(Outbound::Chunk(*side, head))
            }
            _ => self.0.pop_front(),
        }
    }

    fn push(&mut self, message: ProcessingResponse) {
        self.0.push_back(Outbound::Other(Box::new(message)));
    }
}

fn reply(response: Response) -> ProcessingResponse {
    ProcessingResponse { response: Some(response), ..Default::default() }
}

fn whole_chunk(side: Side, body: Bytes, end_of_stream: bool) -> ProcessingResponse {
    let chunk = StreamedBodyResponse { body: body.into(), end_of_stream, ..Default::default() };
    let body_mutation = Some(BodyMutation { mutation: Some(Mutation::StreamedResponse(chunk)) });
    reply(body_response(side, Some(CommonResponse { body_mutation, ..Default::default() })))
}

fn body_response(side: Side, response: Option<CommonResponse>) -> Response {
    match side {
        Side::Request => Response::RequestBody(BodyResponse { response }),
        Side::Response => Response::ResponseBody(BodyResponse { response }),
    }
}

#[cfg(test)]
mod tests {
    use prost::Message as _;

    use super::*;

    #[test]
    fn metadata_goes_with_the_end_of_a_chunk_of_any_size() {
        for (size, is_last) in [(0, false), (0, true), (9, false), (200_000, true)] {
            let (mut outbox, body) =
                (Outbox::default(), Bytes::from_iter((0..size).map(|n| n as u8)));
            outbox.stream_body(Side::Response, body.clone(), is_last);
            outbox.attach(Struct::default());
            let (mut sent, mut marks) = (Vec::new(), Vec::new());
            while let Some(message) = outbox.pop() {
                let mut wire = Vec::new();
                message.encode(&mut wire);
                assert!(wire.len() < 64 << 10);
                let message = ProcessingResponse::decode(&*wire).unwrap();
                let Some(Response::ResponseBody(answer)) = message.response else { panic!() };
                let mutation = answer.response.unwrap().body_mutation.unwrap().mutation;
                let Some(Mutation::StreamedResponse(chunk)) = mutation else { panic!() };
                sent.extend(chunk.body);
                marks.push((message.dynamic_metadata.is_some(), chunk.end_of_stream));
            }
            assert_eq!((sent, marks.pop()), (body.to_vec(), Some((true, is_last))));
            assert!(marks.iter().all(|&mark| mark == (false, false)));
        }
    }
}
