//! What the server and the subcommands all need of the system: runtimes, signals and sockets.

pub mod listen;
mod signals;

use std::{future::pending, io, thread};

pub use signals::{Signal, Signals};
use tokio::runtime::{Builder, Handle, Runtime};

pub fn single_threaded_runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

/// A runtime on a thread that lasts as long as the process.
pub fn run_on_own_thread(name: String, runtime: Runtime) -> io::Result<Handle> {
    let handle = runtime.handle().clone();
    thread::Builder::new().name(name).spawn(move || runtime.block_on(pending::<()>()))?;
    Ok(handle)
}
