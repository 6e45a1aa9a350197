//! Finds the highest rate at which a policy meets the objective.

use super::{contender::Contender, open_loop::Scenario, run::Run};

/// A policy that fails even here has no capacity.
pub const LOWEST_RATE: f64 = 0.01;
/// A run that is too short to overload the fleet passes at any rate.
pub const HIGHEST_RATE: f64 = 1e5;
const FIRST_RATE_PER_POD: f64 = 4.0;
const PRECISION: f64 = 1.02;

pub fn find(scenario: &Scenario, contender: &Contender, seed: u64) -> f64 {
    let first = FIRST_RATE_PER_POD * scenario.fleet.pods() as f64;
    let run = || Run::new(scenario.fleet, contender, seed);
    search(first, |rate| scenario.meets_objective(run(), rate, seed))
}

fn search(first: f64, passes: impl Fn(f64) -> bool) -> f64 {
    let (mut good, mut bad) = (0.0, f64::INFINITY);
    while bad > good * PRECISION && bad > LOWEST_RATE && good < HIGHEST_RATE {
        let rate = match (good > 0.0, bad.is_finite()) {
            (false, false) => first,
            (false, true) => bad / 2.0,
            (true, false) => (good * 2.0).min(HIGHEST_RATE),
            (true, true) => (good * bad).sqrt(),
        };
        if passes(rate) { good = rate } else { bad = rate }
    }
    good
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_ends_within_two_percent_below_the_limit_or_at_a_bound() {
        for limit in [0.3, 32.0, 999.0] {
            assert!((limit / 1.02..=limit).contains(&search(32.0, |rate| rate <= limit)));
        }
        assert_eq!([false, true].map(|passes| search(32.0, |_| passes)), [0.0, HIGHEST_RATE]);
    }
}
