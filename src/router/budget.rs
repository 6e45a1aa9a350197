//! One limit on the bytes that all streams hold together.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// The bytes that a stream may always hold, so that large requests cannot starve small ones.
const FREE_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub struct Budget {
    pub limit: usize,
    used: AtomicUsize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0) })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }
}

/// One buffer's part of the budget, until this is dropped.
#[derive(Debug)]
pub struct Claim {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Claim {
    pub fn on(budget: &Arc<Budget>) -> Self {
        Self { budget: Arc::clone(budget), bytes: 0 }
    }

    /// Sets the claim to `bytes`. False, with nothing changed, if the budget has no room.
    #[must_use]
    pub fn resize(&mut self, bytes: usize) -> bool {
        let (old, new) = (self.bytes, bytes.saturating_sub(FREE_BYTES));
        let change = |used| Some(used - old + new).filter(|&all| all <= self.budget.limit);
        let fits = new == old || self.budget.used.try_update(Relaxed, Relaxed, change).is_ok();
        if fits {
            self.bytes = new;
        }
        fits
    }

    /// Claims a queued body in full. Lower priorities get less of the budget, to leave room.
    #[must_use]
    pub fn hold_in_queue(&mut self, bytes: usize, priority: i32) -> bool {
        let quarters = (3 + priority.signum()) as usize;
        self.resize(bytes + FREE_BYTES) && self.budget.used() <= self.budget.limit / 4 * quarters
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    pub fn release(&mut self) {
        let _ = self.resize(0);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.release();
    }
}
