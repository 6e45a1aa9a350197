//! Metrics of the state that replicas share.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

#[derive(Clone, Copy, Debug)]
pub enum Skipped {
    Malformed,
    Newer,
    UnknownEndpoint,
    UnknownPrefix,
}

pub const REASONS: [&str; 4] = ["malformed", "newer_version", "unknown_endpoint", "unknown_prefix"];

#[derive(Debug, Default)]
pub struct Sharing {
    pub is_on: AtomicBool,
    pub is_connected: AtomicBool,
    pub published: AtomicU64,
    pub published_bytes: AtomicU64,
    pub dropped: AtomicU64,
    pub applied: AtomicU64,
    pub peer_requests: AtomicU64,
    pub skipped: [AtomicU64; REASONS.len()],
}

impl Sharing {
    pub fn skip(&self, reason: Skipped) {
        self.skipped[reason as usize].fetch_add(1, Relaxed);
    }
}
