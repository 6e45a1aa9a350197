//! Reads each of the data-parallel ranks behind one port by itself.

use super::family::Families;
use crate::core::pool::{Rank, Reading};

const MAX_RANKS: usize = 256;

pub(super) struct Ranking {
    /// The label that tells the ranks' series apart.
    pub label: &'static str,
    /// Whether a request names a rank by its place behind the port, and not by its label.
    pub counts_from_port: bool,
}

impl Ranking {
    pub fn read(
        &self,
        page: &Families,
        read: fn(&Families) -> Reading,
        whole: &Reading,
    ) -> Vec<Rank> {
        let pages = page.split_by(self.label, MAX_RANKS);
        let first = pages.keys().next().copied().filter(|_| self.counts_from_port).unwrap_or(0);
        let rank = |(&global_id, page): (&u16, &Families)| Rank {
            id: global_id - first,
            global_id,
            reading: Reading { lora: None, ..read(page) },
        };
        let mut ranks: Vec<_> = pages.iter().map(rank).collect();
        // An engine of an older vLLM gives the blocks of all as its own.
        let capacities = ranks.iter().filter_map(|rank| rank.reading.capacity_tokens);
        if capacities.reduce(u64::saturating_add) != whole.capacity_tokens {
            let share = whole.capacity_tokens.and_then(|all| all.checked_div(ranks.len() as u64));
            for rank in &mut ranks {
                rank.reading.capacity_tokens = share.filter(|&tokens| tokens > 0);
            }
        }
        ranks
    }
}
