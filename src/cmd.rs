//! The command line. Flags that the Go picker has keep their names and defaults.

mod check;
mod go_syntax;
mod inert;
pub mod lab;
mod probe;
mod sleep;
mod status;
mod up;

use std::{
    ffi::OsString,
    io::{self, Write as _},
    process::ExitCode,
};

use crate::app::{self, flags::ServeFlags};
use crate::support::process;
use clap::{CommandFactory as _, FromArgMatches as _, Parser, Subcommand};
use tracing::{info, warn};

use lab::{load, mock, simulate};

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
        usher --pool-name llama                            usher for an InferencePool\n  \
        usher status localhost:9090                        whether a running usher's pool is well\n  \
        usher probe localhost:8000                         what usher reads from a server"
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub serve: ServeFlags,
}

/// Warnings and notices about the command line, held until logging is set up.
pub struct Remarks {
    warnings: Vec<String>,
    notices: Vec<String>,
}

impl Remarks {
    pub fn log(&self) {
        self.warnings.iter().for_each(|warning| warn!("{warning}"));
        self.notices.iter().for_each(|notice| info!("{notice}"));
    }
}

impl Cli {
    pub fn print_completions(shell: clap_complete::Shell) -> io::Result<()> {
        // The generator panics if its writer fails, as a closed pipe does.
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Self::command(), "usher", &mut script);
        io::stdout().write_all(&script)
    }

    /// The command line, with the Go picker's flags that have no effect.
    pub fn with_inert_flags() -> clap::Command {
        inert::add_to(Self::command())
    }

    pub fn read(words: Vec<OsString>) -> Result<(Self, Remarks), clap::Error> {
        let command = Self::with_inert_flags();
        let (words, warnings) = go_syntax::normalise(&command, words);
        let matches = command.try_get_matches_from(words)?;
        let remarks = Remarks { warnings, notices: inert::notices(&matches) };
        Ok((Self::from_arg_matches(&matches)?, remarks))
    }
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Start Envoy and usher in front of some model servers
    Up(Box<up::Args>),
    /// Say whether a running usher's pool is well, and if not, why and since when
    Status(status::Args),
    /// Print what a config or a service file gives, or its mistakes
    Check(check::Args),
    /// Show what usher reads from a server's metrics, or why it cannot
    Probe(probe::Args),
    /// Run a simulated model server
    Mock(mock::Args),
    /// Send a workload to a server or gateway, and time the replies
    Load(Box<load::Args>),
    /// Compare configs on simulated servers, in virtual time
    Simulate(Box<simulate::Args>),
    /// Print a script with which a shell completes usher's commands and flags
    Completions {
        /// The shell that will run the script
        shell: clap_complete::Shell,
    },
}

