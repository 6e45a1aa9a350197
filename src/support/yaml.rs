//! Reads YAML and JSON documents field by field, so that every mistake is found with its line.

mod fields;
mod node;
mod report;
#[cfg(test)]
pub mod survey;

pub use fields::Fields;
pub use node::Node;
pub use report::{Report, Severity, suggestion};
