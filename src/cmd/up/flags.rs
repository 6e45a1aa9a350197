//! The flags of `usher up`.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener},
    path::PathBuf,
    time::Duration,
};

use anyhow::Context as _;

use crate::app::flags::{
    ConfigFlags, LogFlags, RoutingFlags, ScrapeFlags, Servers,
    values::{self, GoBool as _},
};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const DEFAULT_PORT: u16 = 8800;
const DEFAULT_METRICS_PORT: u16 = 9090;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The model servers, as HOST:PORT or http://HOST:PORT
    #[arg(value_name = "URL", required_unless_present = "file", value_parser = values::servers)]
    pub servers: Vec<Servers>,
    /// Take servers, aliases, keys and priorities from this YAML file, and follow its changes
    #[arg(short, long, value_name = "FILE", conflicts_with = "servers")]
    pub file: Option<PathBuf>,
    /// The Envoy binary
    #[arg(long, value_name = "FILE", env = "USHER_ENVOY", default_value = "envoy")]
    pub envoy: PathBuf,
    #[command(flatten, next_help_heading = "Listening")]
    pub door: DoorFlags,
    #[command(flatten, next_help_heading = "Config")]
    pub config: ConfigFlags,
    #[command(flatten, next_help_heading = "Routing")]
    pub routing: RoutingFlags,
    #[command(flatten, next_help_heading = "Scraping")]
    pub scrape: ScrapeFlags,
    #[command(flatten, next_help_heading = "Logs")]
    pub log: LogFlags,
}

#[derive(Debug, clap::Args)]
pub struct DoorFlags {
    /// The address for clients; 0.0.0.0 or :: is every interface. Beyond loopback it needs keys
    #[arg(long, value_name = "IP", default_value_t = LOOPBACK)]
    host: IpAddr,
    /// The port for clients [default: 8800; with neither --file nor --host, a free one if that is taken]
    #[arg(long)]
    port: Option<u16>,
    /// The port for /metrics and /status, always on loopback [default: 9090, or a free one if that is taken]
    #[arg(long, value_name = "PORT")]
    metrics_port: Option<u16>,
    /// Serve HTTPS with this PEM certificate chain; it is reloaded when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Serve anyone who can reach --host, for as long as no keys are configured
    #[arg(long, go_bool = false)]
    pub allow_no_keys: bool,
    /// A file with the model servers' own API key, which is sent with every request and scrape
    #[arg(long, value_name = "FILE")]
    pub server_key_file: Option<PathBuf>,
    /// How long open requests get to end after SIGTERM
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = values::duration)]
    pub drain_timeout: Duration,
}

impl DoorFlags {
    /// Whether other machines can reach the port for clients.
    pub fn is_open(&self) -> bool {
        !self.host.to_canonical().is_loopback()
    }

    /// An address that other people know must not move to another port.
    pub fn address(&self, is_shared: bool) -> anyhow::Result<SocketAddr> {
        let port = self.port.or(is_shared.then_some(DEFAULT_PORT));
        free_address(self.host.to_canonical(), port, DEFAULT_PORT, "--host, --port")
    }

    pub fn metrics_port(&self) -> anyhow::Result<u16> {
        Ok(free_address(LOOPBACK, self.metrics_port, DEFAULT_METRICS_PORT, "--metrics-port")?
            .port())
    }
}

fn free_address(
    ip: IpAddr,
    chosen: Option<u16>,
    default: u16,
    flags: &str,
) -> anyhow::Result<SocketAddr> {
    let try_port = |port| TcpListener::bind((ip, port))?.local_addr();
    let found = match chosen {
        Some(port) => try_port(port),
        None => try_port(default).or_else(|_| try_port(0)),
    };
    let port = chosen.unwrap_or(default);
    found.with_context(|| format!("cannot listen on port {port} of {ip} ({flags})"))
}
