//! Deals requests among the data-parallel ranks behind one port, as vLLM 0.32 does.

use super::Stats;

#[derive(Debug, Default)]
pub struct Dealer {
    /// The rank that wins a tie. It rotates, so that an idle server goes round robin.
    first: usize,
}

impl Dealer {
    /// The rank for a request that names none: the least loaded.
    pub fn deal(&mut self, ranks: &[Stats]) -> usize {
        let load = |&rank: &usize| {
            let Stats { waiting, running, kv_usage, .. } = ranks[rank];
            (waiting + running) as f64 + waiting as f64 * 6.0 * (kv_usage - 0.5).max(0.0)
        };
        let order = (self.first..ranks.len()).chain(0..self.first);
        self.first = (self.first + 1) % ranks.len();
        order.min_by(|a, b| load(a).total_cmp(&load(b))).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_rotate_and_a_queue_on_a_full_cache_counts_for_more() {
        let rank =
            |waiting, running, kv_usage| Stats { waiting, running, kv_usage, ..<_>::default() };
        let mut dealer = Dealer::default();
        assert_eq!([(); 4].map(|()| dealer.deal(&[Stats::default(); 3])), [0, 1, 2, 0]);
        assert_eq!(dealer.deal(&[rank(1, 1, 0.5), rank(0, 4, 0.9), rank(0, 3, 0.1)]), 0);
        assert_eq!(dealer.deal(&[rank(1, 1, 1.0), rank(0, 4, 0.9), rank(0, 6, 0.1)]), 1);
    }
}
