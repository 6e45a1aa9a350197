//! Wires the picker together, and takes it from start to readiness to drain.
//!
//! The calling thread runs discovery, scrapes, health and `/metrics`. Requests run on the workers.

pub mod flags;
mod health;
mod ports;
mod reload;
mod server;
mod subscriptions;
mod syncing;
mod workers;

use std::{
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, ensure};
use health::Health;
use ports::Ports;
use reload::{Applier, Source};
use server::Server;
use syncing::Syncing;
use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::admin::{Monitor, Pages};
use crate::core::pool::Pool;
use crate::router::Router;
use crate::sources::{
    discovery::resolver::{self, Listed},
    kubernetes::{Cluster, PoolSource, Reviewer, lease, lease::Leadership},
    replicas,
};
use crate::support::process::{ServerSignals, Signal, vital};
use crate::telemetry::{Decisions, Metrics, Recorder, Tracer, open_decision_log};
use flags::{PoolFlags, ServeFlags};

const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
const DEFAULT_DRAIN: Duration = Duration::from_secs(30);
/// How long the first requests may wait for the first endpoints and scrapes.
const WARM_UP: Duration = Duration::from_millis(300);

pub async fn serve(flags: ServeFlags) -> anyhow::Result<()> {
    let mut signals = ServerSignals::new()?;
    let mut app = App::start(&flags, None).await?;
    let signal = app.next_stop(&mut signals).await;
    app.health.set_draining();
    app.monitor.note_draining();
    app.resign().await;
    if signal == Signal::Terminate {
        tokio::select! {
            () = app.drain(flags.listen.drain_timeout) => {}
            _ = app.next_stop(&mut signals) => {}
        }
    }
    info!("stopped");
    Ok(())
}

/// What a command that embeds the picker may change while that runs.
pub struct Supplied {
    pub servers: watch::Receiver<Vec<Listed>>,
    /// The config, unless the flags give one.
    pub default_config: watch::Receiver<&'static str>,
}

/// A running picker. Dropping it ends its background work.
pub struct App {
    pub grpc_address: SocketAddr,
    pub metrics_address: SocketAddr,
    pub router: Arc<Router>,
    monitor: Arc<Monitor>,
    health: Health,
    gateways: Arc<Server>,
    is_in_cluster: bool,
    election: Option<(CancellationToken, JoinHandle<()>)>,
    _tasks: Vec<vital::Task>,
}

impl App {
    pub async fn start(flags: &ServeFlags, supplied: Option<Supplied>) -> anyhow::Result<Self> {
        let mut tasks = Vec::new();
        let (servers, default_config) = supplied.map(|s| (s.servers, s.default_config)).unzip();
        let (source, config) = Source::open(&flags.config, default_config)?;
        let has_listed_endpoints = servers.is_some() || !flags.pool.endpoints.is_empty();
        let lease = flags.pool.election.settings()?;
        let is_in_cluster = !has_listed_endpoints && config.endpoints_file.is_none();
        let cluster = if is_in_cluster { Some(open_cluster(&flags.pool).await?) } else { None };
        for flag in flags.pool.idle_flags(is_in_cluster) {
            warn!("{flag} has no effect: the endpoints come from elsewhere");
        }
        let syncing = Syncing::of(flags, &config);
        let store = flags.sharing.store(&flags.pool, syncing.syncer())?;
        ensure!(
            !flags.listen.shadow || store.is_none() && lease.is_none(),
            "a --shadow must change nothing, so it takes neither --shared-state nor --ha-enable-leader-election"
        );
        ensure!(
            flags.routing.route_by_model || !flags.routing.reject_unknown_models,
            "--reject-unknown-models needs --route-by-model"
        );
        let tls = flags.tls.open(&mut tasks)?;
        let ports = Ports::bind(&flags.listen)?;
        let [grpc_address, health_address, metrics_address] = ports.addresses()?;

        let pool = Arc::new(Pool::default());
        let metrics = open_metrics(flags)?;
        let mut scheduling = flags.routing.scheduling(flags.listen.shadow);
        // A model whose last server was removed is refused, either as down or as unknown.
        scheduling.remembers_departed_models =
            is_in_cluster || servers.is_some() && !flags.routing.reject_unknown_models;
        let router =
            Arc::new(Router::new(pool.clone(), config.policy.clone(), metrics, scheduling));
        let unnamed = |server| Listed::unnamed(server, &flags.pool.namespace());
        let (list, lists) = watch::channel(flags.pool.servers().into_iter().map(unnamed).collect());
        let lists = servers.unwrap_or(lists);
        let file_lists = Some(list).filter(|_| !has_listed_endpoints && !is_in_cluster);
        let mut applier =
            Applier::new(router.clone(), flags.scrape.settings(), file_lists, syncing);
        applier.apply(config)?;
        tasks.push(vital::spawn("the config's reloading", applier.follow(source)));
        tasks.push(vital::spawn("the watch on the pool", router.clone().follow_pool()));
        tasks.push(vital::spawn("the queue", router.clone().run_queue()));
        tasks.push(vital::spawn("the watch on replies", router.clone().follow_health()));
        let longest = flags.routing.plugin_state_staleness_threshold;
        let settle = router.clone().follow_unobserved(longest);
        tasks.push(vital::spawn("the count of unobserved requests", settle));

        let monitor = Monitor::new(router.clone());
        let has_election = lease.is_some() && is_in_cluster;
        let health = Health::new(has_election);
        let has_loaded = watch::Sender::new(false);
        let loading = has_loaded.subscribe();
        let set_loaded = {
            let health = health.clone();
            move |is_loaded| {
                health.set_loaded(is_loaded);
                has_loaded.send_modify(|has_loaded| *has_loaded |= is_loaded);
            }
        };
        let (mut election, mut reviewer) = (None, None);
        if let Some((cluster, source)) = cluster {
            let (health, monitor) = (health.clone(), monitor.clone());
            let report = move |leadership| {
                health.set_leadership(leadership);
                monitor.note_leadership(leadership);
            };
            election = lease.map(|lease| stand_for_election(&cluster, lease, &flags.pool, report));
            reviewer = flags.telemetry.metrics_endpoint_auth.then(|| Reviewer::new(&cluster));
            let follow = cluster.follow(source, pool.clone(), set_loaded);
            tasks.push(vital::spawn("the watch on the cluster", follow));
        } else {
            tasks.push(vital::spawn("the lookup of names", resolver::follow(pool.clone(), lists)));
            set_loaded(true);
            if flags.telemetry.metrics_endpoint_auth {
                warn!("/metrics is open to any token or none: there is no cluster to check tokens");
            }
        }
        warm_up(&pool).await;
        if let Some(store) = store {
            health.set_catching_up(true);
            let health = health.clone();
            replicas::start(router.clone(), store, loading, move || health.set_catching_up(false))?;
        }

        tasks.push(vital::spawn("the status page's history", monitor.clone().run()));
        let view = flags.metrics_view();
        let pages = Pages { router: router.clone(), monitor: monitor.clone(), view, reviewer };
        let gateways = ports.serve(flags, tls, &health, pages, &mut tasks)?;
        info!(
            grpc = %grpc_address,
            health = %health_address,
            metrics = %metrics_address,
            tls = flags.tls.secure_serving,
            endpoints = pool.members().len(),
            "serving"
        );
        Ok(Self {
            grpc_address,
            metrics_address,
            router,
            monitor,
            health,
            gateways,
            is_in_cluster,
            election,
            _tasks: tasks,
        })
    }

