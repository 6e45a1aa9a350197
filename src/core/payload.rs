//! Reads what routing needs from request and reply bodies, which otherwise stay bytes.

mod api;
mod audio;
mod coding;
mod document;
mod events;
mod form;
mod json;
mod kv_transfer;
mod media;
mod media_items;
mod members;
mod output_length;
mod prompt;
mod reply;
mod reply_error;
mod request;
mod search;
mod separators;
mod stream_options;
mod usage;
mod usage_remover;

pub use api::{Api, Parsers, Route};
pub use audio::{AudioCost, AudioHints};
pub use coding::Coding;
pub use form::{Format, find_query_model, query_with_model};
pub use kv_transfer::{TransferLimits, TransferParams};
pub use media::{FrameCost, MediaCosts, Modalities, Modality, Sampling, VideoCost, VideoHints};
pub use media_items::MediaItem;
pub use output_length::OutputLength;
pub use prompt::{BYTES_PER_TOKEN, Piece, Prompt};
pub use reply::{Framing, Rename, ReplyReader};
pub use reply_error::ReplyError;
pub use request::Request;
pub use search::ModelSearch;
pub use usage::Usage;
pub use usage_remover::UsageRemoval;
