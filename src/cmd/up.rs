//! `usher up`: Envoy and usher together, for someone with a few servers and no cluster.
//!
//! Envoy's listener never changes, since a new one would drain the old one's connections. What can
//! change (routes and keys, servers, the certificate) Envoy fetches from this process.

mod bootstrap;
mod certificate;
mod envoy;
mod file;
mod flags;
mod greeting;
mod locate;
mod roster;
mod routes;
mod service;
mod xds;

use std::{
    io::{self, Write as _},
    net::Ipv4Addr,
    sync::Arc,
    time::Duration,
};

use anyhow::ensure;
use bootstrap::{Abilities, Bootstrap};
use certificate::Certificate;
use envoy::Envoy;
pub use file::ServiceFile;
pub use flags::Args;
use greeting::Greeting;
use roster::Roster;
use routes::Routes;
use service::{Service, Sources};
use tokio::{
    sync::watch,
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tracing::{info, warn};
use xds::Xds;

use crate::app::{App, Supplied, flags::ServeFlags};
use crate::support::{
    log,
    process::{ServerSignals, Signal, vital},
};

const DEFAULT_ALTERNATIVES: u8 = 2;
/// The time that Envoy gets to pass on the last bytes that usher gave it.
const LAST_BYTES: Duration = Duration::from_millis(200);

pub async fn run(args: Args) -> anyhow::Result<()> {
    let Args { servers, file, envoy: binary, door, config, mut routing, mut scrape, log } = args;
    ensure!(servers.iter().all(|list| !list.0.is_empty()), "a server's URL is empty");
    let binary = locate::locate_envoy(binary);
    envoy::check_installed(&binary).await?;
    log.init()?;
    let mut signals = ServerSignals::new()?;

    let abilities = Abilities::probe(&binary, file.is_some()).await;
    if !abilities.takes_lists {
        warn!("this Envoy is too old for fallback lists, so no request is retried");
    }
    let retries = routing.fallback_endpoints.unwrap_or(DEFAULT_ALTERNATIVES);
    routing.fallback_endpoints = Some(if abilities.takes_lists { retries } else { 0 });
    routing.request_usage.get_or_insert(true);

    let is_shared = file.is_some() || door.is_open();
    let servers = servers.into_iter().flat_map(|list| list.0).collect();
    let scrapes_have_token = scrape.access.scrape_token_file.is_some();
    let sources = Sources::open(servers, file, &door, abilities, scrapes_have_token)?;
    scrape.access.scrape_token_file =
        scrape.access.scrape_token_file.or(door.server_key_file.clone());
    let certificate = match door.tls_cert.clone().zip(door.tls_key.clone()) {
        Some((chain, key)) => Some(Certificate::open(chain, key, &binary).await?),
        None => None,
    };

    let xds = Arc::new(Xds::new()?);
    let (xds_address, _xds) = xds.serve()?;
    let (default_configs, default_config) = watch::channel(sources.file().default_config());
    let mut flags = ServeFlags { config, routing, scrape, log, ..ServeFlags::default() };
    flags.listen.bind_address = Some(Ipv4Addr::LOCALHOST.into());
    flags.tls.secure_serving = false;
    (flags.listen.grpc_port, flags.listen.grpc_health_port) = (0, 0);
    flags.listen.metrics_port = door.metrics_port()?;
    flags.telemetry.metrics_endpoint_auth = false;
    let (roster, endpoints) =
        Roster::start(&sources.file().servers, flags.pool.namespace(), xds.clone());
    let app = App::start(&flags, Some(Supplied { servers: endpoints, default_config })).await?;

    let (address, has_tls) = (door.address(is_shared)?, certificate.is_some());
    let picker = app.grpc_address;
    let bootstrap = Bootstrap { address, picker, abilities, retries, has_tls, is_shared };
    let (config, route_template) = bootstrap.build(xds_address, xds.password())?;
    let routes = Routes::new(route_template, abilities.checks_keys, xds.clone());
    let greeting = Greeting {
        address,
        has_tls,
        needs_key: sources.file().keys.is_some(),
        metrics: app.metrics_address,
        servers: sources.file().servers.clone(),
        aliases: sources.file().aliases.clone(),
        routes_by_model: flags.routing.route_by_model,
    };
    let router = app.router.clone();
    let mut service = Service { sources, roster, routes, router, default_configs };
    service.apply().await;
    let _renewals = match certificate {
        Some(certificate) => {
            certificate.offer(&xds).await;
            Some(vital::spawn("the watch on the certificate", certificate.follow(xds.clone())))
        }
        None => None,
    };

    let mut envoy = Envoy::start(binary, config, address, xds).await?;
    let serve = async {
        let access = flags.scrape.access.access()?;
        let (ready, greeting) = tokio::join!(envoy.ready(), greeting.text(&access));
        ready?;
        // Whoever started us may have closed the pipe or stopped reading it; we serve regardless.
        spawn_blocking(move || {
            log::flush();
            io::stdout().write_all(greeting.as_bytes())
        });
        tokio::select! {
            never = envoy.keep_running() => match never {},
            never = service.follow() => match never {},
        }
    };
    let result = tokio::select! {
        biased;
        signal = app.next_stop(&mut signals) => Ok(signal),
        result = serve => result,
    };
    if matches!(result, Ok(Signal::Terminate)) {
        tokio::select! {
            () = drain(&app, &service.routes, door.drain_timeout) => {}
            _ = app.next_stop(&mut signals) => {}
        }
    }
    envoy.stop().await;
    result.map(drop)
}

async fn drain(app: &App, routes: &Routes, longest: Duration) {
    routes.refuse_all().await;
    info!(timeout = ?longest, "draining; signal again to stop at once");
    if timeout(longest, app.finish_requests()).await.is_err() {
        warn!("cutting the requests that are still open (--drain-timeout)");
        app.router.flow_control.close();
    }
    sleep(LAST_BYTES).await;
}