/// Runs the `usher` command with this process's arguments.
pub fn run() -> ExitCode {
    let words: Vec<_> = std::env::args_os().collect();
    if let Some(status) = sleep::run_if_asked(&words) {
        return status;
    }
    let (cli, remarks) = Cli::read(words).unwrap_or_else(|error| error.exit());
    // Each endpoint and each request of `load` takes a socket. Go programs do the same.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let mut verdict = None;
    let command = async {
        match cli.command {
            None => {
                cli.serve.log.init()?;
                remarks.log();
                app::serve(cli.serve).await
            }
            Some(Command::Up(args)) => up::run(*args).await,
            Some(Command::Status(args)) => {
                verdict = Some(ExitCode::from(status::UNKNOWN));
                status::run(&args).await.map(|found| verdict = Some(found))
            }
            Some(Command::Check(args)) => check::run(&args),
            Some(Command::Completions { shell }) => Ok(Cli::print_completions(shell)?),
            Some(Command::Probe(args)) => probe::run(args).await,
            Some(Command::Mock(args)) => mock::run(args).await,
            Some(Command::Load(args)) => load::run(*args).await,
            Some(Command::Simulate(args)) => simulate::run(&args),
        }
    };
    let usual = process::run(command);
    verdict.unwrap_or(usual)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn parse(line: &str) -> Result<ServeFlags, String> {
        let words = ["usher"].into_iter().chain(line.split_whitespace());
        Cli::read(words.map(Into::into).collect())
            .map(|(cli, _)| cli.serve)
            .map_err(|error| error.to_string())
    }

    #[test]
    fn defaults_are_upstreams() {
        Cli::command().debug_assert();
        let flags = parse("").unwrap();
        let listen = &flags.listen;
        let ports = (listen.grpc_port, listen.grpc_health_port, listen.metrics_port);
        assert_eq!(ports, (9002, 9003, 9090));
        assert!(flags.tls.secure_serving && flags.telemetry.metrics_endpoint_auth);
    }

    #[test]
    fn booleans_take_gos_spellings_and_the_last_wins() {
        for (line, expected) in [
            ("--secure-serving=false", false),
            ("--secure-serving=F", false),
            ("--secure-serving=0 --secure-serving", true),
        ] {
            assert_eq!(parse(line).unwrap().tls.secure_serving, expected, "{line}");
        }
    }

    #[test]
    fn every_upstream_flag_is_taken_and_an_idle_one_says_so_once() {
        let line = "usher --pool-name=p --pool-namespace= --pool-group=g --endpoint-selector= \
            --endpoint-target-ports= --config-file= --grpc-port=1 --grpc-health-port=2 --metrics-port=3 \
            --secure-serving=t --cert-path= --enable-cert-reload=0 --health-checking=false \
            --ha-enable-leader-election --metrics-endpoint-auth=False --enable-pprof --enable-pprof \
            --tracing=false --disable-endpoint-subset-filter --refresh-metrics-interval=1m0.5s \
            --refresh-prometheus-metrics-interval=5s --metrics-staleness-threshold=2s -v=-1 --v 4 \
            --zap-encoder=console --zap-log-level=3 --zap-devel=false --zap-stacktrace-level=error \
            --zap-time-encoding=iso8601 --kubeconfig=k --model-server-metrics-scheme=https \
            --model-server-metrics-path=/m --model-server-metrics-https-insecure-skip-verify \
            --model-server-metrics-port=0 --total-queued-requests-metric=a{b=c} \
            --total-running-requests-metric=a --kv-cache-usage-percentage-metric=a --lora-info-metric= \
            --cache-info-metric=a --drain-timeout=0 --grpc-max-recv-msg-size=10Mi \
            --grpc-max-send-msg-size=25MB --tls-min-version=VersionTLS13 --tls-cipher-suites=a,b \
            --metrics-cert-dir= --metrics-client-ca-file= --emit-endpoint-scores=false \
            --enable-grpc-stream-metrics=false --allow-experimental-plugins=false \
            --feature-gates= --feature-gates=flowControl=1,dataLayer --ha-lease-name= \
            --ha-lease-duration=30s --ha-renew-deadline=20s --ha-retry-period=5s \
            --plugin-state-staleness-threshold=5m0s --fairness-id-metric-label-limit=0";
        let (cli, remarks) = Cli::read(line.split_whitespace().map(Into::into).collect()).unwrap();
        assert_eq!(cli.serve.scrape.refresh_metrics_interval, Some(Duration::from_millis(60_500)));
        let flags = remarks.notices.iter().filter(|notice| notice.starts_with("--"));
        assert_eq!((flags.count(), remarks.warnings.len()), (5, 0));
    }

    #[test]
    fn bad_values_name_their_flag() {
        for line in [
            "--refresh-metrics-interval=50",
            "--refresh-metrics-interval=0s",
            "--drain-timeout=9999999999999h",
            "--max-request-body=lots",
            "--endpoints=gpu-1",
            "--feature-gates=flowcontrol",
            "--feature-gates=flowControl=maybe",
            "--plugin-state-staleness-threshold=0s",
            "--model-server-metrics-path=metrics",
        ] {
            let (flag, _) = line.split_once('=').unwrap();
            assert!(parse(line).unwrap_err().contains(flag), "{line}");
        }
    }
}
