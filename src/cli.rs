//! The command line. Flags that the Go picker has keep their names and defaults.

mod serve;
mod values;

use clap::{Parser, Subcommand};
pub use serve::{ConfigFlags, LogFlags, RoutingFlags, ScrapeAccessFlags, ScrapeFlags, ServeFlags};
pub use values::{Servers, servers};

use crate::{check, lab::mock, probe, up};

/// An endpoint picker for LLM inference gateways.
///
/// With no subcommand, usher serves Envoy's ext_proc protocol.
#[derive(Debug, Parser)]
#[command(
    name = "usher",
    version,
    args_conflicts_with_subcommands = true,
    args_override_self = true,
    max_term_width = 100,
    after_help = "Examples:\n  \
        usher up localhost:8000 localhost:8001             Envoy and usher before two servers\n  \
        usher --endpoints 127.0.0.1:8000,127.0.0.1:8001    usher alone, for your own Envoy\n  \
        usher probe localhost:8000                         what usher reads from a server"
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub serve: ServeFlags,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Start Envoy and usher on loopback, in front of some model servers
    Up(Box<up::Args>),
    /// Print the policy that a config gives, or its mistakes
    Check(check::Args),
    /// Show what usher reads from a server's metrics, or why it cannot
    Probe(probe::Args),
    /// Run a simulated model server
    Mock(mock::Args),
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use clap::CommandFactory as _;

    use super::*;

    fn parse(line: &str) -> Result<ServeFlags, String> {
        let words = ["usher"].into_iter().chain(line.split_whitespace());
        Cli::try_parse_from(words).map(|cli| cli.serve).map_err(|error| error.to_string())
    }

    #[test]
    fn defaults_are_upstreams() {
        Cli::command().debug_assert();
        let flags = parse("").unwrap();
        let listen = &flags.listen;
        assert_eq!(
            (listen.grpc_port, listen.grpc_health_port, listen.metrics_port),
            (9002, 9003, 9090)
        );
        assert!(listen.secure_serving && flags.telemetry.metrics_endpoint_auth);
        assert_eq!(flags.scrape.refresh_metrics_interval, Duration::from_millis(50));
    }

    #[test]
    fn booleans_take_gos_spellings_and_the_last_wins() {
        for (line, expected) in [
            ("--secure-serving=false", false),
            ("--secure-serving=F", false),
            ("--secure-serving=0 --secure-serving", true),
        ] {
            assert_eq!(parse(line).unwrap().listen.secure_serving, expected, "{line}");
        }
    }

    #[test]
    fn bad_values_name_their_flag() {
        for line in [
            "--refresh-metrics-interval=50",
            "--refresh-metrics-interval=0s",
            "--drain-timeout=9999999999999h",
            "--max-request-body=lots",
            "--endpoints=gpu-1",
            "--model-server-metrics-path=metrics",
        ] {
            let (flag, _) = line.split_once('=').unwrap();
            assert!(parse(line).unwrap_err().contains(flag), "{line}");
        }
    }
}
