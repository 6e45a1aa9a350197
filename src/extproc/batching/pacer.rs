//! Decides when one worker thread naps, and when its writes wait. It is given the time.
//!
//! Envoy sends everything on one connection, so a new request or a first token cannot be told from
//! later tokens until it is read. Each waits for one nap at most, and the two naps together come
//! to 0.7 of the window.

use std::{
    mem,
    task::Waker,
    time::{Duration, Instant},
};

/// The minimum streams, and tokens per window, at which a batch is worth its delay.
const MIN_STREAMS: usize = 8;
const MIN_TOKENS: u32 = 2;
/// The batch size beyond which little is saved, so a busier thread's batches are shorter.
const ENOUGH_TOKENS: u32 = 20;
/// Reads in a window while every stream is past its first token, and while one is not.
const USUAL_READS: u32 = 2;
const WATCHFUL_READS: u32 = 5;
/// The time to handle a batch's last read. It ends the batch of a thread that never gets idle.
const LAST_READ: Duration = Duration::from_millis(1);

#[derive(Debug, Default)]
pub struct Pacer {
    open_streams: usize,
    /// The open streams whose first token has not passed.
    waiting_streams: usize,
    /// Tokens handled since `counted_at`.
    tokens: u32,
    counted_at: Option<Instant>,
    /// Set by an urgent message, and turned into `urgent_at` once the thread is idle.
    saw_urgent: bool,
    urgent_at: Option<Instant>,
    batch_ends_at: Option<Instant>,
    /// The connections whose writes wait.
    writers: Vec<Waker>,
}

impl Pacer {
    pub fn open_stream(&mut self) {
        self.open_streams += 1;
        self.waiting_streams += 1;
        self.note_urgent_message();
    }

    pub fn end_wait(&mut self) {
        self.waiting_streams = self.waiting_streams.saturating_sub(1);
    }

    pub fn close_stream(&mut self, was_waiting: bool) {
        self.open_streams = self.open_streams.saturating_sub(1);
        if was_waiting {
            self.end_wait();
        }
    }

    /// Counts a chunk of a reply that is past its first token.
    pub fn note_token(&mut self) {
        self.tokens = self.tokens.saturating_add(1);
    }

    /// Notes a message, in either direction, that a first token depends on.
    pub fn note_urgent_message(&mut self) {
        self.saw_urgent = true;
        self.end_batch();
    }

    /// How long the idle thread is to sleep before it reads again.
    pub fn next_nap(&mut self, window: Duration, now: Instant) -> Option<Duration> {
        if mem::take(&mut self.saw_urgent) {
            self.urgent_at = Some(now);
        }
        let is_watchful = self.waiting_streams > 0;
        let longest = window / if is_watchful { WATCHFUL_READS } else { USUAL_READS };
        if let Some(ends_at) = self.batch_ends_at.take() {
            let left = ends_at.saturating_duration_since(now);
            if left > longest / 2 {
                self.batch_ends_at = Some(ends_at);
                return Some(left.min(longest));
            }
            if !self.writers.is_empty() {
                return None;
            }
        }
        let gap = self.take_token_gap(now)?;
        // An upload takes many round trips, and each would wait for a nap.
        let is_mid_request = is_watchful && self.urgent_at.is_some_and(|at| now < at + window);
        if is_mid_request || gap * MIN_TOKENS >= window || self.open_streams < MIN_STREAMS {
            return None;
        }
        let length = window.min(gap * ENOUGH_TOKENS);
        self.batch_ends_at = Some(now + length);
        Some(length.min(longest))
    }

    /// Whether a write is to wait. If so, `wake_writers` will wake `writer`.
    pub fn holds_write(&mut self, writer: &Waker, now: impl FnOnce() -> Instant) -> bool {
        let holds = self.batch_ends_at.is_some_and(|ends_at| now() < ends_at + LAST_READ);
        match holds {
            true => self.writers.push(writer.clone()),
            false => self.end_batch(),
        }
        holds
    }

    pub fn wake_writers(&mut self) {
        self.writers.drain(..).for_each(Waker::wake);
    }

    fn end_batch(&mut self) {
        self.batch_ends_at = None;
        self.wake_writers();
    }

    /// The mean time between the tokens since the last call that found any.
    fn take_token_gap(&mut self, now: Instant) -> Option<Duration> {
        let tokens = Some(mem::take(&mut self.tokens)).filter(|&tokens| tokens > 0)?;
        Some((now - self.counted_at.replace(now)?) / tokens)
    }
}
