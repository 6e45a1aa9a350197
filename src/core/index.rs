//! Hashes prompts into blocks, and remembers which blocks an endpoint is likely to hold.

mod adapters;
pub mod confidence;
pub mod exact;
mod hash;
mod lru;
pub mod spec;
mod tokens;

pub use adapters::Adapters;
pub use hash::hash_blocks;
pub use lru::{BYTES_PER_BLOCK, BlockCache, Pinned};
pub use tokens::{Cursor, Mark};
