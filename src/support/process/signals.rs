//! The signals that ask the process to stop, or to reopen its files.

use std::io::{self, IsTerminal as _};

use tokio::signal::unix::{self, SignalKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// From a supervisor, which expects a drain.
    Terminate,
    /// From a person, who expects a stop.
    Interrupt,
}

pub struct Signals {
    terminate: unix::Signal,
    interrupt: unix::Signal,
}

impl Signals {
    pub fn new() -> io::Result<Self> {
        let terminate = unix::signal(SignalKind::terminate())?;
        Ok(Self { terminate, interrupt: unix::signal(SignalKind::interrupt())? })
    }

    pub async fn next(&mut self) -> Signal {
        tokio::select! {
            _ = self.terminate.recv() => Signal::Terminate,
            _ = self.interrupt.recv() => Signal::Interrupt,
        }
    }
}

/// A server's signals, among which SIGHUP never kills.
pub struct ServerSignals {
    stops: Signals,
    hangup: unix::Signal,
    had_terminal: bool,
}

impl ServerSignals {
    pub fn new() -> io::Result<Self> {
        let hangup = unix::signal(SignalKind::hangup())?;
        Ok(Self { stops: Signals::new()?, hangup, had_terminal: has_terminal() })
    }

    /// Waits to be told to stop, and calls `reopen` for each SIGHUP meanwhile. The SIGHUP of a
    /// terminal that closes asks for a drain, and only once, though the shell repeats it.
    pub async fn next_stop(&mut self, reopen: impl Fn()) -> Signal {
        loop {
            tokio::select! {
                signal = self.stops.next() => return signal,
                _ = self.hangup.recv() => {}
            }
            if self.had_terminal && !has_terminal() {
                self.had_terminal = false;
                return Signal::Terminate;
            }
            reopen();
        }
    }
}

/// False under nohup, and once the terminal has hung up.
fn has_terminal() -> bool {
    io::stdout().is_terminal() || io::stderr().is_terminal()
}
