//! This replica's dispatch, first-token and finish events, buffered until they are published.

use std::{collections::BTreeSet, mem, sync::Arc};

use parking_lot::Mutex;

use super::{Outcome, RequestFeatures, Stage};
use crate::core::{pool::Endpoint, signal::Signal};

/// The buffer's limits. Events beyond them are dropped, as when the store is unreachable.
const MAX_EVENTS: usize = 8192;
const MAX_BLOCKS: usize = 2 << 20;

#[derive(Debug)]
pub enum Event {
    Dispatch(Arc<Endpoint>, Stage, Arc<RequestFeatures>),
    FirstToken,
    Finish(Outcome),
}

#[derive(Debug, Default)]
pub struct Journal {
    state: Mutex<State>,
    pub has_news: Signal,
}

#[derive(Debug, Default)]
struct State {
    events: Vec<(u64, Event)>,
    blocks: usize,
    dropped: u64,
    open: BTreeSet<u64>,
}

pub struct Page {
    /// The events, each with its request's number.
    pub events: Vec<(u64, Event)>,
    pub dropped: u64,
    /// The requests in flight after these events, if they were asked for or some were dropped.
    pub open: Option<Vec<u64>>,
}

impl Journal {
    pub(super) fn note(&self, request: u64, event: Event) {
        let mut state = self.state.lock();
        let mut blocks = 0;
        match &event {
            Event::Dispatch(.., features) => {
                blocks = features.chains.iter().map(|chain| chain.hashes.len()).sum();
                state.open.insert(request);
            }
            Event::FirstToken => {}
            Event::Finish(_) => _ = state.open.remove(&request),
        }
        if state.events.len() < MAX_EVENTS && state.blocks + blocks <= MAX_BLOCKS {
            state.blocks += blocks;
            state.events.push((request, event));
        } else {
            state.dropped += 1;
        }
        drop(state);
        self.has_news.notify_one();
    }

    pub fn take(&self, lists_open: bool) -> Page {
        let mut state = self.state.lock();
        state.blocks = 0;
        let dropped = mem::take(&mut state.dropped);
        let open = (lists_open || dropped > 0).then(|| state.open.iter().copied().collect());
        Page { events: mem::take(&mut state.events), dropped, open }
    }
}
