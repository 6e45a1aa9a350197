//! Tools for trying usher without GPUs. Nothing in the server imports this.

mod engine;
pub mod mock;
