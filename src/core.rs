//! The routing logic. It does no I/O, and its callers pass in the time and the random seed, so the
//! simulator and the tests run the same code as the server.

pub mod flow_control;
pub mod health;
pub mod index;
pub mod latency;
pub mod payload;
pub mod plugins;
pub mod pool;
pub mod scheduler;
mod sessions;
pub mod signal;
