//! The gRPC health service. It answers for any name, because the charts probe several.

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
use tonic::{
    Request, Response, Status,
    server::{Grpc, UnaryService},
    service::Routes,
};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus,
};
use tonic_prost::ProstCodec;

/// Newer than tonic-health's messages.
#[derive(prost::Message)]
struct HealthListResponse {
    #[prost(map = "string, message", tag = "1")]
    statuses: HashMap<String, HealthCheckResponse>,
}

#[derive(Clone)]
pub struct Health {
    is_ready: Arc<AtomicBool>,
}

impl Health {
    pub fn new() -> Self {
        Self { is_ready: Arc::new(AtomicBool::new(true)) }
    }

    pub fn set_ready(&self, is_ready: bool) {
        self.is_ready.store(is_ready, Relaxed);
    }

    /// `Watch` is left unimplemented, which clients take as a cue to poll.
    pub fn add_to(&self, routes: Routes) -> Routes {
        let (checked, listed) = (self.clone(), self.clone());
        let check = async move |request: axum::extract::Request| {
            Grpc::new(ProstCodec::default()).unary::<_, _>(Check(checked), request).await
        };
        let list = async move |request: axum::extract::Request| {
            Grpc::new(ProstCodec::default()).unary(List(listed), request).await
        };
        let router = routes.into_axum_router().route("/grpc.health.v1.Health/Check", post(check));
        router.route("/grpc.health.v1.Health/List", post(list)).into()
    }

    fn status_of(&self, service: &str) -> HealthCheckResponse {
        let is_serving = service == "liveness" || self.is_ready.load(Relaxed);
        let status = if is_serving { ServingStatus::Serving } else { ServingStatus::NotServing };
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
