//! usher, an endpoint picker for LLM inference gateways. The product is the binary.
//!
//! `cmd` starts `app`, which serves `extproc`. A request goes from there through `router` to
//! `core::scheduler`. `router::response` follows its reply and records it in `telemetry`, which
//! `admin` shows. `docs/explanations/architecture.md` lists the files in order.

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
