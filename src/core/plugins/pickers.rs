//! The pickers. Each orders the candidates by a key of its own, and breaks ties at random.

use super::prelude::*;

#[derive(Debug)]
struct ByKey {
    count: usize,
    /// Turns a score into a sort key. The highest key comes first.
    key: fn(f64, &mut Rng) -> f64,
}

fn build(parameters: &mut Fields, key: fn(f64, &mut Rng) -> f64) -> Arc<dyn Picker> {
    Arc::new(ByKey { count: parameters.positive_or("maxNumOfEndpoints", 1) as usize, key })
}

pub fn build_max_score(parameters: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Picker> {
    build(parameters, |score, _| score)
}

/// Each candidate comes first in proportion to its score. The key is the logarithm of
/// `U^(1/score)`, which itself would round to zero for small scores.
pub fn build_weighted_random(parameters: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Picker> {
    let key = |score, rng: &mut Rng| if score > 0.0 { rng.f64().ln() / score } else { f64::MIN };
    build(parameters, key)
}

pub fn build_random(parameters: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Picker> {
    build(parameters, |_, _| 0.0)
}

impl Observer for ByKey {}

impl Picker for ByKey {
    fn pick<'a>(&self, candidates: &[Candidate<'a>], random: &mut Rng) -> Vec<Candidate<'a>> {
        let keyed = |(position, c): (usize, &Candidate)| {
            ((self.key)(c.score, random), random.u32(..), position)
        };
        let mut order: Vec<_> = candidates.iter().enumerate().map(keyed).collect();
        let best_first =
            |a: &(f64, u32, usize), b: &(f64, u32, usize)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        if self.count < order.len() {
            order.select_nth_unstable_by(self.count - 1, best_first);
            order.truncate(self.count);
        }
        order.sort_unstable_by(best_first);
        order.into_iter().map(|(.., position)| candidates[position]).collect()
    }
}

#[cfg(test)]
mod tests {
    use crate::core::scheduler::test_support::*;
    use crate::testing::target;

    /// The queue scorer gives 0.25, 1, 0 and 1.
    fn fixture(picker: &str) -> Fixture {
        let plugins = format!("{{type: queue-scorer}}, {{{picker}}}");
        Fixture::reading(&plugins, [waiting(3), waiting(0), waiting(4), waiting(0)])
    }

    #[test]
    fn each_picker_has_its_shares() {
        for (picker, expected) in [
            ("max-score-picker", [0, 900, 0, 900]),
            ("weighted-random-picker", [200, 800, 0, 800]),
            ("random-picker", [450; 4]),
        ] {
            let (mut fixture, mut counts) = (fixture(&format!("type: {picker}")), [0_u32; 4]);
            (0..1800).for_each(|_| counts[fixture.serve(prompt(1, 0, 0))] += 1);
            let is_near = |(count, expected): (&u32, u32)| count.abs_diff(expected) <= expected / 5;
            assert!(counts.iter().zip(expected).all(is_near), "{picker}: {counts:?}");
        }
    }

    #[test]
    fn r23_fallbacks_are_distinct_and_best_first() {
        assert!(fixture("type: max-score-picker").send(prompt(1, 0, 0)).fallbacks.is_empty());
        let assignment = fixture("type: max-score-picker, parameters: {maxNumOfEndpoints: 3}")
            .send(prompt(1, 0, 0));
        let other_idle = 4 - index_of(&assignment);
        assert_eq!(assignment.fallbacks, [target(other_idle).address, target(0).address]);
    }
}
