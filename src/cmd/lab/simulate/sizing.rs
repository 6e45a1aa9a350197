//! Finds the fewest pods with which a policy meets the objective.

use std::fmt;

use rayon::prelude::*;
use serde::Serialize;

use super::{
    contender::Contender,
    fleet::{FleetFlags, MAX_PODS},
    run::Run,
};

#[derive(Debug, Serialize)]
pub struct Row {
    /// The traffic, with its rate or its number of sessions.
    workload: String,
    policy: String,
    /// The most of `pods_by_seed`. `None` if no fleet meets the objective.
    pub pods: Option<u16>,
    pods_by_seed: Vec<Option<u16>>,
}

#[derive(Debug, Serialize)]
pub struct Report {
    simulated: bool,
    pub results: Vec<Row>,
}

/// Some traffic to find a fleet for.
pub struct Demand<'a> {
    pub name: String,
    pub fleet: FleetFlags,
    /// More pods than this cannot help.
    pub most_pods: usize,
    /// Takes a fresh run and its seed.
    pub is_met: Box<dyn Fn(Run, u64) -> bool + Sync + 'a>,
}

impl Demand<'_> {
    pub fn size_for(&self, contender: &Contender, seeds: &[u64]) -> Row {
        let most = self.most_pods.min(MAX_PODS.into()) as u16;
        let of_seed = |&seed: &u64| {
            let run = |pods| Run::new(self.fleet.resized(pods), contender, seed);
            fewest(most, |pods| (self.is_met)(run(pods), seed))
        };
        let pods_by_seed: Vec<_> = seeds.par_iter().map(of_seed).collect();
        Row {
            workload: self.name.clone(),
            policy: contender.name.clone(),
            pods: pods_by_seed.iter().try_fold(0, |most, &pods| Some(pods?.max(most))),
            pods_by_seed,
        }
    }
}

fn fewest(most: u16, suffice: impl Fn(u16) -> bool) -> Option<u16> {
    let (mut too_few, mut enough) = (0, 1);
    while !suffice(enough) {
        if enough >= most {
            return None;
        }
        (too_few, enough) = (enough, most.min(enough * 2));
    }
    let between: Vec<_> = (too_few + 1..enough).collect();
    Some(too_few + 1 + between.partition_point(|&pods| !suffice(pods)) as u16)
}

impl Report {
    pub fn new(results: Vec<Row>) -> Self {
        Self { simulated: true, results }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let width = self.results.iter().map(|row| row.policy.chars().count()).max().unwrap_or(0);
        writeln!(f, "Simulated. The fewest pods with which 90% of the requests meet the SLO.")?;
        for rows in self.results.chunk_by(|a, b| a.workload == b.workload) {
            writeln!(f, "\n{}", rows[0].workload)?;
            for Row { policy, pods, .. } in rows {
                let none = "no number is enough: loosen the SLO, or raise --speed or --kv-tokens";
                writeln!(
                    f,
                    "  {policy:width$}  {}",
                    pods.map_or(none.into(), |n| format!("{n:>4}"))
                )?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_finds_the_fewest_up_to_its_bound() {
        for needed in 1..=25 {
            assert_eq!(fewest(21, |pods| pods >= needed), (needed <= 21).then_some(needed));
        }
    }
}
