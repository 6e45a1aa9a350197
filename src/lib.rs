//! usher, an endpoint picker for LLM inference gateways. The product is the binary.

mod admin;
mod app;
mod cmd;
mod config;
mod core;
mod extproc;
#[cfg(any(test, feature = "internals"))]
pub mod internals;
mod router;
mod sources;
mod support;
mod telemetry;
#[cfg(test)]
mod testing;

pub use cmd::run;
