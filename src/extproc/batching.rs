//! Lets tokens gather on a busy worker thread, as a network card moderates its interrupts.
//!
//! Waking for a token costs several times as much as handling it. So a thread that has just handled
//! nothing but tokens, and expects more at once, sleeps briefly before it waits on its sockets.

use std::{
    cell::RefCell,
    mem, thread,
    time::{Duration, Instant},
};

/// The minimum streams, and tokens per window, at which a pause is worth its delay.
const MIN_STREAMS: usize = 8;
const MIN_TOKENS: u32 = 2;
/// The batch size beyond which little is saved, so a busier thread pauses for less than the window.
const ENOUGH_TOKENS: u32 = 20;

thread_local! {
    static ACTIVITY: RefCell<Activity> = RefCell::default();
}

#[derive(Debug, Default)]
struct Activity {
    open_streams: usize,
    /// Tokens handled since the thread last ran out of work.
    tokens: u32,
    saw_other: bool,
    last_tokens_at: Option<Instant>,
}

impl Activity {
    fn take_pause(&mut self, window: Duration, now: Instant) -> Option<Duration> {
        let (tokens, saw_other) = (mem::take(&mut self.tokens), mem::take(&mut self.saw_other));
        if tokens == 0 {
            return None;
        }
        let gap = (now - self.last_tokens_at.replace(now)?) / tokens;
        let is_worthwhile = gap * MIN_TOKENS < window && self.open_streams >= MIN_STREAMS;
        (is_worthwhile && !saw_other).then(|| window.min(gap * ENOUGH_TOKENS))
    }
}

/// A guard that counts one open stream on its worker thread.
#[derive(Debug)]
pub(super) struct StreamActivity(());

impl StreamActivity {
    pub fn new() -> Self {
        ACTIVITY.with_borrow_mut(|activity| activity.open_streams += 1);
        Self(())
    }

    /// Counts a message. A token is a streamed reply's chunk after its first output.
    pub fn note_message(&self, is_token: bool) {
        ACTIVITY.with_borrow_mut(|activity| match is_token {
            true => activity.tokens = activity.tokens.saturating_add(1),
            false => activity.saw_other = true,
        });
    }
}

impl Drop for StreamActivity {
    fn drop(&mut self) {
        ACTIVITY.with_borrow_mut(|a| a.open_streams = a.open_streams.saturating_sub(1));
    }
}

/// Pauses an idle worker thread so that tokens accumulate. A `window` of zero never pauses.
pub fn gather_tokens(window: Duration) {
    if let Some(pause) = ACTIVITY.with_borrow_mut(|a| a.take_pause(window, Instant::now())) {
        thread::sleep(pause);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pause in milliseconds, after `tokens` tokens in 4 ms.
    fn pause(open_streams: usize, tokens: u32, saw_other: bool, window_ms: u64) -> Option<u128> {
        let (start, window) = (Instant::now(), Duration::from_millis(window_ms));
        let mut activity =
            Activity { open_streams, tokens, saw_other, last_tokens_at: Some(start) };
        let now = start + Duration::from_millis(4);
        let pause = activity.take_pause(window, now);
        assert_eq!(activity.take_pause(window, now), None, "it paused again with no new token");
        pause.map(|pause| pause.as_millis())
    }

    #[test]
    fn only_many_streams_of_nothing_but_dense_tokens_pause_and_denser_ones_for_less() {
        assert_eq!([3, 20, 80].map(|tokens| pause(8, tokens, false, 4)), [4, 4, 1].map(Some));
        let (few_streams, sparse) = (pause(7, 20, false, 4), pause(8, 2, false, 4));
        let (with_a_request, turned_off) = (pause(8, 20, true, 4), pause(8, 20, false, 0));
        assert_eq!([few_streams, sparse, with_a_request, turned_off], [None; 4]);
    }
}
