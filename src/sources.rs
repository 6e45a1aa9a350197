//! The background work that tells the router about the pool: its members, their load and their caches.

pub mod discovery;
pub mod kubernetes;
pub mod kv_events;
pub mod replicas;
pub mod scrape;
