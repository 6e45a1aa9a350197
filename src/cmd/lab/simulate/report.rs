//! The results of a comparison, as a table or as JSON.

use std::fmt;

use serde::Serialize;

use super::{capacity::HIGHEST_RATE, open_loop::Results};
use crate::cmd::lab::spread::Spread;
use crate::core::latency::Measure;

#[derive(Debug, Serialize)]
pub struct Row {
    workload: String,
    policy: String,
    /// In requests a second: the mean of `capacities`, which has one for each seed.
    pub capacity: Option<f64>,
    capacities: Vec<f64>,
    /// The request rate at which the fields below were measured.
    rate: f64,
    pub within_slo: f64,
    pub refused: usize,
    first_token_ms: Option<Spread>,
    pub hit_rate: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub median_prediction_error: Option<PredictionError>,
}

/// As shares of the times that the picker then observed.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct PredictionError {
    pub first_token: Option<f64>,
    pub per_token: Option<f64>,
    pub whole_reply: Option<f64>,
}

impl PredictionError {
    fn median_of(runs: &[Results]) -> Option<Self> {
        let [first_token, per_token, whole_reply] = Measure::ALL.map(|measure| {
            let timings = runs.iter().flat_map(|run| &run.timings);
            let mut errors: Vec<_> = timings.filter_map(|timing| timing.error(measure)).collect();
            errors.sort_by(f64::total_cmp);
            errors.get(errors.len() / 2).copied()
        });
        whole_reply.map(|_| Self { first_token, per_token, whole_reply })
    }
}

impl fmt::Display for PredictionError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let all = [
            ("first token", self.first_token),
            ("per token", self.per_token),
            ("whole reply", self.whole_reply),
        ];
        let seen = all.iter().filter_map(|&(name, e)| Some(format!("{name} {:.1}%", e? * 100.0)));
        write!(f, "{}", Vec::from_iter(seen).join(", "))
    }
}

/// usher's capacity over another policy's.
#[derive(Debug, Serialize)]
struct Gain {
    policy: String,
    geometric_mean: f64,
    least: f64,
}

#[derive(Debug, Serialize)]
pub struct Report {
    simulated: bool,
    pub results: Vec<Row>,
    gains: Vec<Gain>,
}

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

impl Row {
    pub fn new(
        workload: &str,
        policy: &str,
        capacities: Vec<f64>,
        rate: f64,
        runs: &[Results],
    ) -> Self {
        let total = |of: fn(&Results) -> u64| runs.iter().map(of).sum::<u64>();
        let share = |part, whole: u64| part as f64 / whole.max(1) as f64;
        Self {
            workload: workload.into(),
            policy: policy.into(),
            capacity: (!capacities.is_empty()).then(|| mean(&capacities)),
            capacities,
            rate,
            within_slo: 1.0 - share(total(|r| r.missed as u64), total(|r| r.judged as u64)),
            refused: runs.iter().map(|run| run.refused).sum(),
            first_token_ms: Spread::of(runs.iter().flat_map(|run| &run.first_tokens).copied()),
            hit_rate: share(total(|run| run.cached_tokens), total(|run| run.prompt_tokens)),
            median_prediction_error: PredictionError::median_of(runs),
        }
    }

    /// The capacity, or `None` if the search ended at one of its bounds.
    fn comparable_capacity(&self) -> Option<f64> {
        let is_found = |capacity: &f64| *capacity > 0.0 && *capacity < HIGHEST_RATE;
        self.capacity.filter(|_| self.capacities.iter().all(is_found))
    }
}

impl Report {
    /// Each workload's rows have the same policies in the same order, with usher's first.
    pub fn new(by_workload: Vec<Vec<Row>>) -> Self {
        let gain_over = |other: usize| {
            let ratio = |rows: &Vec<Row>| {
                Some(rows[0].comparable_capacity()? / rows[other].comparable_capacity()?)
            };
            let ratios: Vec<_> = by_workload.iter().map(ratio).collect::<Option<_>>()?;
            Some(Gain {
                policy: by_workload[0][other].policy.clone(),
                geometric_mean: mean(&Vec::from_iter(ratios.iter().map(|r| r.ln()))).exp(),
                least: ratios.into_iter().fold(f64::INFINITY, f64::min),
            })
        };
        let gains = (1..by_workload[0].len()).filter_map(gain_over).collect();
        Self { simulated: true, results: by_workload.into_iter().flatten().collect(), gains }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let width = self.results.iter().map(|row| row.policy.chars().count()).max().unwrap_or(0);
        let width = width.max("policy".len());
        let definition = "Capacity is the most requests a second of which 90% meet the SLO.";
        writeln!(f, "Simulated. {definition}")?;
        for rows in self.results.chunk_by(|a, b| a.workload == b.workload) {
            writeln!(f, "\n{}, with the rest at {:.1} requests/s", rows[0].workload, rows[0].rate)?;
            let headings = "capacity  in SLO  hit rate  first token: mean ms   p99 ms";
            writeln!(f, "  {:width$}  {headings}", "policy")?;
            for row in rows {
                let capacity = match row.capacity {
                    None => "-".into(),
                    Some(_) if row.capacities.contains(&HIGHEST_RATE) => "no limit".into(),
                    Some(capacity) => format!("{capacity:.1}"),
                };
                let time = |of: fn(Spread) -> f64| {
                    row.first_token_ms.map_or("-".into(), |spread| format!("{:.0}", of(spread)))
                };
                let (met, hits) = (row.within_slo * 100.0, row.hit_rate * 100.0);
                write!(f, "  {:width$}  {capacity:>8}{met:>7.0}%{hits:>9.0}%", row.policy)?;
                writeln!(f, "{:>22}{:>9}", time(|s| s.mean), time(|s| s.p99))?;
            }
            for Row { policy, median_prediction_error, .. } in rows {
                if let Some(error) = median_prediction_error {
                    writeln!(f, "  {policy} predicted with a median error of: {error}")?;
                }
            }
            for Row { policy, refused, .. } in rows.iter().filter(|row| row.refused > 0) {
                let causes = "by a filter, by the queue, or for being longer than --kv-tokens";
                writeln!(f, "  {policy} refused {refused} requests: {causes}")?;
            }
            if rows.iter().any(|row| row.capacities.contains(&HIGHEST_RATE)) {
                let advice = "The run is too short to overload the fleet; it needs more requests.";
                writeln!(f, "  {advice}")?;
            }
        }
        if !self.gains.is_empty() {
            writeln!(f, "\nusher's capacity over each policy's")?;
            writeln!(f, "  {:width$}  geometric mean  least", "policy")?;
        }
        self.gains.iter().try_for_each(|Gain { policy, geometric_mean, least }| {
            writeln!(f, "  {policy:width$}  {geometric_mean:>14.2}{least:>7.2}")
        })
    }
}
