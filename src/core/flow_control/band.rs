//! The requests of one priority.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound::{Excluded, Unbounded},
    sync::Arc,
    time::Instant,
};

use super::{BandRules, Fairness, Item, Load, Ordering, Programs, ServiceRule};

/// The lowest goes first: those with a deadline, by that, and then by number.
type Rank = (bool, Option<Instant>, u64);

#[derive(Debug, Default)]
struct Line {
    ranks: BTreeSet<Rank>,
    load: Load,
}

#[derive(Debug)]
pub struct Band<T> {
    pub load: Load,
    rules: BandRules,
    /// By number, which is the order of arrival.
    items: BTreeMap<u64, (Rank, Item<T>)>,
    /// Only those with requests.
    lines: BTreeMap<Arc<str>, Line>,
    last_served: Arc<str>,
}

impl<T> Band<T> {
    pub fn new(rules: BandRules) -> Self {
        let (items, lines, load, last_served) = Default::default();
        Self { load, rules, items, lines, last_served }
    }

    pub fn set_rules(&mut self, rules: BandRules) {
        let old = std::mem::replace(self, Self::new(rules));
        old.items.into_iter().for_each(|(number, (_, item))| self.push(number, item));
        self.last_served = old.last_served;
    }

    pub fn load_of(&self, tenant: &str) -> Load {
        self.lines.get(tenant).map(|line| line.load).unwrap_or_default()
    }

    /// Each with its number, oldest first.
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
        let line = self.lines.entry(Arc::clone(&item.flow.fairness_id)).or_default();
        line.ranks.insert(rank);
        line.load.add(item.bytes);
        self.load.add(item.bytes);
        self.items.insert(number, (rank, item));
    }

    pub fn remove(&mut self, number: u64) -> Option<Item<T>> {
        let (rank, item) = self.items.remove(&number)?;
        let line = self.lines.get_mut(&item.flow.fairness_id)?;
        line.ranks.remove(&rank);
        line.load.remove(item.bytes);
        if line.ranks.is_empty() {
            self.lines.remove(&item.flow.fairness_id);
        }
        self.load.remove(item.bytes);
        Some(item)
    }

    /// The number of the request whose turn it is.
    pub fn take_turn(&mut self, programs: &Programs, now: Instant) -> Option<u64> {
        let (tenant, line) = match self.rules.fairness {
            Fairness::Global => self.lines.iter().min_by_key(|(_, line)| line.ranks.first()),
            Fairness::RoundRobin => {
                let mut later =
                    self.lines.range::<str, _>((Excluded(&*self.last_served), Unbounded));
                later.next().or(self.lines.first_key_value())
            }
            Fairness::ProgramAware(rule) => self.least_served(rule, programs, now),
        }?;
        let number = line.ranks.first()?.2;
        self.last_served = Arc::clone(tenant);
        Some(number)
    }

    /// Little service and a long wait both count, each scaled to its range among the tenants.
    fn least_served(
        &self,
        rule: ServiceRule,
        programs: &Programs,
        now: Instant,
    ) -> Option<(&Arc<str>, &Line)> {
        let claim = |(tenant, line): (&Arc<str>, &Line)| {
            let head = line.ranks.first().and_then(|rank| self.items.get(&rank.2));
            let wait = head.map_or(0.0, |(_, item)| (now - item.enqueued_at).as_secs_f64());
            [-programs.service_of(tenant, now), wait]
        };
        let claims: Vec<_> = self.lines.iter().map(claim).collect();
        let scales = [(0, rule.service_weight), (1, rule.wait_weight)].map(|(term, weight)| {
            let values = claims.iter().map(|claim| claim[term]);
            let range = values.clone().fold(f64::MIN, f64::max) - values.fold(f64::MAX, f64::min);
            if range > 0.0 { weight / range } else { 0.0 }
        });
        let score = |claim: &[f64; 2]| claim[0] * scales[0] + claim[1] * scales[1];
        let best = self.lines.iter().zip(&claims).max_by(|a, b| score(a.1).total_cmp(&score(b.1)));
        best.map(|(line, _)| line)
    }
}
