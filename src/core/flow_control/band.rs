//! A priority band: the queued requests of one priority, grouped by tenant.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound::{Excluded, Unbounded},
    sync::Arc,
    time::Instant,
};

use super::{BandRules, Fairness, Item, Load, Ordering, Programs, ServiceRule};

/// A request's sort key, lowest first: whether it lacks a deadline, the deadline, arrival number.
type Rank = (bool, Option<Instant>, u64);

#[derive(Debug, Default)]
struct TenantQueue {
    ranks: BTreeSet<Rank>,
    load: Load,
}

#[derive(Debug)]
pub struct Band<T> {
    pub load: Load,
    rules: BandRules,
    /// The queued requests, by arrival number.
    items: BTreeMap<u64, (Rank, Item<T>)>,
    /// The queues of the tenants that have requests waiting.
    queues: BTreeMap<Arc<str>, TenantQueue>,
    last_served: Arc<str>,
}

impl<T> Band<T> {
    pub fn new(rules: BandRules) -> Self {
        let (items, queues, load, last_served) = Default::default();
        Self { load, rules, items, queues, last_served }
    }

    pub fn set_rules(&mut self, rules: BandRules) {
        let old = std::mem::replace(self, Self::new(rules));
        old.items.into_iter().for_each(|(number, (_, item))| self.push(number, item));
        self.last_served = old.last_served;
    }

    pub fn load_of(&self, tenant: &str) -> Load {
        self.queues.get(tenant).map(|queue| queue.load).unwrap_or_default()
    }

    /// The queued requests with their arrival numbers, oldest first.
    pub fn items(&self) -> impl Iterator<Item = (u64, &Item<T>)> {
        self.items.iter().map(|(&number, (_, item))| (number, item))
    }

    pub fn push(&mut self, number: u64, item: Item<T>) {
        let BandRules { ordering, ttl, .. } = self.rules;
        let deadline = match ordering {
            Ordering::Arrival => None,
            Ordering::Expiry => {
                let limits = (!ttl.is_zero()).then_some(ttl).into_iter().chain(item.ttl);
                limits.min().map(|ttl| item.enqueued_at + ttl)
            }
            Ordering::SloDeadline => item.due_at,
        };
        let rank = (deadline.is_none(), deadline, number);
        let queue = self.queues.entry(Arc::clone(&item.flow.fairness_id)).or_default();
        queue.ranks.insert(rank);
        queue.load.add(item.bytes);
        self.load.add(item.bytes);
        self.items.insert(number, (rank, item));
    }

    pub fn remove(&mut self, number: u64) -> Option<Item<T>> {
        let (rank, item) = self.items.remove(&number)?;
        let queue = self.queues.get_mut(&item.flow.fairness_id)?;
        queue.ranks.remove(&rank);
        queue.load.remove(item.bytes);
        if queue.ranks.is_empty() {
            self.queues.remove(&item.flow.fairness_id);
        }
        self.load.remove(item.bytes);
        Some(item)
    }

    /// Chooses the next request by the fairness policy, and returns its arrival number.
    pub fn take_turn(&mut self, programs: &Programs, now: Instant) -> Option<u64> {
        let (tenant, queue) = match self.rules.fairness {
            Fairness::Global => self.queues.iter().min_by_key(|(_, queue)| queue.ranks.first()),
            Fairness::RoundRobin => {
                let mut later =
                    self.queues.range::<str, _>((Excluded(&*self.last_served), Unbounded));
                later.next().or(self.queues.first_key_value())
            }
            Fairness::ProgramAware(rule) => self.least_served(rule, programs, now),
        }?;
        let number = queue.ranks.first()?.2;
        self.last_served = Arc::clone(tenant);
        Some(number)
    }

    /// The tenant that scores best on low service and long wait, each scaled to its range.
    fn least_served(
        &self,
        rule: ServiceRule,
        programs: &Programs,
        now: Instant,
    ) -> Option<(&Arc<str>, &TenantQueue)> {
        let terms = |(tenant, queue): (&Arc<str>, &TenantQueue)| {
            let head = queue.ranks.first().and_then(|rank| self.items.get(&rank.2));
            let wait = head.map_or(0.0, |(_, item)| (now - item.enqueued_at).as_secs_f64());
            [-programs.service_of(tenant, now), wait]
        };
        let all_terms: Vec<_> = self.queues.iter().map(terms).collect();
        let scales = [(0, rule.service_weight), (1, rule.wait_weight)].map(|(term, weight)| {
            let values = all_terms.iter().map(|terms| terms[term]);
            let range = values.clone().fold(f64::MIN, f64::max) - values.fold(f64::MAX, f64::min);
            if range > 0.0 { weight / range } else { 0.0 }
        });
        let score = |terms: &[f64; 2]| terms[0] * scales[0] + terms[1] * scales[1];
        let best =
            self.queues.iter().zip(&all_terms).max_by(|a, b| score(a.1).total_cmp(&score(b.1)));
        best.map(|(queue, _)| queue)
    }
}
