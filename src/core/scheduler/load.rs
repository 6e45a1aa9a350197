//! The work that has been sent to one endpoint and has not ended, counted in tokens.

use std::{mem, sync::Arc, time::Instant};

use super::{RequestFeatures, Stage};
use crate::core::flow_control::Flow;

/// One way to count the tokens in flight.
#[derive(Clone, Debug, PartialEq)]
pub struct LoadSpec {
    pub name: Arc<str>,
    /// The index whose matches do not count.
    pub index: Option<usize>,
    /// If set, tokens count until the reply ends, output included; otherwise until its first token.
    pub output: Option<OutputEstimate>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OutputEstimate {
    /// Output tokens per prompt token. If `None`, `outlen-bucket` gives the estimate.
    pub ratio: Option<f64>,
    pub cap: Option<u64>,
}

impl LoadSpec {
    /// The tokens that a request adds to this load. `matched` has its matched blocks in each index.
    pub(super) fn tokens_of(&self, features: &RequestFeatures, matched: &[usize]) -> u64 {
        let output = self.output.map_or(0, |OutputEstimate { ratio, cap }| {
            let (prompt_tokens, max_tokens) = (features.prompt_tokens, features.max_tokens);
            let (estimate, asked) = match ratio {
                Some(ratio) => {
                    (((f64::from(prompt_tokens) * ratio).round() as u32).into(), max_tokens)
                }
                None => (features.output_length.tokens(), max_tokens.filter(|&max| max > 0)),
            };
            [asked.map(u64::from), cap].into_iter().flatten().fold(estimate, u64::min)
        });
        u64::from(features.uncached_tokens(self.index, matched)) + output
    }
}

/// One flow's requests in flight, as one load producer counts them.
#[derive(Clone, Debug)]
pub struct Account {
    pub producer: Arc<str>,
    /// `None` for the other replicas' requests.
    pub flow: Option<Flow>,
    pub requests: u64,
    pub tokens: u64,
}

#[derive(Debug, Default)]
pub struct Load {
    /// The uncached tokens of the requests that have no first token yet.
    pub(super) backlog_tokens: u64,
    /// The prompt tokens of the requests in flight.
    pub(super) context_tokens: u64,
    /// The accounts that have requests in flight.
    pub(super) accounts: Vec<Account>,
    /// The part of each data-parallel rank, by position. An endpoint that has none is rank 0.
    ranks: Vec<RankLoad>,
}

#[derive(Clone, Copy, Debug, Default)]
struct RankLoad {
    requests: u32,
    backlog_tokens: u64,
    last_ended_at: Option<Instant>,
}

/// What one request has added to a [`Load`] and not yet taken back.
#[derive(Debug)]
pub struct Charge {
    /// `None` for another replica's request.
    pub flow: Option<Flow>,
    /// `None` if it added nothing.
    rank: Option<usize>,
    backlog_tokens: u32,
    /// The tokens added to each of the policy's loads.
    tokens: Vec<u64>,
}

impl Load {
    /// The requests and the backlog of one rank, or of all.
    pub fn of_rank(&self, rank: Option<usize>) -> (u32, u64) {
        match rank.map(|rank| self.ranks.get(rank).copied().unwrap_or_default()) {
            Some(RankLoad { requests, backlog_tokens, .. }) => (requests, backlog_tokens),
            None => (self.ranks.iter().map(|rank| rank.requests).sum(), self.backlog_tokens),
        }
    }

    pub fn idle_since(&self, rank: usize) -> Option<Instant> {
        self.ranks.get(rank).filter(|rank| rank.requests == 0)?.last_ended_at
    }

    pub fn add(
        &mut self,
        features: &RequestFeatures,
        stage: Stage,
        rank: usize,
        matched: &[usize],
        flow: Option<Flow>,
    ) -> Charge {
        if !features.has_body {
            return Charge { flow, rank: None, backlog_tokens: 0, tokens: Vec::new() };
        }
        let uncached = features.uncached_tokens(features.policy.backlog_index, matched).max(1);
        let backlog_tokens =
            if matches!(stage, Stage::Whole | Stage::Prefill) { uncached } else { 0 };
        self.backlog_tokens += u64::from(backlog_tokens);
        self.ranks.resize(self.ranks.len().max(rank + 1), RankLoad::default());
        self.ranks[rank].requests += 1;
        self.ranks[rank].backlog_tokens += u64::from(backlog_tokens);
        self.context_tokens += u64::from(features.prompt_tokens);
        let charge = |spec: &LoadSpec| {
            let tokens = spec.tokens_of(features, matched);
            let account = self.account(spec, &flow);
            account.requests += 1;
            account.tokens += tokens;
            tokens
        };
        Charge {
            tokens: features.policy.loads.iter().map(charge).collect(),
            rank: Some(rank),
            backlog_tokens,
            flow,
        }
    }

    /// Removes what counts only until the first token, and returns the tokens that were prefilled.
    pub fn end_prefill(&mut self, features: &RequestFeatures, charge: &mut Charge) -> u32 {
        let loads = features.policy.loads.iter().zip(&mut charge.tokens);
        for (spec, tokens) in loads.filter(|(spec, _)| spec.output.is_none()) {
            self.account(spec, &charge.flow).tokens -= mem::take(tokens);
        }
        self.end_backlog(charge);
        mem::take(&mut charge.backlog_tokens)
    }

    pub fn remove(&mut self, features: &RequestFeatures, charge: &Charge, now: Instant) {
        self.end_backlog(charge);
        if let Some(rank) = charge.rank.map(|rank| &mut self.ranks[rank]) {
            (rank.requests, rank.last_ended_at) = (rank.requests - 1, Some(now));
        }
        self.context_tokens -= u64::from(features.prompt_tokens);
        for (spec, tokens) in features.policy.loads.iter().zip(&charge.tokens) {
            let account = self.account(spec, &charge.flow);
            account.requests -= 1;
            account.tokens -= tokens;
        }
        self.accounts.retain(|account| account.requests > 0);
    }

    fn end_backlog(&mut self, charge: &Charge) {
        if let Some(rank) = charge.rank {
            self.backlog_tokens -= u64::from(charge.backlog_tokens);
            self.ranks[rank].backlog_tokens -= u64::from(charge.backlog_tokens);
        }
    }

    fn account(&mut self, spec: &LoadSpec, flow: &Option<Flow>) -> &mut Account {
        let found = self.accounts.iter().position(|a| a.producer == spec.name && a.flow == *flow);
        let position = found.unwrap_or_else(|| {
            let (producer, flow) = (Arc::clone(&spec.name), flow.clone());
            self.accounts.push(Account { producer, flow, requests: 0, tokens: 0 });
            self.accounts.len() - 1
        });
        &mut self.accounts[position]
    }
}
