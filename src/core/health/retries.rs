//! Which endpoints have failed which conversations, so that a retry goes elsewhere and one
//! conversation counts once.

use std::{
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use lru::LruCache;

use super::Identity;
use crate::core::pool::EndpointId;

const MAX_CONVERSATIONS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const MAX_ENDPOINTS: usize = 16;
/// How long an endpoint is avoided, once another has delivered the conversation and until then.
const SETTLED_MEMORY: Duration = Duration::from_secs(10);
const MEMORY: Duration = Duration::from_secs(300);

#[derive(Debug)]
struct Setback {
    endpoint: EndpointId,
    at: Instant,
    /// If set, only this body avoids the endpoint, and the next turn may use its cache.
    only_body: Option<u64>,
    is_delivered_elsewhere: bool,
}

impl Setback {
    fn holds(&self, now: Instant) -> bool {
        now < self.at + if self.is_delivered_elsewhere { SETTLED_MEMORY } else { MEMORY }
    }
}

#[derive(Debug)]
pub struct Retries(LruCache<u64, Vec<Setback>>);

impl Default for Retries {
    fn default() -> Self {
        Self(LruCache::sparse(MAX_CONVERSATIONS))
    }
}

impl Retries {
    pub fn avoided_by(&self, request: Identity, now: Instant) -> Vec<EndpointId> {
        let applies = |s: &&Setback| s.holds(now) && s.only_body.is_none_or(|b| b == request.body);
        let setbacks = self.0.peek(&request.conversation).into_iter().flatten();
        setbacks.filter(applies).map(|setback| setback.endpoint).collect()
    }

    /// Notes a failure, and returns whether it is news about the endpoint. One that `may_be_the_body`
    /// turns the whole conversation away only if it recurs.
    pub(super) fn note_failure(
        &mut self,
        request: Identity,
        endpoint: EndpointId,
        may_be_the_body: bool,
        now: Instant,
    ) -> bool {
        let setbacks = self.0.get_or_insert_mut(request.conversation, Vec::new);
        let position = setbacks.iter().position(|setback| setback.endpoint == endpoint);
        let earlier = position.map(|position| setbacks.remove(position));
        if setbacks.len() == MAX_ENDPOINTS {
            setbacks.remove(0);
        }
        let only_body = (may_be_the_body && earlier.is_none()).then_some(request.body);
        setbacks.push(Setback { endpoint, at: now, only_body, is_delivered_elsewhere: false });
        earlier.is_none_or(|earlier| earlier.is_delivered_elsewhere)
    }

    pub fn note_delivery(&mut self, request: Identity, by: &[(EndpointId, u32)]) {
        let Some(setbacks) = self.0.peek_mut(&request.conversation) else { return };
        setbacks.retain(|setback| by.iter().all(|&(id, _)| id != setback.endpoint));
        setbacks.iter_mut().for_each(|setback| setback.is_delivered_elsewhere = true);
    }
}
