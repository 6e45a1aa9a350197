//! Follows the engines' KV-cache events, for the exact index.
//!
//! Events hold whole prompts and their salts. None of that is logged, or kept past its message.

mod decode;
mod feed;
mod groups;
mod mirror;
mod neighbours;
mod snapshot;
mod subscription;
#[cfg(test)]
mod tests;
pub mod zmtp;

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

pub use subscription::{follow_pods, serve_publishers};
#[cfg(any(test, feature = "internals"))]
pub use {decode::decode, mirror::Mirror};

use crate::core::index::ExactSpec;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub index: Arc<ExactSpec>,
    pub topic_prefix: String,
    /// Rank 0's port, if pods are subscribed to as they are discovered.
    pub pod_port: Option<u16>,
    pub replay_port: Option<u16>,
    pub snapshot_port: Option<u16>,
    /// Where publishers connect to us instead; with no IP, on every interface.
    pub listener: Option<(Option<IpAddr>, u16)>,
}

impl Settings {
    /// Whether both settings need the same subscriptions. Weights and speculation may differ.
    pub fn subscribes_as(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.index, &other.index);
        ours.block_tokens == theirs.block_tokens
            && ours.tiers.iter().map(|(name, _)| name).eq(theirs.tiers.iter().map(|(name, _)| name))
            && *self == Self { index: Arc::clone(ours), ..other.clone() }
    }
}

/// Each rank publishes on the port after that of the one before.
fn address_of(endpoint: SocketAddr, port: u16, rank: u16) -> SocketAddr {
    SocketAddr::new(endpoint.ip(), port.saturating_add(rank))
}
