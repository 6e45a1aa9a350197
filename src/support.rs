//! Plumbing that knows nothing of routing.

pub mod address;
pub mod http2;
pub mod http_client;
pub mod line_file;
pub mod loan;
pub mod log;
pub mod process;
pub mod spool;
pub mod text;
pub mod tls;
pub mod yaml;
