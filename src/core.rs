//! The deciding core. It does no I/O, and is given the time and its random numbers, so the
//! simulator and the tests run the same code as the server.

pub mod flow_control;
pub mod health;
pub mod index;
pub mod payload;
pub mod plugins;
pub mod pool;
pub mod scheduler;
mod signal;
