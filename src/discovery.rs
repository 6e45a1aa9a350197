//! Finds the pool's endpoints, and keeps them current.

mod address;
pub mod file;
pub mod resolver;

pub use address::HostPort;