    /// Waits to be told to stop, and reopens files at each SIGHUP meanwhile.
    pub async fn next_stop(&self, signals: &mut ServerSignals) -> Signal {
        signals.next_stop(|| self.router.metrics.decisions.reopen()).await
    }

    /// Refuses new requests, and returns when the open and queued ones have ended.
    pub async fn finish_requests(&self) {
        self.monitor.note_draining();
        self.router.flow_control.stop_holding();
        self.gateways.shut_down().await;
    }

    async fn resign(&mut self) {
        if let Some((resign, election)) = self.election.take() {
            resign.cancel();
            let _ = election.await;
        }
    }

    /// Keeps serving for a while, then shuts down. Gateways send until they learn that we are not
    /// ready, and in a cluster may even reconnect, so stopping at once would lose requests.
    async fn drain(&self, chosen: Option<Duration>) {
        let time = chosen.unwrap_or(DEFAULT_DRAIN);
        self.router.flow_control.stop_holding();
        info!(timeout = ?time, "draining; signal again to stop at once");
        if chosen.is_some() || self.is_in_cluster {
            sleep(time).await;
        } else {
            let _ = timeout(time, self.gateways.unconnected()).await;
        }
        self.router.flow_control.close();
        self.finish_requests().await;
    }
}

/// Flushes the last decision records and spans.
impl Drop for App {
    fn drop(&mut self) {
        self.router.metrics.decisions.shut_down(FLUSH_TIMEOUT);
    }
}

fn open_metrics(flags: &ServeFlags) -> anyhow::Result<Metrics> {
    let open_log = |path: &PathBuf| {
        open_decision_log(path)
            .with_context(|| format!("cannot open --decision-log {}", path.display()))
    };
    let log = flags.log.decision_log.as_ref().map(open_log).transpose()?;
    let open_recorder = |path: &PathBuf| {
        Recorder::open(path, flags.log.record_trace_limit as u64)
            .with_context(|| format!("cannot open --record-trace {}", path.display()))
    };
    let recorder = flags.log.record_trace.as_ref().map(open_recorder).transpose()?;
    let traces = flags.telemetry.tracing && !flags.listen.shadow;
    let tracer = traces.then(Tracer::from_environment).flatten();
    let decisions = Arc::new(Decisions::new(log, tracer, recorder));
    Ok(Metrics { decisions, ..flags.telemetry.metrics() })
}

async fn open_cluster(flags: &PoolFlags) -> anyhow::Result<(Cluster, PoolSource)> {
    let source = flags.cluster_source()?;
    let cluster = Cluster::open(flags.kubeconfig.as_deref(), &flags.namespace()).await?;
    if let PoolSource::Selector(query) = &source {
        cluster.check_selector(query).await?;
    }
    Ok((cluster, source))
}

fn stand_for_election(
    cluster: &Cluster,
    lease: lease::Settings,
    flags: &PoolFlags,
    report: impl Fn(Leadership) + Send + Sync + 'static,
) -> (CancellationToken, JoinHandle<()>) {
    let candidate =
        lease::Candidate::new(cluster, lease, &flags.name(), flags.pod_name().as_deref());
    let resign = CancellationToken::new();
    let run = candidate.run(resign.clone(), report);
    (resign, tokio::spawn(vital::finite("the election", run)))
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
