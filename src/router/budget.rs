//! One limit on the bytes that all streams hold together.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// The bytes that a stream may always hold, so that large requests cannot starve small ones.
pub const FREE_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub struct Budget {
    pub limit: usize,
    used: AtomicUsize,
    refusals: AtomicUsize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0), refusals: AtomicUsize::new(0) })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// How often a claim that had to be met has found no room.
    pub fn refusals(&self) -> usize {
        self.refusals.load(Relaxed)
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

    /// An empty claim on the same budget.
    pub fn sibling(&self) -> Self {
        Self::on(&self.budget)
    }

    /// Sets the claim to `bytes`. False, with nothing changed, if the budget has no room.
    #[must_use]
    pub fn resize(&mut self, bytes: usize) -> bool {
        let fits = self.resize_within(bytes, self.budget.limit);
        if !fits {
            self.budget.refusals.fetch_add(1, Relaxed);
        }
        fits
    }

    /// The same for what only improves a pick, which must leave half of the budget to bodies.
    #[must_use]
    pub fn resize_if_spare(&mut self, bytes: usize) -> bool {
        self.resize_within(bytes, self.budget.limit / 2)
    }

    /// Claims a queued request in full. Lower priorities get less of the budget, to leave room.
    #[must_use]
    pub fn hold_in_queue(&mut self, bytes: usize, priority: i32) -> bool {
        let quarters = (3 + priority.signum()) as usize;
        self.resize(bytes + FREE_BYTES) && self.budget.used() <= self.budget.limit / 4 * quarters
    }

    fn resize_within(&mut self, bytes: usize, limit: usize) -> bool {
        let (old, new) = (self.bytes, bytes.saturating_sub(FREE_BYTES));
        let change = |used| Some(used - old + new).filter(|&all| new < old || all <= limit);
        let fits = new == old || self.budget.used.try_update(Relaxed, Relaxed, change).is_ok();
        if fits {
            self.bytes = new;
        }
        fits
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Gives back what exceeds `bytes`.
    pub fn shrink_to(&mut self, bytes: usize) {
        let _ = self.resize(bytes.min(self.bytes + FREE_BYTES));
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
