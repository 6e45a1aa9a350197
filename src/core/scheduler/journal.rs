//! This replica's dispatch, first-token and finish events, and the ids that it has seen issued,
//! buffered until they are published.

use std::{collections::BTreeMap, mem, sync::Arc};

use foldhash::HashSet;
use parking_lot::Mutex;

use super::{Outcome, RequestFeatures, Stage};
use crate::core::{
    pool::{Endpoint, IssuedId},
    signal::Signal,
};

/// The buffer's limits. Events beyond them are dropped, as when the store is unreachable.
const MAX_EVENTS: usize = 8192;
const MAX_BYTES: usize = 8 << 20;

#[derive(Clone, Debug)]
pub enum Event {
    /// The number is the data-parallel rank, if one was named.
    Dispatch(Arc<Endpoint>, Option<u16>, Stage, Arc<RequestFeatures>),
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
    ids: Vec<IssuedId>,
    bytes: usize,
    dropped: u64,
    open: BTreeMap<u64, Open>,
}

#[derive(Debug)]
struct Open {
    dispatch: Event,
    has_first_token: bool,
}

pub struct Page {
    /// The events, each with its request's number.
    pub events: Vec<(u64, Event)>,
    pub ids: Vec<IssuedId>,
    pub dropped: u64,
    /// Earlier events of the requests in flight, said again because some may have been lost.
    pub repeats: Vec<(u64, Event)>,
    /// The requests in flight after these events, if they were asked for or some were dropped.
    pub open: Option<Vec<u64>>,
}

impl Journal {
    pub(super) fn note(&self, request: u64, event: Event) {
        let mut state = self.state.lock();
        let mut bytes = 0;
        match &event {
            Event::Dispatch(.., features) => {
                bytes = features.held_bytes();
                state
                    .open
                    .insert(request, Open { dispatch: event.clone(), has_first_token: false });
            }
            Event::FirstToken => {
                state.open.entry(request).and_modify(|open| open.has_first_token = true);
            }
            Event::Finish(_) => _ = state.open.remove(&request),
        }
        if state.events.len() < MAX_EVENTS && state.bytes + bytes <= MAX_BYTES {
            state.bytes += bytes;
            state.events.push((request, event));
        } else {
            state.dropped += 1;
        }
        drop(state);
        self.has_news.notify_one();
    }

    pub fn note_id(&self, issued: IssuedId) {
        let mut state = self.state.lock();
        match state.ids.len() < MAX_EVENTS {
            true => state.ids.push(issued),
            false => state.dropped += 1,
        }
        drop(state);
        self.has_news.notify_one();
    }

    /// Empties the journal. `follows_loss` says that the pages before this may not have arrived.
    pub fn take(&self, lists_open: bool, follows_loss: bool) -> Page {
        let mut state = self.state.lock();
        state.bytes = 0;
        let (events, dropped) = (mem::take(&mut state.events), mem::take(&mut state.dropped));
        let mut repeats = Vec::new();
        if follows_loss || dropped > 0 {
            let dispatches = events.iter().filter(|(_, e)| matches!(e, Event::Dispatch(..)));
            let is_new = HashSet::from_iter(dispatches.map(|(request, _)| request));
            for (&request, open) in &state.open {
                repeats
                    .extend((!is_new.contains(&request)).then(|| (request, open.dispatch.clone())));
                repeats.extend(open.has_first_token.then_some((request, Event::FirstToken)));
            }
        }
        let open = (lists_open || dropped > 0).then(|| state.open.keys().copied().collect());
        Page { events, ids: mem::take(&mut state.ids), dropped, repeats, open }
    }
}
