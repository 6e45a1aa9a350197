//! usher, an endpoint picker for LLM inference gateways. The product is the binary.

mod admit;
mod app;
mod check;
mod cli;
mod cluster;
mod config;
mod discovery;
mod extproc;
mod http2;
mod http_client;
#[cfg(any(test, feature = "internals"))]
pub mod internals;
mod kvevents;
mod lab;
mod payload;
mod picker;
mod plugins;
mod pool;
mod prefix;
mod probe;
mod process;
mod replica;
mod schedule;
mod scrape;
mod sleep;
mod status;
mod telemetry;
#[cfg(test)]
mod testing;
mod text;
mod tls;
mod tokenizer;
mod up;
mod yaml;

use std::process::ExitCode;

use cli::{Cli, Command};

/// Runs the `usher` command with this process's arguments.
pub fn run() -> ExitCode {
    let words: Vec<_> = std::env::args_os().collect();
    if let Some(status) = sleep::run_if_asked(&words) {
        return status;
    }
    let (cli, remarks) = Cli::read(words).unwrap_or_else(|error| error.exit());
    // Each endpoint and each request of `load` takes a socket. Go programs do the same.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let command = async {
        match cli.command {
            None => app::serve(cli.serve, remarks).await,
            Some(Command::Up(args)) => up::run(*args).await,
            Some(Command::Check(args)) => check::run(&args),
            Some(Command::Completions { shell }) => Ok(Cli::print_completions(shell)?),
            Some(Command::Probe(args)) => probe::run(args).await,
            Some(Command::Mock(args)) => lab::mock::run(args).await,
            Some(Command::Load(args)) => lab::load::run(*args).await,
            Some(Command::Simulate(args)) => lab::simulate::run(&args),
        }
    };
    let result = process::single_threaded_runtime().map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(command);
        // A name lookup that hangs must not keep the process alive.
        runtime.shutdown_background();
        result
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
