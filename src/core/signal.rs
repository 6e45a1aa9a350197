//! A wake-up for one waiting task, which needs no particular runtime.

use std::{
    future::poll_fn,
    sync::atomic::{AtomicBool, Ordering::AcqRel},
    task::Poll,
};

use futures_util::task::AtomicWaker;

/// A notification that nobody awaits yet is kept, and several count as one.
#[derive(Debug, Default)]
pub struct Signal {
    is_raised: AtomicBool,
    waker: AtomicWaker,
}

impl Signal {
    pub fn notify_one(&self) {
        self.is_raised.swap(true, AcqRel);
        self.waker.wake();
    }

    pub fn notified(&self) -> impl Future<Output = ()> {
        poll_fn(|task| {
            self.waker.register(task.waker());
            if self.is_raised.swap(false, AcqRel) { Poll::Ready(()) } else { Poll::Pending }
        })
    }
}
