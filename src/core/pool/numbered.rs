//! Numbered endpoints with no server behind them, for simulations and tests.

use std::net::SocketAddr;

use super::{Discovered, Labels, ROLE, Target};

/// The loopback port of endpoint 0. The other endpoints take the ports after it.
pub const FIRST_NUMBERED_PORT: u16 = 8000;

impl Discovered {
    pub fn numbered(index: usize) -> Self {
        let address = SocketAddr::from(([127, 0, 0, 1], FIRST_NUMBERED_PORT + index as u16));
        let target = Target::new(address.to_string(), "default".into(), address);
        Self { target, labels: Labels::new() }
    }

    pub fn in_role(mut self, role: &str) -> Self {
        self.labels.insert(ROLE.into(), role.into());
        self
    }
}

#[cfg(any(test, feature = "internals"))]
impl super::Pool {
    pub fn numbered(size: usize) -> Self {
        let pool = Self::default();
        pool.replace((0..size).map(Discovered::numbered));
        pool
    }
}
