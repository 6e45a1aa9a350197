//! Background work that the process cannot do without. If any of it dies, so does the process.
//!
//! Otherwise a pod would stay ready with a dead queue or watch. Work for one request or one
//! connection is not started here, so its panic ends only that.

use std::{
    any::Any,
    fmt::Display,
    io,
    panic::{self, AssertUnwindSafe},
    sync::LazyLock,
    thread,
};

use anyhow::anyhow;
use futures_util::FutureExt as _;
use tokio::{runtime::Handle, sync::SetOnce};
use tokio_util::task::AbortOnDropHandle;

static FIRST_DEATH: LazyLock<SetOnce<String>> = LazyLock::new(SetOnce::new);

/// Dropping it stops the work, which is no death.
pub type Task = AbortOnDropHandle<()>;

/// Starts work that must neither panic nor return. `name` is the subject of the last message.
pub fn spawn(
    name: impl Display + Send + 'static,
    work: impl Future<Output = ()> + Send + 'static,
) -> Task {
    spawn_on(&Handle::current(), name, work)
}

pub fn spawn_on(
    runtime: &Handle,
    name: impl Display + Send + 'static,
    work: impl Future<Output = ()> + Send + 'static,
) -> Task {
    let watched = AssertUnwindSafe(work).catch_unwind().map(|ending| report_ending(name, ending));
    Task::new(runtime.spawn(watched))
}

/// Starts a thread that must neither panic nor return.
pub fn spawn_thread(name: String, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let subject = format!("the thread {name}");
    let watched = || report_ending(subject, panic::catch_unwind(AssertUnwindSafe(work)));
    thread::Builder::new().name(name).spawn(watched).map(drop)
}

/// Starts a thread that may return, but must not panic.
pub fn spawn_finite_thread(name: String, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let subject = format!("the thread {name}");
    let watched = || report_panic(subject, panic::catch_unwind(AssertUnwindSafe(work)));
    thread::Builder::new().name(name).spawn(watched).map(drop)
}

/// Wraps work that may return, but must not panic.
pub fn finite(name: impl Display, work: impl Future<Output = ()>) -> impl Future<Output = ()> {
    AssertUnwindSafe(work).catch_unwind().map(|ending| report_panic(name, ending))
}

/// Ends the process, for work on a thread that a library started.
pub fn report_death(reason: String) {
    // Later deaths are likely to be effects of the first.
    let _ = FIRST_DEATH.set(reason);
}

/// Runs `command` until it ends, it panics, or any vital work dies.
pub(super) async fn supervise(
    command: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    tokio::select! {
        biased;
        ending = AssertUnwindSafe(command).catch_unwind() => {
            ending.unwrap_or_else(|panic| Err(anyhow!("usher panicked: {}", message_of(&*panic))))
        }
        reason = FIRST_DEATH.wait() => Err(anyhow!("{reason}")),
    }
}

fn report_panic(name: impl Display, ending: thread::Result<()>) {
    if ending.is_err() {
        report_ending(name, ending);
    }
}

fn report_ending(name: impl Display, ending: thread::Result<()>) {
    report_death(match ending {
        Ok(()) => format!("{name} ended unexpectedly"),
        Err(panic) => format!("{name} panicked: {}", message_of(&*panic)),
    });
}

fn message_of(panic: &dyn Any) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;
    use crate::support::process::{run_on_own_thread, single_threaded_runtime};
    use crate::testing::last_words;

    async fn bug() {
        panic!("a planted bug");
    }

    #[test]
    fn a_task_that_panics_ends_the_process() {
        let words = last_words(async || spawn("the queue", bug()));
        assert_eq!(words, "error: the queue panicked: a planted bug");
    }

    #[test]
    fn a_task_that_returns_on_another_thread_ends_the_process() {
        let words = last_words(async || {
            let runtime = run_on_own_thread("other".into(), single_threaded_runtime().unwrap());
            Some(spawn_on(&runtime.unwrap(), "the watch", async {}))
        });
        assert_eq!(words, "error: the watch ended unexpectedly");
    }

    #[test]
    fn a_runtime_that_panics_outside_its_tasks_ends_the_process() {
        let words = last_words(async || {
            let mut builder = tokio::runtime::Builder::new_current_thread();
            let runtime =
                builder.on_thread_park(|| panic!("bug in {:?}", thread::current().name())).build();
            run_on_own_thread("worker".into(), runtime.unwrap())
        });
        assert_eq!(words, r#"error: the thread worker panicked: bug in Some("worker")"#);
    }

    #[test]
    fn the_commands_own_panic_is_reported_too() {
        assert_eq!(last_words(bug), "error: usher panicked: a planted bug");
    }

    #[test]
    fn stopped_work_finished_work_and_a_requests_panic_are_no_deaths() {
        let words = last_words(async || {
            let stopped = spawn("stopped work", pending());
            stopped.abort();
            stopped.await.unwrap_err();
            finite("finished work", async {}).await;
            tokio::spawn(bug()).await.unwrap_err();
            finite("the election", bug()).await;
        });
        assert_eq!(words, "error: the election panicked: a planted bug");
    }
}
