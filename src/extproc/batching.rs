//! Lets tokens gather on a busy worker thread, as a network card moderates its interrupts.
//!
//! Waking for a token costs several times as much as handling it. So a thread that has just handled
//! nothing but tokens, and expects more at once, sleeps briefly before it waits on its sockets.

use std::{
    cell::RefCell,
    thread,
    time::{Duration, Instant},
};

/// With fewer, a pause would gather too little to be worth any delay.
const LEAST_STREAMS: usize = 8;

thread_local! {
    static ACTIVITY: RefCell<Activity> = RefCell::default();
}

#[derive(Debug, Default)]
struct Activity {
    open_streams: usize,
    /// Since the thread last ran out of work.
    saw_token: bool,
    saw_other: bool,
    last_tokens_at: Option<Instant>,
}

impl Activity {
    fn calls_for_pause(&mut self, window: Duration, now: Instant) -> bool {
        let (saw_token, saw_other) = (self.saw_token, self.saw_other);
        (self.saw_token, self.saw_other) = (false, false);
        let previous = if saw_token { self.last_tokens_at.replace(now) } else { None };
        let is_dense = previous.is_some_and(|at| now - at < 2 * window);
        is_dense && !saw_other && self.open_streams >= LEAST_STREAMS
    }
}

/// Counts one stream on the thread that it stays on.
#[derive(Debug)]
pub(super) struct Presence(());

impl Presence {
    pub fn new() -> Self {
        ACTIVITY.with_borrow_mut(|activity| activity.open_streams += 1);
        Self(())
    }

    /// A token is a streamed reply's chunk after its first output.
    pub fn note_message(&self, is_token: bool) {
        ACTIVITY.with_borrow_mut(|activity| match is_token {
            true => activity.saw_token = true,
            false => activity.saw_other = true,
        });
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        ACTIVITY.with_borrow_mut(|a| a.open_streams = a.open_streams.saturating_sub(1));
    }
}

/// For a worker thread to call when it has run out of work. A `window` of zero never pauses.
pub fn gather_tokens(window: Duration) {
    if ACTIVITY.with_borrow_mut(|activity| activity.calls_for_pause(window, Instant::now())) {
        thread::sleep(window);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_many_streams_of_nothing_but_dense_tokens_pause() {
        let pauses = |open_streams, saw_other, gap_ms, window_ms| {
            let (start, gap) = (Instant::now(), Duration::from_millis(gap_ms));
            let last_tokens_at = Some(start);
            let mut activity =
                Activity { open_streams, saw_token: true, saw_other, last_tokens_at };
            [(); 2]
                .map(|()| activity.calls_for_pause(Duration::from_millis(window_ms), start + gap))
        };
        assert_eq!(pauses(8, false, 3, 2), [true, false]);
        for quiet in [pauses(7, false, 3, 2), pauses(8, true, 3, 2), pauses(8, false, 4, 2)] {
            assert_eq!(quiet, [false; 2]);
        }
        assert_eq!(pauses(8, false, 0, 0), [false; 2]);
    }
}
