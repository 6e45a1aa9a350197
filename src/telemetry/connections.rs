//! Connections and streams that failed before they reached a service.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use tracing::warn;

use super::{Page, Value};
use crate::support::log::Throttle;

#[derive(Clone, Copy, Debug)]
pub enum ConnectionFault {
    Tls,
    /// The client did not speak the port's version of HTTP, or broke its rules.
    Protocol,
    StreamReset,
}

const CAUSES: [&str; 3] = ["tls", "protocol", "stream_reset"];

/// The failures on one port.
#[derive(Debug)]
pub struct PortErrors {
    port: &'static str,
    counts: [AtomicU64; CAUSES.len()],
    throttles: [Throttle; CAUSES.len()],
}

impl PortErrors {
    pub fn new(port: &'static str) -> Arc<Self> {
        Arc::new(Self { port, counts: Default::default(), throttles: Default::default() })
    }

    /// Counts every failure, and logs one of each kind now and then.
    pub fn record(&self, fault: ConnectionFault, peer: SocketAddr, what: std::fmt::Arguments) {
        let so_far = self.counts[fault as usize].fetch_add(1, Relaxed) + 1;
        if self.throttles[fault as usize].allows(Instant::now()) {
            warn!(port = self.port, %peer, so_far, "{what}");
        }
    }
}

#[derive(Debug)]
pub struct ConnectionErrors {
    pub ext_proc: Arc<PortErrors>,
    pub health: Arc<PortErrors>,
    pub metrics: Arc<PortErrors>,
}

impl Default for ConnectionErrors {
    fn default() -> Self {
        let [ext_proc, health, metrics] = ["ext_proc", "health", "metrics"].map(PortErrors::new);
        Self { ext_proc, health, metrics }
    }
}

impl ConnectionErrors {
    pub fn write(&self, page: &mut Page) {
        let family = page.family(
            "usher_connection_errors_total",
            "Connections and streams that failed before they reached a service.",
        );
        for errors in [&self.ext_proc, &self.health, &self.metrics] {
            for (cause, count) in CAUSES.into_iter().zip(&errors.counts) {
                family.add(&[("port", errors.port), ("cause", cause)], Value::from(count));
            }
        }
    }
}
