//! `burst-prefix-cache-producer`: places the prompts that arrive within one window together, so
//! that each shared prefix is computed once and the load is even.

use std::{cmp::Reverse, collections::BTreeSet, time::Duration};

use foldhash::HashMap;

#[derive(Clone, Debug, PartialEq)]
pub struct BurstSpec {
    pub window: Duration,
    pub max_requests: usize,
    /// The most requests with one prompt that an endpoint gets while another has fewer.
    pub max_per_endpoint: usize,
    /// The shared blocks that draw different prompts together. With `None`, only equal ones are.
    pub min_shared_blocks: Option<usize>,
    /// Whether load is in blocks to compute, and not in requests.
    pub balances_blocks: bool,
}

/// The requests that have one prompt, by their positions in the burst.
struct Group<'p> {
    prompt: &'p [u64],
    members: Vec<usize>,
}

#[derive(Clone, Default)]
struct Share<'p> {
    load: usize,
    prompts: BTreeSet<&'p [u64]>,
}

impl Share<'_> {
    /// In sorted order, a prompt shares most with one of its two neighbours.
    fn shared_blocks(&self, prompt: &[u64]) -> usize {
        use std::ops::Bound::{Excluded, Included, Unbounded};
        let before = self.prompts.range::<[u64], _>((Unbounded, Excluded(prompt))).next_back();
        let after = self.prompts.range::<[u64], _>((Included(prompt), Unbounded)).next();
        let shared = |other: &&[u64]| other.iter().zip(prompt).take_while(|(a, b)| a == b).count();
        before.into_iter().chain(after).map(shared).max().unwrap_or(0)
    }
}

impl BurstSpec {
    /// Gives each prompt, which has at least one block, a position among `endpoints`. One that
    /// shares nothing gets none. Of endpoints that are equally good, the first is taken.
    pub fn place(
        &self,
        prompts: &[&[u64]],
        endpoints: usize,
        may_serve: impl Fn(usize, usize) -> bool,
    ) -> Vec<Option<usize>> {
        let groups = self.groups_of(prompts);
        let size = |g: &Group| if self.balances_blocks { g.prompt.len() } else { g.members.len() };
        let fair_share = groups.iter().map(size).sum::<usize>().div_ceil(endpoints.max(1));
        let mut shares = vec![Share::default(); endpoints];
        let mut places = vec![None; prompts.len()];
        for Group { prompt, members } in &groups {
            let needs_matches = self.min_shared_blocks.is_some() || self.balances_blocks;
            let shared =
                |share: &Share| if needs_matches { share.shared_blocks(prompt) } else { 0 };
            let shared = Vec::from_iter(shares.iter().map(shared));
            let able = Vec::from_iter((0..endpoints).filter(|&at| may_serve(members[0], at)));
            let is_akin = |&at: &usize| {
                self.min_shared_blocks.is_some_and(|least| shared[at] >= least)
                    && shares[at].load < fair_share
            };
            let akin = able.iter().copied().filter(is_akin);
            let mut preferred = akin.min_by_key(|&at| (Reverse(shared[at]), shares[at].load));

            let (mut taken, mut rest) = (vec![0; endpoints], &members[..]);
            while !rest.is_empty() {
                let rank = |&at: &usize| (taken[at] >= self.max_per_endpoint, shares[at].load);
                let least_loaded = || able.iter().copied().min_by_key(rank);
                let Some(at) = preferred.take().or_else(least_loaded) else { break };
                let count = self.max_per_endpoint.saturating_sub(taken[at]).clamp(1, rest.len());
                rest[..count].iter().for_each(|&member| places[member] = Some(at));
                shares[at].load += match self.balances_blocks {
                    false => count,
                    true if taken[at] == 0 => prompt.len() - shared[at],
                    true => 0,
                };
                shares[at].prompts.extend(needs_matches.then_some(*prompt));
                (taken[at], rest) = (taken[at] + count, &rest[count..]);
            }
        }
        places
    }

    /// The groups to place: those of several requests before those of one, and long before short.
    fn groups_of<'p>(&self, prompts: &[&'p [u64]]) -> Vec<Group<'p>> {
        // Hashes are chained, so one stands for all before it.
        let opening = |prompt: &[u64]| prompt.get(self.min_shared_blocks? - 1).copied();
        let (mut positions, mut openings) = (HashMap::default(), HashMap::<_, usize>::default());
        let mut groups = Vec::new();
        for (member, &prompt) in prompts.iter().enumerate() {
            let position = *positions.entry(prompt.last()).or_insert_with(|| {
                groups.push(Group { prompt, members: Vec::new() });
                groups.len() - 1
            });
            groups[position].members.push(member);
            opening(prompt).into_iter().for_each(|hash| *openings.entry(hash).or_default() += 1);
        }
        let has_kin = |prompt| opening(prompt).is_some_and(|hash| openings[&hash] > 1);
        groups.retain(|group| group.members.len() > 1 || has_kin(group.prompt));
        groups.sort_by_key(|group| (group.members.len() == 1, Reverse(group.prompt.len())));
        groups
    }
}

#[cfg(test)]
mod tests {
    use twox_hash::XxHash3_64;

    use crate::testing::policy;

    /// Each word is a prompt, and each letter a block. The result has a digit or `-` for each.
    fn places(parameters: &str, prompts: &str, may_serve: fn(usize, usize) -> bool) -> String {
        let name = "burst-prefix-cache-producer";
        let policy = policy(&format!(
            "plugins: [{{type: {name}, parameters: {{{parameters}}}}}, \
             {{type: prefix-cache-scorer, parameters: {{prefixMatchInfoProducerName: {name}}}}}]"
        ));
        let chain = |word: &str| {
            Vec::from_iter((1..=word.len()).map(|end| XxHash3_64::oneshot(&word.as_bytes()[..end])))
        };
        let chains = Vec::from_iter(prompts.split(' ').map(chain));
        let prompts = Vec::from_iter(chains.iter().map(Vec::as_slice));
        let places = policy.indexes[0].burst.as_ref().unwrap().place(&prompts, 3, may_serve);
        places.iter().map(|place| place.map_or("-".into(), |at| at.to_string())).collect()
    }

    #[test]
    fn worked_examples() {
        for (parameters, prompts, expected) in [
            ("", "a bb c a bb a dd dd e e", "20-2021100"),
            ("", "ab ac", "--"),
            ("maxPerReplica: 2", "a a a a a a a a", "00112201"),
            ("minColocateBlocks: 2", "abc xyz abd xyw pq pqr a", "010122-"),
            // No endpoint gets more than its share for the sake of a common opening.
            ("minColocateBlocks: 1", "ab ac ad ae af ag", "001122"),
            ("", "aaaaaa aaaaaa b b c c d d", "00112200"),
            ("balanceBy: tokens", "aaaaaa aaaaaa b b c c d d", "00112211"),
        ] {
            assert_eq!(places(parameters, prompts, |_, _| true), expected, "{parameters}");
        }
    }

    #[test]
    fn a_group_goes_only_where_it_may_be_served() {
        assert_eq!(places("", "a a b b", |request, at| request < 2 && at == 2), "22--");
    }
}
