//! A priority band: the queued requests of one priority, grouped by tenant.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    ops::Bound::{Excluded, Unbounded},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    BandRules, Fairness, FullReaches, Gated, Item, Load, Ordering, Programs, Reach, Strategy, Wait,
};

/// A request's sort key, lowest first: whether it lacks a deadline, that or its arrival, its number.
type Rank = (bool, Instant, u64);

#[derive(Debug, Default)]
struct TenantQueue {
    /// Its requests, by the reach that each had when it was last turned down.
    ranks: BTreeMap<Option<Reach>, BTreeSet<Rank>>,
    load: Load,
}

impl TenantQueue {
    /// Its first request that may have room.
    fn head(&self, full: &FullReaches) -> Option<Rank> {
        let open = self.ranks.iter().filter(|(reach, _)| !full.has(**reach));
        open.filter_map(|(_, ranks)| ranks.first().copied()).min()
    }

    fn insert(&mut self, reach: Option<Reach>, rank: Rank) {
        self.ranks.entry(reach).or_default().insert(rank);
    }

    fn remove(&mut self, reach: Option<Reach>, rank: Rank) {
        if let Entry::Occupied(mut ranks) = self.ranks.entry(reach) {
            ranks.get_mut().remove(&rank);
            if ranks.get().is_empty() {
                ranks.remove();
            }
        }
    }
}

#[derive(Debug)]
struct Queued<T> {
    rank: Rank,
    reach: Option<Reach>,
    /// Set if it was last turned down by a session gate.
    gated: Option<Gated>,
    item: Item<T>,
}

