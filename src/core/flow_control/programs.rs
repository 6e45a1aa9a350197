//! The tokens and turns recently served to each tenant (a "program"), for program-aware fairness.

use std::{
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant},
};

use lru::LruCache;

use super::{ServiceRule, Strategy};

/// Clients choose the ids, so only this many are remembered.
const MAX_PROGRAMS: NonZeroUsize = NonZeroUsize::new(20_000).unwrap();
const OUTPUT_TOKEN_WEIGHT: f64 = 2.0;

#[derive(Debug)]
struct Program {
    rule: ServiceRule,
    service: f64,
    served_at: Instant,
    waited: Duration,
    requests: u32,
    in_flight: u32,
}

impl Program {
    fn service(&self, now: Instant) -> f64 {
        let halvings = (now - self.served_at).div_duration_f64(self.rule.half_life);
        if self.rule.half_life.is_zero() { self.service } else { self.service * (-halvings).exp2() }
    }

    fn is_remembered(&self, now: Instant) -> bool {
        self.in_flight > 0 || self.rule.memory.is_zero() || now - self.served_at <= self.rule.memory
    }

    fn charge(&mut self, tokens: f64, now: Instant) {
        (self.service, self.served_at) = (self.service(now) + tokens, now.max(self.served_at));
    }
}

pub struct ProgramReport {
    pub id: Arc<str>,
    /// `None` under a strategy that does not go by service.
    pub service_tokens: Option<f64>,
    pub mean_wait: Duration,
}

#[derive(Debug)]
pub struct Programs(LruCache<Arc<str>, Program>);

impl Default for Programs {
    fn default() -> Self {
        Self(LruCache::sparse(MAX_PROGRAMS))
    }
}

impl Programs {
    /// Charges the prompt at dispatch, so that a burst of free capacity is shared among tenants.
    pub fn note_dispatch(
        &mut self,
        id: &Arc<str>,
        rule: ServiceRule,
        prompt_tokens: u32,
        waited: Duration,
        now: Instant,
    ) {
        let fresh = || Program {
            rule,
            service: 0.0,
            served_at: now,
            waited: Duration::ZERO,
            requests: 0,
            in_flight: 0,
        };
        let program = self.0.get_or_insert_mut(Arc::clone(id), fresh);
        if !program.is_remembered(now) {
            *program = fresh();
        }
        program.charge(prompt_tokens.into(), now);
        program.rule = rule;
        program.waited += waited;
        program.requests = program.requests.saturating_add(1);
        program.in_flight += 1;
    }

    pub fn note_end(&mut self, id: &str, output_tokens: u32, now: Instant) {
        if let Some(program) = self.0.get_mut(id) {
            program.charge(OUTPUT_TOKEN_WEIGHT * f64::from(output_tokens), now);
            program.in_flight = program.in_flight.saturating_sub(1);
        }
    }

    /// The requests dispatched for it, or 0 if it was idle for `inactivity` when one `arrived_at`.
    pub(super) fn turns_of(&self, id: &str, inactivity: Duration, arrived_at: Instant) -> u32 {
        let is_active = |p: &&Program| {
            p.is_remembered(arrived_at)
                && (p.in_flight > 0
                    || inactivity.is_zero()
                    || arrived_at - p.served_at <= inactivity)
        };
        self.0.peek(id).filter(is_active).map_or(0, |program| program.requests)
    }

    pub(super) fn service_of(&self, id: &str, now: Instant) -> f64 {
        self.0.peek(id).filter(|p| p.is_remembered(now)).map_or(0.0, |p| p.service(now))
    }

    /// A report for each remembered program, most recently served first.
    pub fn reports(&self, now: Instant) -> impl Iterator<Item = ProgramReport> {
        self.0.iter().filter(move |(_, p)| p.is_remembered(now)).map(move |(id, p)| ProgramReport {
            id: Arc::clone(id),
            service_tokens: matches!(p.rule.strategy, Strategy::LeastService { .. })
                .then(|| p.service(now)),
            mean_wait: p.waited / p.requests,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_programs_are_remembered() {
        let (mut programs, now, never) = (Programs::default(), Instant::now(), Duration::ZERO);
        let strategy = Strategy::LeastService { service_weight: 1.0, wait_weight: 0.0 };
        let rule = ServiceRule { strategy, half_life: never, memory: never };
        for id in 0..=20_000 {
            programs.note_dispatch(&id.to_string().into(), rule, 7, Duration::ZERO, now);
        }
        assert_eq!(["0", "1"].map(|id| programs.service_of(id, now)), [0.0, 7.0]);
    }
}
