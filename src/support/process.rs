//! What the server and the subcommands all need of the system: runtimes, signals and sockets.

pub mod listen;
mod signals;
pub mod vital;

use std::{future::pending, io, process::ExitCode};

pub use signals::{ServerSignals, Signal, Signals};
use tokio::runtime::{Builder, Handle, Runtime};

use super::log;

/// Runs `command` as the whole of the process, and says why if it fails or vital work dies.
pub fn run(command: impl Future<Output = anyhow::Result<()>>) -> ExitCode {
    let result = single_threaded_runtime().map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(vital::supervise(command));
        // A name lookup that hangs must not keep the process alive.
        runtime.shutdown_background();
        result
    });
    if let Err(error) = &result {
        log::write_last_words(format!("error: {error:#}\n"));
    }
    log::flush();
    if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

pub fn single_threaded_runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

/// A runtime on a thread that lasts as long as the process.
pub fn run_on_own_thread(name: String, runtime: Runtime) -> io::Result<Handle> {
    let handle = runtime.handle().clone();
    vital::spawn_thread(name, move || runtime.block_on(pending::<()>()))?;
    Ok(handle)
}
