//! Plumbing that knows nothing of routing.

pub mod address;
pub mod http2;
pub mod http_client;
pub mod log;
pub mod process;
pub mod text;
pub mod tls;
pub mod yaml;
