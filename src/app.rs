//! Wires the picker together, and takes it from start to readiness to drain.
//!
//! The calling thread runs discovery, scrapes, health and `/metrics`. Requests run on the workers.

mod grpc;
mod health;
pub mod listen;
mod reload;
mod signals;
mod workers;

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::ensure;
use axum::{http::header::CONTENT_TYPE, routing::get};
use grpc::GrpcServer;
use health::Health;
use reload::{Applier, Source};
pub use signals::{Signal, Signals};
use tokio::{sync::watch, task::JoinSet, time::sleep};
use tonic::service::Routes;
use tracing::{info, warn};
use workers::Workers;
pub use workers::single_threaded_runtime;

use crate::{
    cli::ServeFlags,
    discovery::resolver::{self, Listed},
    extproc,
    picker::Picker,
    pool::Pool,
    telemetry::{self, Metrics, View},
    tls,
};

const DEFAULT_DRAIN: Duration = Duration::from_secs(30);
/// How long the first requests may wait for the first names and scrapes.
const WARM_UP: Duration = Duration::from_millis(300);

pub async fn serve(flags: ServeFlags) -> anyhow::Result<()> {
    flags.log.init();
    let mut signals = Signals::new()?;
    if flags.telemetry.tracing {
        info!("--tracing has no effect: usher exports no traces");
    }
    let app = App::start(&flags).await?;
    if signals.next().await == Signal::Terminate {
        tokio::select! {
            () = app.drain(flags.listen.drain_timeout) => {}
            _ = signals.next() => {}
        }
    }
    info!("stopped");
    Ok(())
}

/// A running picker. Dropping it ends its background work.
pub struct App {
    pub grpc_address: SocketAddr,
    pub metrics_address: SocketAddr,
    health: Health,
    gateways: Arc<GrpcServer>,
    _tasks: JoinSet<()>,
}

impl App {
    pub async fn start(flags: &ServeFlags) -> anyhow::Result<Self> {
        let (source, config) = Source::open(&flags.config)?;
        let has_listed_endpoints = !flags.pool.endpoints.is_empty();
        ensure!(
            has_listed_endpoints || config.endpoints_file.is_some(),
            "no model servers were given; pass --endpoints HOST:PORT,... or see usher --help"
        );
        let listen = &flags.listen;
        let grpc_listener = listen::bind(listen.bind_address, listen.grpc_port, "--grpc-port")?;
        let health_listener =
            listen::bind(listen.bind_address, listen.grpc_health_port, "--grpc-health-port")?;
        let metrics_listener =
            listen::bind(listen.bind_address, listen.metrics_port, "--metrics-port")?;
        let grpc_address = grpc_listener.local_addr()?;
        let health_address = health_listener.local_addr()?;
        let metrics_address = metrics_listener.local_addr()?;

        let pool = Arc::new(Pool::default());
        let metrics = Metrics::new(flags.telemetry.metrics_max_label_sets);
        let picker = Arc::new(Picker::new(
            pool.clone(),
            config.policy.clone(),
            metrics,
            flags.routing.prefix_index_memory,
        ));
        let mut tasks = JoinSet::new();
        let unnamed = |server| Listed::unnamed(server, &flags.pool.pool_namespace);
        let (list, lists) = watch::channel(flags.servers().into_iter().map(unnamed).collect());
        let mut applier = Applier::new(
            picker.clone(),
            flags.scrape.settings(),
            Some(list).filter(|_| !has_listed_endpoints),
        );
        applier.apply(config)?;
        tasks.spawn(applier.follow(source));
        tasks.spawn(resolver::follow(pool.clone(), lists));
        tasks.spawn(picker.clone().follow_pool());
        warm_up(&pool).await;

        let health = Health::new();
        let routes = Routes::new(extproc::server(picker.clone(), flags.routing.settings()));
        let tls = listen.secure_serving.then(tls::self_signed_server_config).transpose()?;
        let workers = Workers::start(listen.worker_threads)?;
        let gateways = GrpcServer::new(health.add_to(routes), tls, workers);
        let probes =
            GrpcServer::new(health.add_to(Routes::default()), None, Workers::this_thread());
        tasks.spawn(gateways.clone().accept(grpc_listener));
        tasks.spawn(probes.accept(health_listener));
        tasks.spawn(serve_metrics(metrics_listener, picker, flags.metrics_view()));

        if flags.telemetry.metrics_endpoint_auth {
            warn!("/metrics is open without authentication: there is no cluster to check tokens");
        }
        info!(
            grpc = %grpc_address,
            health = %health_address,
            metrics = %metrics_address,
            tls = listen.secure_serving,
            endpoints = pool.members().len(),
            "serving"
        );
        Ok(Self { grpc_address, metrics_address, health, gateways, _tasks: tasks })
    }

    /// Gateways go on sending until their health checks fail, so stopping at once loses requests.
    async fn drain(&self, timeout: Option<Duration>) {
        self.health.set_ready(false);
        info!(timeout = ?timeout.unwrap_or(DEFAULT_DRAIN), "draining; signal again to stop at once");
        match timeout {
            Some(timeout) => sleep(timeout).await,
            None => _ = tokio::time::timeout(DEFAULT_DRAIN, self.gateways.unconnected()).await,
        }
        self.gateways.shut_down().await;
    }
}

async fn warm_up(pool: &Pool) {
    let deadline = Instant::now() + WARM_UP;
    let is_warm = |now| {
        let members = pool.members();
        !members.is_empty() && members.iter().all(|member| member.snapshot().fresh(now).is_some())
    };
    while Instant::now() < deadline && !is_warm(Instant::now()) {
        sleep(Duration::from_millis(5)).await;
    }
}

async fn serve_metrics(listener: tokio::net::TcpListener, picker: Arc<Picker>, view: View) {
    let view = Arc::new(view);
    let page = async move || {
        // A page with thousands of series would otherwise hold up the scrapes.
        let text = tokio::task::spawn_blocking(move || view.render(&picker, Instant::now())).await;
        let text = text.map_err(|_| http::StatusCode::INTERNAL_SERVER_ERROR);
        ([(CONTENT_TYPE, telemetry::CONTENT_TYPE)], text)
    };
    // This never returns: it outlasts errors in accepting.
    let _ = axum::serve(listener, axum::Router::new().route("/metrics", get(page))).await;
}