#[derive(Debug)]
pub struct Band<T> {
    pub load: Load,
    rules: BandRules,
    /// The queued requests, by arrival number.
    items: BTreeMap<u64, Queued<T>>,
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
        old.items.into_iter().for_each(|(number, queued)| self.push(number, queued.item));
        self.last_served = old.last_served;
    }

    pub fn load_of(&self, tenant: &str) -> Load {
        self.queues.get(tenant).map(|queue| queue.load).unwrap_or_default()
    }

    /// The queued requests with their arrival numbers, oldest first.
    pub fn items(&self) -> impl Iterator<Item = (u64, &Item<T>)> {
        self.items.iter().map(|(&number, queued)| (number, &queued.item))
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
        // A retry of a held request keeps its place.
        let since = item.hold.map_or(item.enqueued_at, |hold| hold.since);
        let rank = (deadline.is_none(), deadline.unwrap_or(since), number);
        let queue = self.queues.entry(Arc::clone(&item.flow.fairness_id)).or_default();
        queue.insert(None, rank);
        queue.load.add(item.bytes);
        self.load.add(item.bytes);
        self.items.insert(number, Queued { rank, reach: None, gated: None, item });
    }

    pub fn remove(&mut self, number: u64) -> Option<Item<T>> {
        let Queued { rank, reach, item, .. } = self.items.remove(&number)?;
        let queue = self.queues.get_mut(&item.flow.fairness_id)?;
        queue.remove(reach, rank);
        queue.load.remove(item.bytes);
        if queue.ranks.is_empty() {
            self.queues.remove(&item.flow.fairness_id);
        }
        self.load.remove(item.bytes);
        Some(item)
    }

    pub fn item(&self, number: u64) -> Option<&Item<T>> {
        self.items.get(&number).map(|queued| &queued.item)
    }

    pub fn item_mut(&mut self, number: u64) -> Option<&mut Item<T>> {
        self.items.get_mut(&number).map(|queued| &mut queued.item)
    }

    pub fn set_reach(&mut self, number: u64, reach: Option<Reach>) {
        if let Some(queued) = self.items.get_mut(&number)
            && let Some(queue) = self.queues.get_mut(&queued.item.flow.fairness_id)
        {
            queue.remove(std::mem::replace(&mut queued.reach, reach), queued.rank);
            queue.insert(reach, queued.rank);
        }
    }

    pub fn note_wait(&mut self, number: u64, wait: Wait) {
        if let Some(queued) = self.items.get_mut(&number) {
            queued.gated = if let Wait::Gated(gated) = wait { Some(gated) } else { None };
        }
    }

    /// The arrival number of the next request by the fairness policy, of those that may have room.
    pub fn next_turn(&self, full: &FullReaches, programs: &Programs, now: Instant) -> Option<u64> {
        let head = |(_, queue): (_, &TenantQueue)| queue.head(full);
        let (.., number) = match self.rules.fairness {
            Fairness::Global => self.queues.iter().filter_map(head).min(),
            Fairness::RoundRobin => {
                let later = self.queues.range::<str, _>((Excluded(&*self.last_served), Unbounded));
                later.chain(&self.queues).find_map(head)
            }
            Fairness::ProgramAware(rule) => match rule.strategy {
                Strategy::LeastService { service_weight, wait_weight } => {
                    self.least_served([service_weight, wait_weight], full, programs, now)
                }
                Strategy::MostTurns { turns_per_second, inactivity } => {
                    self.deepest(turns_per_second, inactivity, full, programs, now)
                }
            },
            Fairness::Sessions => self.queues.iter().filter_map(head).min_by_key(|&rank| {
                // Those that need no room go first: the admitted, and those whose wait is over.
                let gated = self.items.get(&rank.2).and_then(|queued| queued.gated);
                let gated = gated.filter(|gated| gated.until.is_none_or(|until| now < until));
                (gated.map(|gated| (gated.is_new, gated.tokens)), rank)
            }),
        }?;
        Some(number)
    }

    pub fn note_turn(&mut self, number: u64) {
        if let Some(queued) = self.items.get(&number) {
            self.last_served = Arc::clone(&queued.item.flow.fairness_id);
        }
    }

    /// The head of the tenant with the most turns, where its wait counts as turns too.
    fn deepest(
        &self,
        turns_per_second: f64,
        inactivity: Duration,
        full: &FullReaches,
        programs: &Programs,
        now: Instant,
    ) -> Option<Rank> {
        let scored = self.queues.iter().filter_map(|(tenant, queue)| {
            let head = queue.head(full)?;
            let arrived_at = self.items.get(&head.2)?.item.enqueued_at;
            let turns = f64::from(programs.turns_of(tenant, inactivity, arrived_at));
            Some((turns + turns_per_second * (now - arrived_at).as_secs_f64(), head))
        });
        let best =
            scored.max_by(|(a, first), (b, second)| a.total_cmp(b).then(second.2.cmp(&first.2)));
        best.map(|(_, head)| head)
    }

    /// The head of the tenant that scores best on low service and long wait, each scaled to its range.
    fn least_served(
        &self,
        weights: [f64; 2],
        full: &FullReaches,
        programs: &Programs,
        now: Instant,
    ) -> Option<Rank> {
        let terms = |(tenant, queue): (&Arc<str>, &TenantQueue)| {
            let head = queue.head(full)?;
            let wait = now - self.items.get(&head.2)?.item.enqueued_at;
            Some((head, [-programs.service_of(tenant, now), wait.as_secs_f64()]))
        };
        let (heads, all_terms): (Vec<_>, Vec<_>) = self.queues.iter().filter_map(terms).unzip();
        let scales = [0, 1].map(|term| {
            let values = all_terms.iter().map(|terms| terms[term]);
            let range = values.clone().fold(f64::MIN, f64::max) - values.fold(f64::MAX, f64::min);
            if range > 0.0 { weights[term] / range } else { 0.0 }
        });
        let score = |terms: &[f64; 2]| terms[0] * scales[0] + terms[1] * scales[1];
        let best =
            heads.into_iter().zip(&all_terms).max_by(|a, b| score(a.1).total_cmp(&score(b.1)));
        best.map(|(head, _)| head)
    }
}
