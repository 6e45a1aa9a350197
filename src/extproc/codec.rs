//! ext_proc's messages on the wire, with a short cut for body chunks.
//!
//! Envoy repeats its metadata with each token, and the generated types would build maps for it and
//! copy the body. Everything else goes through them.

use bytes::{Buf as _, BufMut, Bytes};
use envoy_types::pb::envoy::{
    config::core::v3::Metadata,
    service::ext_proc::v3::{HttpBody, HttpHeaders, ProcessingRequest, ProcessingResponse},
};
use prost::{
    DecodeError, Message,
    encoding::{self, WireType},
};
use tonic::{
    Status,
    codec::{self, BufferSettings, DecodeBuf, EncodeBuf},
};

use crate::router::headers::Headers;

/// The initial size of a stream's two buffers. Small ones stay in the CPU's cache, and can grow.
const BUFFER_BYTES: usize = 1024;
const YIELD_BYTES: usize = 32 << 10;
/// The keys of `request_body` and `response_body`, with which Envoy begins such messages.
const REQUEST_CHUNK_KEY: u8 = 4 << 3 | WireType::LengthDelimited as u8;
const REPLY_CHUNK_KEY: u8 = 5 << 3 | WireType::LengthDelimited as u8;

#[derive(Clone, Copy, Debug)]
pub enum Side {
    Request,
    Response,
}

/// The fields that `HttpBody` and `StreamedBodyResponse` share.
#[derive(Clone, PartialEq, Message)]
pub struct Chunk {
    #[prost(bytes = "bytes", tag = "1")]
    pub body: Bytes,
    #[prost(bool, tag = "2")]
    pub end_of_stream: bool,
}

impl From<HttpBody> for Chunk {
    fn from(chunk: HttpBody) -> Self {
        Self { body: chunk.body.into(), end_of_stream: chunk.end_of_stream }
    }
}

#[derive(Message)]
struct LeanRequest {
    #[prost(message, tag = "4")]
    request_body: Option<Chunk>,
    #[prost(message, tag = "8")]
    metadata_context: Option<Metadata>,
    #[prost(bool, tag = "10")]
    observability_mode: bool,
    #[prost(message, tag = "11")]
    protocol_config: Option<()>,
}

#[derive(Message)]
struct LeanReply {
    #[prost(message, tag = "5")]
    response_body: Option<Chunk>,
    #[prost(bool, tag = "10")]
    observability_mode: bool,
    #[prost(message, tag = "11")]
    protocol_config: Option<()>,
}

#[derive(Debug)]
pub enum Inbound {
    RequestChunk(Chunk, Option<Metadata>),
    ReplyChunk(Chunk),
    Other(Box<ProcessingRequest>),
}

impl Inbound {
    pub fn decode(bytes: Bytes) -> Result<Self, DecodeError> {
        if bytes.first() == Some(&REPLY_CHUNK_KEY)
            && let LeanReply {
                response_body: Some(chunk),
                observability_mode: false,
                protocol_config: None,
            } = LeanReply::decode(bytes.clone())?
        {
            return Ok(Self::ReplyChunk(chunk));
        }
        if bytes.first() == Some(&REQUEST_CHUNK_KEY)
            && let LeanRequest {
                request_body: Some(chunk),
                metadata_context,
                observability_mode: false,
                protocol_config: None,
            } = LeanRequest::decode(bytes.clone())?
        {
            return Ok(Self::RequestChunk(chunk, metadata_context));
        }
        Ok(Self::Other(Box::new(ProcessingRequest::decode(bytes)?)))
    }
}

#[derive(Debug)]
pub enum Outbound {
    /// A body chunk in full duplex.
    Chunk(Side, Chunk),
    Other(Box<ProcessingResponse>),
}

impl Outbound {
    pub fn encode(&self, out: &mut impl BufMut) {
        let (side, chunk) = match self {
            Self::Chunk(side, chunk) => (side, chunk),
            Self::Other(message) => return message.encode_raw(out),
        };
        // request_body or response_body . response . body_mutation . streamed_response
        let path = [if matches!(side, Side::Request) { 3 } else { 4 }, 1, 3, 3];
        let mut lengths = [chunk.encoded_len(); 4];
        for depth in (0..3).rev() {
            let inner = lengths[depth + 1];
            lengths[depth] = 1 + prost::length_delimiter_len(inner) + inner;
        }
        for (field, length) in path.into_iter().zip(lengths) {
            encoding::encode_key(field, WireType::LengthDelimited, out);
            encoding::encode_varint(length as u64, out);
        }
        chunk.encode_raw(out);
    }
}

/// Extracts the headers. Older Envoys put each value in `value`, and newer ones in `raw_value`.
pub fn headers_of(message: HttpHeaders) -> Headers {
    let all = message.headers.unwrap_or_default().headers.into_iter();
    let all =
        all.map(|h| (h.key, if h.raw_value.is_empty() { h.value.into() } else { h.raw_value }));
    Headers(all.collect())
}

pub struct Codec;

impl codec::Codec for Codec {
    type Encode = Outbound;
    type Decode = Inbound;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl codec::Encoder for Codec {
    type Item = Outbound;
    type Error = Status;

    fn encode(&mut self, message: Outbound, out: &mut EncodeBuf) -> Result<(), Status> {
        message.encode(out);
        Ok(())
    }

    fn buffer_settings(&self) -> BufferSettings {
        BufferSettings::new(BUFFER_BYTES, YIELD_BYTES)
    }
}

impl codec::Decoder for Codec {
    type Item = Inbound;
    type Error = Status;

    fn decode(&mut self, from: &mut DecodeBuf) -> Result<Option<Inbound>, Status> {
        let message = Inbound::decode(from.copy_to_bytes(from.remaining()));
        message.map(Some).map_err(|error| Status::internal(error.to_string()))
    }

    fn buffer_settings(&self) -> BufferSettings {
        BufferSettings::new(BUFFER_BYTES, YIELD_BYTES)
    }
}
