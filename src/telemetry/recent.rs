//! The requests that can be looked up: all that run, the latest to end, and more that went wrong.

use std::{collections::VecDeque, sync::Arc};

use foldhash::HashMap;

use super::Decision;

const KEPT_ENDED: usize = 500;
/// A busy pool replaces the others within seconds, and these are the ones that people look for.
const KEPT_WRONG: usize = 1000;

#[derive(Debug, Default)]
pub(super) struct Recent {
    opened: u64,
    running: HashMap<u64, Arc<Decision>>,
    ended: VecDeque<Arc<Decision>>,
    /// Those that went wrong, once they have left `ended`.
    wrong: VecDeque<Arc<Decision>>,
}

impl Recent {
    pub fn open(&mut self, decision: Decision) -> Arc<Decision> {
        self.opened += 1;
        let decision = Arc::new(Decision { number: self.opened, ..decision });
        self.running.insert(self.opened, Arc::clone(&decision));
        decision
    }

    /// Returns the record that had to make room, if any.
    pub fn close(&mut self, number: u64) -> Option<Arc<Decision>> {
        let oldest = push(&mut self.ended, KEPT_ENDED, self.running.remove(&number)?)?;
        if oldest.went_wrong() { push(&mut self.wrong, KEPT_WRONG, oldest) } else { Some(oldest) }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Decision>> {
        self.running.values().chain(&self.ended).chain(&self.wrong)
    }
}

fn push<T>(ring: &mut VecDeque<T>, most: usize, newest: T) -> Option<T> {
    let oldest = if ring.len() == most { ring.pop_front() } else { None };
    ring.push_back(newest);
    oldest
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::core::scheduler::NoHeaders;
    use crate::telemetry::{Decisions, Ending, Labels};

    #[test]
    fn traffic_displaces_neither_a_running_request_nor_one_that_went_wrong() {
        let all = Arc::new(Decisions::default());
        let open = |id| {
            let labels = Labels::new("m", "m", None, 0);
            all.open(Decision::new(id, labels, Duration::ZERO, Duration::ZERO), &NoHeaders)
        };
        let play = |count, outcome| {
            (0..count).for_each(|_| open(outcome).close(Ending { outcome, ..Ending::default() }))
        };
        let kept = |id| all.recent().iter().filter(|record| &*record.request_id == id).count();

        let mut long = open("long");
        play(1, "failed");
        play(2000, "completed");
        assert_eq!([kept("long"), kept("failed"), kept("completed")], [1, 1, KEPT_ENDED]);
        long.close(Ending { outcome: "completed", ..Ending::default() });
        drop(long);
        play(KEPT_ENDED - 1, "completed");
        assert_eq!(kept("long"), 1);
        play(2000, "queue_full");
        assert_eq!([kept("queue_full"), all.recent().len()], [KEPT_ENDED + KEPT_WRONG; 2]);
    }
}
