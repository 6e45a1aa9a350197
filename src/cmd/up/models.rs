//! Asks the servers which models they serve, since usher takes them to be interchangeable.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use serde::Deserialize;
use tracing::warn;

use crate::sources::scrape::{Access, Fetcher};
use crate::support::address::HostPort;

#[derive(Deserialize)]
struct ModelList {
    data: Vec<Model>,
}

#[derive(Deserialize)]
struct Model {
    id: String,
}

/// Warns if the servers' lists differ, and returns the name of one model.
pub async fn compare(servers: Vec<HostPort>, access: &Access) -> Option<String> {
    let lists = join_all(servers.iter().map(|server| list(server, access))).await;
    let known: Vec<_> =
        servers.iter().zip(lists).filter_map(|(s, list)| Some((s, list?))).collect();
    let (_, first) = known.first()?;
    if known.iter().any(|(_, list)| list != first) {
        let lists: Vec<_> =
            known.iter().map(|(server, list)| format!("{server} has {list:?}")).collect();
        warn!(
            "the servers serve different models, but any request may go to any of them: {}",
            lists.join("; ")
        );
    }
    first.first().cloned()
}

/// A server that cannot be reached is left out here; its scraper says why.
async fn list(server: &HostPort, access: &Access) -> Option<BTreeSet<String>> {
    let url: http::Uri = format!("http://{server}/v1/models").parse().ok()?;
    let body = Fetcher::new(url.clone(), access).get(url, "application/json").await.ok()?;
    let list: ModelList = serde_json::from_slice(&body).ok()?;
    Some(list.data.into_iter().map(|model| model.id).collect())
}
