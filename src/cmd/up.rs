//! `usher up`: Envoy and usher together, for someone with a few servers and no cluster.

mod envoy;
mod models;

use std::{
    io::{self, Write as _},
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context as _, ensure};
use envoy::{Envoy, Fallbacks};
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use crate::app::{
    App,
    flags::{ConfigFlags, LogFlags, RoutingFlags, ScrapeFlags, ServeFlags, Servers},
};
use crate::support::{
    log,
    process::{ServerSignals, Signal},
};

const DEFAULT_PORT: u16 = 8800;
const DEFAULT_METRICS_PORT: u16 = 9090;
const DEFAULT_ALTERNATIVES: u8 = 2;
const LONGEST_DRAIN: Duration = Duration::from_secs(30);
/// The time that Envoy gets to pass on the last bytes that usher gave it.
const LAST_BYTES: Duration = Duration::from_millis(200);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The model servers, as HOST:PORT or http://HOST:PORT
    #[arg(value_name = "URL", required = true, value_parser = crate::app::flags::servers)]
    servers: Vec<Servers>,
    /// The port for clients [default: 8800, or a free one if that is taken]
    #[arg(long)]
    port: Option<u16>,
    /// The port for /metrics and /status [default: 9090, or a free one if that is taken]
    #[arg(long, value_name = "PORT")]
    metrics_port: Option<u16>,
    /// The Envoy binary
    #[arg(long, value_name = "FILE", env = "USHER_ENVOY", default_value = "envoy")]
    envoy: PathBuf,
    #[command(flatten, next_help_heading = "Config")]
    config: ConfigFlags,
    #[command(flatten, next_help_heading = "Routing")]
    routing: RoutingFlags,
    #[command(flatten, next_help_heading = "Scraping")]
    scrape: ScrapeFlags,
    #[command(flatten, next_help_heading = "Logs")]
    log: LogFlags,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let Args { servers, port, metrics_port, envoy, config, mut routing, scrape, log } = args;
    ensure!(servers.iter().all(|list| !list.0.is_empty()), "a server's URL is empty");
    envoy::check_installed(&envoy).await?;
    log.init()?;
    let mut signals = ServerSignals::new()?;

    let takes_lists = envoy::takes_fallback_lists(&envoy).await;
    if !takes_lists {
        warn!("this Envoy is too old for fallback lists, so no request is retried");
    }
    let alternatives = routing.fallback_endpoints.unwrap_or(DEFAULT_ALTERNATIVES);
    routing.request_usage.get_or_insert(true);
    routing.fallback_endpoints = Some(if takes_lists { alternatives } else { 0 });

    let mut flags = ServeFlags { config, routing, scrape, log, ..ServeFlags::default() };
    flags.pool.endpoints = servers;
    flags.listen.bind_address = Some(Ipv4Addr::LOCALHOST.into());
    flags.tls.secure_serving = false;
    (flags.listen.grpc_port, flags.listen.grpc_health_port) = (0, 0);
    flags.listen.metrics_port = free_port(metrics_port, DEFAULT_METRICS_PORT, "--metrics-port")?;
    flags.telemetry.metrics_endpoint_auth = false;
    let app = App::start(&flags).await?;

    let address = (Ipv4Addr::LOCALHOST, free_port(port, DEFAULT_PORT, "--port")?).into();
    let servers = flags.pool.servers();
    let fallbacks = takes_lists.then_some(Fallbacks { servers: &servers, retries: alternatives });
    let mut envoy = Envoy::start(&envoy, address, app.grpc_address, fallbacks)?;
    let serve = async {
        let access = flags.scrape.access.access()?;
        let (ready, model) = tokio::join!(envoy.ready(), models::compare(servers, &access));
        ready?;
        let greeting = greeting(address, app.metrics_address, model);
        // Whoever started us may have closed the pipe or stopped reading it; we serve regardless.
        spawn_blocking(move || {
            log::flush();
            io::stdout().write_all(greeting.as_bytes())
        });
        Err(envoy.exited().await)
    };
    // Ctrl-C reaches Envoy too, and its exit is then no failure.
    let result = tokio::select! {
        biased;
        signal = app.next_stop(&mut signals) => Ok(signal),
        result = serve => result,
    };
    if matches!(result, Ok(Signal::Terminate)) {
        info!(timeout = ?LONGEST_DRAIN, "draining; signal again to stop at once");
        tokio::select! {
            _ = timeout(LONGEST_DRAIN, app.finish_requests()) => sleep(LAST_BYTES).await,
            _ = app.next_stop(&mut signals) => {}
        }
    }
    envoy.stop().await;
    result.map(drop)
}

fn free_port(chosen: Option<u16>, default: u16, flag: &str) -> anyhow::Result<u16> {
    let try_port = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port))?.local_addr();
    let address = match chosen {
        Some(port) => {
            try_port(port).with_context(|| format!("cannot listen on port {port} ({flag})"))?
        }
        None => try_port(default).or_else(|_| try_port(0))?,
    };
    Ok(address.port())
}

fn greeting(address: SocketAddr, metrics: SocketAddr, model: Option<String>) -> String {
    let model = serde_json::Value::from(model.as_deref().unwrap_or("MODEL"));
    let body =
        format!(r#"{{"model": {model}, "messages": [{{"role": "user", "content": "Hi"}}]}}"#);
    let body = body.replace('\'', r"'\''");
    format!(
        "\nusher is ready at http://{address}/v1\n\n  \
         curl http://{address}/v1/chat/completions -H 'content-type: application/json' -d '{body}'\n\n\
         The reply's x-usher-endpoint header names the server that answered.\n\
         The status page is at http://{metrics}/status\n\
         Metrics are at http://{metrics}/metrics. Press Ctrl-C to stop.\n"
    )
}
