//! Reads what routing needs from request and reply bodies, which otherwise stay bytes.

mod api;
mod document;
mod events;
mod json;
mod media;
mod output_length;
mod prompt;
mod reply;
mod reply_error;
mod request;
mod usage;

pub use api::{Api, Parsers};
pub use media::{FrameCost, MediaCosts, Modalities, Sampling, VideoCost, VideoHints};
pub use output_length::OutputLength;
pub use prompt::{BYTES_PER_TOKEN, Piece, Prompt};
pub use reply::{Framing, Rename, ReplyReader};
pub use reply_error::ReplyError;
pub use request::Request;
pub use usage::Usage;
