//! Single-threaded runtimes among which connections are distributed.
//!
//! A connection and all of its streams stay on one thread. Work stealing would move them between
//! cores, at a cost for each token.

use std::{io, num::NonZeroUsize, thread, time::Duration};

use tokio::runtime::{Builder, Handle};
use tokio_util::task::TaskTracker;

use crate::extproc::gather_tokens;
use crate::support::process::run_on_own_thread;

pub struct Workers(Vec<(Handle, TaskTracker)>);

impl Workers {
    pub fn start(count: Option<NonZeroUsize>, token_window: Duration) -> io::Result<Self> {
        let count = count.map_or_else(thread::available_parallelism, Ok)?;
        let start_one = |index| {
            let mut builder = Builder::new_current_thread();
            let runtime =
                builder.enable_all().on_thread_park(move || gather_tokens(token_window)).build()?;
            run_on_own_thread(format!("usher-worker-{index}"), runtime)
        };
        Ok(Self::on((0..count.get()).map(start_one).collect::<io::Result<Vec<_>>>()?))
    }

    pub fn this_thread() -> Self {
        Self::on([Handle::current()])
    }

    fn on(handles: impl IntoIterator<Item = Handle>) -> Self {
        let with_tracker = |handle| {
            let tracker = TaskTracker::new();
            // A closed tracker still takes tasks, and can be awaited whenever it is empty.
            tracker.close();
            (handle, tracker)
        };
        Self(handles.into_iter().map(with_tracker).collect())
    }

    /// Runs `task` on the worker that has the fewest tasks.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Some((handle, tracker)) = self.0.iter().min_by_key(|(_, tracker)| tracker.len()) {
            tracker.spawn_on(task, handle);
        }
    }

    pub async fn idle(&self) {
        while let Some((_, tracker)) = self.0.iter().find(|(_, tracker)| !tracker.is_empty()) {
            tracker.wait().await;
        }
    }
}
