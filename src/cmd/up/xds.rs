//! Gives Envoy the parts of its config that change, over the REST form of xDS.
//!
//! Unlike files for Envoy to watch, this keeps keys off the disk, and tells when a change is in force.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::anyhow;
use axum::{
    Json,
    extract::{Path, State},
    http::StatusCode,
    routing::post,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tracing::error;

use crate::support::process::{listen, vital};

pub const CLUSTER: &str = "xds";
/// How long a poll is held while nothing changes.
const LONGEST_POLL: Duration = Duration::from_secs(600);
const LONGEST_UPTAKE: Duration = Duration::from_secs(10);
/// Envoy asks again at once for what it has just refused.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(1);

/// The `ConfigSource` by which Envoy finds this server.
pub fn source() -> Value {
    json!({
        "resource_api_version": "V3",
        // Envoy must not begin to serve without its keys.
        "initial_fetch_timeout": "0s",
        "api_config_source": {
            "api_type": "REST",
            "transport_api_version": "V3",
            "cluster_names": [CLUSTER],
            "refresh_delay": "0.005s",
            "request_timeout": format!("{}s", 2 * LONGEST_POLL.as_secs()),
        },
    })
}

pub struct Xds {
    pub routes: Resource,
    pub endpoints: Resource,
    pub secrets: Resource,
    /// Every user of this machine can reach the port, so Envoy gives this as its node's id.
    password: String,
}

impl Xds {
    pub fn new() -> anyhow::Result<Self> {
        let mut bytes = [0; 16];
        let random = rustls::crypto::aws_lc_rs::default_provider().secure_random;
        random.fill(&mut bytes).map_err(|_| anyhow!("the system gives no random numbers"))?;
        Ok(Self {
            routes: Resource::new("envoy.config.route.v3.RouteConfiguration"),
            endpoints: Resource::new("envoy.config.endpoint.v3.ClusterLoadAssignment"),
            secrets: Resource::new("envoy.extensions.transport_sockets.tls.v3.Secret"),
            password: format!("{:032x}", u128::from_le_bytes(bytes)),
        })
    }

    pub fn password(&self) -> &str {
        &self.password
    }

    pub fn serve(self: &Arc<Self>) -> anyhow::Result<(SocketAddr, vital::Task)> {
        let listener = listen::bind(Some(Ipv4Addr::LOCALHOST.into()), 0, "for Envoy's config")?;
        let address = listener.local_addr()?;
        let routes = axum::Router::new().route("/v3/{call}", post(answer)).with_state(self.clone());
        let serve = async { _ = axum::serve(listener, routes).await };
        Ok((address, vital::spawn("the server of Envoy's config", serve)))
    }

    /// Envoy has gone. The next one begins with the latest of everything.
    pub fn forget_client(&self) {
        for resource in [&self.routes, &self.endpoints, &self.secrets] {
            resource.state.send_modify(|state| (state.sent, state.taken) = (None, 0));
        }
    }
}

pub struct Resource {
    kind: &'static str,
    state: watch::Sender<Versions>,
}

#[derive(Default)]
struct Versions {
    content: Value,
    latest: u64,
    /// `None` while no Envoy has asked.
    sent: Option<u64>,
    taken: u64,
}

impl Resource {
    fn new(kind: &'static str) -> Self {
        Self { kind, state: watch::Sender::default() }
    }

    /// Returns once Envoy has `content`, or is sure to get it before it serves.
    pub async fn publish(&self, mut content: Value) {
        content["@type"] = format!("type.googleapis.com/{}", self.kind).into();
        self.state.send_if_modified(|state| {
            let is_new = state.content != content;
            (state.content, state.latest) = (content, state.latest + u64::from(is_new));
            is_new
        });
        let mut states = self.state.subscribe();
        let version = states.borrow().latest;
        let uptake = states.wait_for(|state| state.sent.is_none() || state.taken >= version);
        if timeout(LONGEST_UPTAKE, uptake).await.is_err() {
            error!("Envoy has not taken its new {} within {LONGEST_UPTAKE:?}", self.kind);
        }
    }

    pub async fn first_uptake(&self) {
        _ = self.state.subscribe().wait_for(|state| state.taken > 0).await;
    }

    /// The first version that is newer than the one that Envoy holds.
    async fn after(&self, held: u64) -> Value {
        self.state.send_modify(|state| state.taken = held);
        let mut states = self.state.subscribe();
        let was_refused = states.borrow().sent.is_some_and(|sent| sent > held);
        if was_refused {
            sleep(PAUSE_AFTER_REFUSAL).await;
        }
        _ = states.wait_for(|state| state.latest > held).await;
        self.state.send_modify(|state| state.sent = Some(state.latest));
        let state = states.borrow();
        json!({"version_info": state.latest.to_string(), "resources": [state.content]})
    }
}

#[derive(Deserialize)]
struct Poll {
    #[serde(default)]
    version_info: String,
    node: Node,
}

#[derive(Deserialize)]
struct Node {
    id: String,
}

async fn answer(
    State(xds): State<Arc<Xds>>,
    Path(call): Path<String>,
    Json(poll): Json<Poll>,
) -> Result<Json<Value>, StatusCode> {
    let resource = match &*call {
        _ if poll.node.id != xds.password => return Err(StatusCode::FORBIDDEN),
        "discovery:routes" => &xds.routes,
        "discovery:endpoints" => &xds.endpoints,
        "discovery:secrets" => &xds.secrets,
        _ => return Err(StatusCode::NOT_FOUND),
    };
    let next = timeout(LONGEST_POLL, resource.after(poll.version_info.parse().unwrap_or(0)));
    next.await.map(Json).map_err(|_| StatusCode::NOT_MODIFIED)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt as _;

    use super::*;

    async fn poll(xds: &Arc<Xds>, id: &str, held: &str) -> Result<Value, StatusCode> {
        let poll = Poll { version_info: held.into(), node: Node { id: id.into() } };
        let call = Path("discovery:routes".into());
        answer(State(xds.clone()), call, Json(poll)).await.map(|reply| reply.0)
    }

    #[tokio::test(start_paused = true)]
    async fn only_envoy_is_answered_and_a_change_waits_for_its_next_poll() {
        let xds = Arc::new(Xds::new().unwrap());
        let (id, publish) = (xds.password(), |name| xds.routes.publish(json!({"name": name})));
        publish("first").now_or_never().unwrap();
        assert_eq!(poll(&xds, "", "").await, Err(StatusCode::FORBIDDEN));
        assert_eq!(poll(&xds, id, "").await.unwrap()["resources"][0]["name"], "first");
        assert_eq!(poll(&xds, id, "1").await, Err(StatusCode::NOT_MODIFIED));

        let mut second = Box::pin(publish("second"));
        assert!((&mut second).now_or_never().is_none());
        assert_eq!(poll(&xds, id, "1").await.unwrap()["version_info"], "2");
        assert!((&mut second).now_or_never().is_none());
        assert!(poll(&xds, id, "2").now_or_never().is_none());
        second.now_or_never().unwrap();

        xds.forget_client();
        publish("third").now_or_never().unwrap();
    }
}
