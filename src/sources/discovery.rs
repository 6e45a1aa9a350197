//! Finds the pool's endpoints, and keeps them current.

pub mod file;
pub mod resolver;
