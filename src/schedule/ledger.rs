//! What the scheduler knows of one endpoint from its own dispatches.

use std::sync::Arc;

use super::{Flow, IndexSpec, credit::Credit, speed::Speed};
use crate::{pool::Endpoint, prefix::BlockCache};

/// Never reused, so pins in an index that a reload dropped cannot be released into another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IndexId(pub u64);

/// One flow's requests in flight, as one load producer counts them.
#[derive(Clone, Debug)]
pub struct Account {
    pub producer: Arc<str>,
    pub flow: Flow,
    pub requests: u64,
    pub tokens: u64,
}

#[derive(Debug)]
pub struct Ledger {
    pub endpoint: Arc<Endpoint>,
    pub backlog_tokens: u64,
    pub speed: Speed,
    pub credit: Credit,
    /// Both hold only what is in use.
    pub accounts: Vec<Account>,
    pub caches: Vec<(IndexId, BlockCache)>,
}

impl Ledger {
    pub fn new(endpoint: Arc<Endpoint>) -> Self {
        let (accounts, caches) = (Vec::new(), Vec::new());
        let (speed, credit) = (Speed::default(), Credit::default());
        Self { endpoint, backlog_tokens: 0, speed, credit, accounts, caches }
    }

    /// How many of the blocks that `index` holds for this endpoint count as a match.
    pub fn believed(&self, index: &IndexSpec, held: usize) -> usize {
        if index.follows_engine_hits { (held as f64 * self.credit.share()) as usize } else { held }
    }

    pub fn cache(&self, id: IndexId) -> Option<&BlockCache> {
        self.caches.iter().find(|(held, _)| *held == id).map(|(_, cache)| cache)
    }

    pub fn cache_mut(&mut self, id: IndexId) -> Option<&mut BlockCache> {
        self.caches.iter_mut().find(|(held, _)| *held == id).map(|(_, cache)| cache)
    }

    pub fn open_cache(&mut self, id: IndexId) -> &mut BlockCache {
        let place = self.caches.iter().position(|(held, _)| *held == id).unwrap_or_else(|| {
            self.caches.push((id, BlockCache::new(0)));
            self.caches.len() - 1
        });
        &mut self.caches[place].1
    }

    pub fn charge(&mut self, producer: &Arc<str>, flow: &Flow, tokens: u64) {
        match self.account_of(producer, flow) {
            Some(place) => {
                self.accounts[place].requests += 1;
                self.accounts[place].tokens += tokens;
            }
            None => {
                let (producer, flow) = (Arc::clone(producer), flow.clone());
                self.accounts.push(Account { producer, flow, requests: 1, tokens });
            }
        }
    }

    pub fn refund(&mut self, producer: &str, flow: &Flow, requests: u64, tokens: u64) {
        let Some(place) = self.account_of(producer, flow) else { return };
        let account = &mut self.accounts[place];
        account.requests -= requests;
        account.tokens -= tokens;
        if account.requests == 0 {
            self.accounts.swap_remove(place);
        }
    }

    fn account_of(&self, producer: &str, flow: &Flow) -> Option<usize> {
        self.accounts.iter().position(|a| *a.producer == *producer && a.flow == *flow)
    }
}
