//! The gRPC health service.

use std::{
    collections::HashMap,
    future::{Ready, ready},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use axum::routing::post;
use envoy_types::pb::envoy::service::ext_proc::v3::external_processor_server::SERVICE_NAME;
use tokio::sync::watch;
use tonic::{
    Request, Response, Status,
    server::{Grpc, UnaryService},
    service::Routes,
};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus,
};
use tonic_prost::ProstCodec;

use crate::sources::kubernetes::lease::Leadership;

/// The reply of `List`, a method that is newer than tonic-health's messages.
#[derive(prost::Message)]
struct HealthListResponse {
    #[prost(map = "string, message", tag = "1")]
    statuses: HashMap<String, HealthCheckResponse>,
}

const READINESS_NAMES: [&str; 3] = ["", "readiness", SERVICE_NAME];

#[derive(Default)]
struct State {
    has_election: bool,
    is_loaded: AtomicBool,
    is_catching_up: AtomicBool,
    is_leading: AtomicBool,
    is_draining: AtomicBool,
    is_superseded: watch::Sender<bool>,
}

#[derive(Clone)]
pub struct Health(Arc<State>);

impl Health {
    /// Creates the service. With `has_election`, only the leader is ready.
    pub fn new(has_election: bool) -> Self {
        Self(Arc::new(State { has_election, ..State::default() }))
    }

    pub fn set_loaded(&self, is_loaded: bool) {
        self.0.is_loaded.store(is_loaded, Relaxed);
    }

    pub fn set_catching_up(&self, is_catching_up: bool) {
        self.0.is_catching_up.store(is_catching_up, Relaxed);
    }

    pub fn set_leadership(&self, leadership: Leadership) {
        self.0.is_leading.store(leadership == Leadership::Ours, Relaxed);
        self.0.is_superseded.send_replace(leadership == Leadership::Theirs);
    }

    /// Tells whether another replica is known to lead. `None` if there is no election.
    pub fn supersessions(&self) -> Option<watch::Receiver<bool>> {
        self.0.has_election.then(|| self.0.is_superseded.subscribe())
    }

    pub fn set_draining(&self) {
        self.0.is_draining.store(true, Relaxed);
    }

    /// The `Check` and `List` routes. `Watch` is unimplemented, which makes clients poll.
    pub fn routes(&self) -> axum::Router {
        let (checked, listed) = (self.clone(), self.clone());
        let check = async move |request: axum::extract::Request| {
            Grpc::new(ProstCodec::default()).unary::<_, _>(Check(checked), request).await
        };
        let list = async move |request: axum::extract::Request| {
            Grpc::new(ProstCodec::default()).unary(List(listed), request).await
        };
        let router =
            Routes::default().into_axum_router().route("/grpc.health.v1.Health/Check", post(check));
        router.route("/grpc.health.v1.Health/List", post(list)).with_state(())
    }

    fn status_of(&self, service: &str) -> HealthCheckResponse {
        let State { has_election, is_loaded, is_catching_up, is_leading, is_draining, .. } =
            &*self.0;
        let is_ready = is_loaded.load(Relaxed)
            && !is_catching_up.load(Relaxed)
            && !is_draining.load(Relaxed)
            && (!has_election || is_leading.load(Relaxed));
        let status = match service {
            "liveness" => ServingStatus::Serving,
            // The charts probe one replica by any name, such as `inference-extension`.
            _ if *has_election && !READINESS_NAMES.contains(&service) => {
                ServingStatus::ServiceUnknown
            }
            _ if is_ready => ServingStatus::Serving,
            _ => ServingStatus::NotServing,
        };
        HealthCheckResponse { status: status.into() }
    }
}

struct Check(Health);

impl UnaryService<HealthCheckRequest> for Check {
    type Response = HealthCheckResponse;
    type Future = Ready<Result<Response<HealthCheckResponse>, Status>>;

    fn call(&mut self, request: Request<HealthCheckRequest>) -> Self::Future {
        ready(Ok(Response::new(self.0.status_of(&request.get_ref().service))))
    }
}

struct List(Health);

impl UnaryService<()> for List {
    type Response = HealthListResponse;
    type Future = Ready<Result<Response<HealthListResponse>, Status>>;

    fn call(&mut self, _: Request<()>) -> Self::Future {
        let entry = |name: &str| (name.to_owned(), self.0.status_of(name));
        let statuses = ["liveness", "readiness", SERVICE_NAME].map(entry).into();
        ready(Ok(Response::new(HealthListResponse { statuses })))
    }
}
