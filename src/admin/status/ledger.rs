//! Each label set's recent traffic, by the minute. It is as bounded as the label sets are.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
};

use foldhash::HashMap;

use super::{history::MINUTES, tally::Tally};
use crate::telemetry::{Labels, RequestSeries};

#[derive(Default)]
pub struct Ledger {
    /// By the series' address, since a set that expires and returns counts from zero.
    accounts: HashMap<usize, Account>,
    minute: u64,
}

struct Account {
    /// Holding this keeps the address from being used again, and lets the set expire.
    series: Weak<RequestSeries>,
    labels: Labels,
    counted: Tally,
    /// The minutes in which something happened, oldest first.
    minutes: VecDeque<(u64, Tally)>,
}

/// One label set's part of the recent traffic.
pub struct Share {
    pub labels: Labels,
    pub tally: Tally,
    pub running: u64,
    pub waiting: u64,
}

impl Ledger {
    /// Enters what the series have counted since the last call, and returns the sum of that.
    pub fn update(&mut self, all: &[Arc<RequestSeries>], minute: u64) -> Tally {
        if std::mem::replace(&mut self.minute, minute) != minute {
            self.accounts.retain(|_, account| {
                account.minutes.retain(|(then, _)| then + MINUTES >= minute);
                account.series.strong_count() > 0 || !account.minutes.is_empty()
            });
        }
        let mut sum = Tally::default();
        for series in all {
            let open = || Account {
                series: Arc::downgrade(series),
                labels: series.labels.clone(),
                counted: Tally::default(),
                minutes: VecDeque::new(),
            };
            let account = self.accounts.entry(Arc::as_ptr(series).addr()).or_insert_with(open);
            let total = Tally::of(series);
            if total != account.counted {
                let rise = total.since(&std::mem::replace(&mut account.counted, total));
                match account.minutes.back_mut() {
                    Some((latest, tally)) if *latest == minute => *tally += &rise,
                    _ => account.minutes.push_back((minute, rise)),
                }
                sum += &rise;
            }
        }
        sum
    }

    /// The label sets that have had traffic in the window, or have open requests.
    pub fn shares(&self) -> Vec<Share> {
        let share = |account: &Account| {
            let (running, waiting) = account.open_requests();
            (running + waiting > 0 || !account.minutes.is_empty()).then(|| Share {
                labels: account.labels.clone(),
                tally: account.minutes.iter().map(|(_, tally)| tally).sum(),
                running,
                waiting,
            })
        };
        self.accounts.values().filter_map(share).collect()
    }

    /// The target models whose requests wait, or have failed in this minute or the last.
    pub fn unserved_models(&self) -> impl Iterator<Item = &str> {
        let is_unserved = |account: &&Account| {
            let mut latest =
                account.minutes.iter().rev().take_while(|(at, _)| at + 1 >= self.minute);
            latest.any(|(_, tally)| tally.errors > 0) || account.open_requests().1 > 0
        };
        self.accounts.values().filter(is_unserved).map(|account| &*account.labels.target_model)
    }
}

impl Account {
    /// Those that run, and those that wait.
    fn open_requests(&self) -> (u64, u64) {
        let Some(series) = self.series.upgrade() else { return (0, 0) };
        (series.running.load(Relaxed), series.queue.requests.load(Relaxed))
    }
}
