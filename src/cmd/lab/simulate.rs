//! `usher simulate`: compares policies on the engine model, in virtual time.

mod capacity;
mod contender;
mod fleet;
mod report;
mod rules;
mod run;
#[cfg(test)]
mod tests;

use std::{
    io::{self, Write as _},
    path::PathBuf,
    time::Duration,
};

use clap::ValueEnum;
use contender::{Baseline, Contender};
use fleet::FleetFlags;
use parking_lot::Mutex;
use rayon::prelude::*;
use report::{Report, Row};
use run::{Scenario, Slo};

use super::{
    number_in,
    progress::Progress,
    workload::{Preset, ShapeFlags, TraceFlags, Workload},
};
use crate::app::flags::values;

const REQUESTS_PER_POD: usize = 1250;
/// Latency is compared at this share of usher's capacity.
const HIGH_LOAD: f64 = 0.9;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// EndpointPickerConfig files to compare with usher's own policy
    #[arg(value_name = "CONFIG")]
    configs: Vec<PathBuf>,
    /// Rules to compare as well [default: round-robin, if there is no config]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    baseline: Vec<Baseline>,
    /// The kinds of requests [default: groups, if there is no trace]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    workload: Vec<Preset>,
    /// Take every kind of requests
    #[arg(long, conflicts_with = "workload")]
    all_workloads: bool,
    #[command(flatten)]
    replay: TraceFlags,
    /// Run at this many requests a second, and do not search for the capacity
    #[arg(long, value_name = "N", value_parser = number_in(0.001..=1e6))]
    rate: Option<f64>,
    /// Requests in each run [default: 1,250 for each pod, or the whole trace]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    requests: Option<u32>,
    /// Do not judge this share of each run, in which the caches fill
    #[arg(long, value_name = "SHARE", default_value_t = 0.0, value_parser = number_in(0.0..=0.9))]
    warm_up: f64,
    /// Average this many runs, each with its own seed
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1000))]
    seeds: u32,
    /// The first run's seed
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u32,
    /// The objective for a first token [default: 2s, or 5s for a trace]
    #[arg(long, value_name = "DURATION", value_parser = values::interval)]
    slo_first_token: Option<Duration>,
    /// The objective for the mean time between a reply's tokens
    #[arg(long, value_name = "DURATION", default_value = "50ms", value_parser = values::interval)]
    slo_per_token: Duration,
    /// Print the results as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "The fleet")]
    fleet: FleetFlags,
    #[command(flatten, next_help_heading = "Changes to the workloads")]
    shape: ShapeFlags,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let report = compare(args)?;
    let text = if args.json { serde_json::to_string(&report)? + "\n" } else { report.to_string() };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn compare(args: &Args) -> anyhow::Result<Report> {
    args.fleet.check()?;
    let (contenders, scenarios) = (args.contenders()?, args.scenarios()?);
    let seeds: Vec<_> = (0..args.seeds).map(|n| u64::from(args.seed) + u64::from(n)).collect();
    let (total, progress) =
        (scenarios.len() * contenders.len(), Mutex::new((0, Progress::start())));
    let count_one = || {
        let (done, progress) = &mut *progress.lock();
        *done += 1;
        progress.show(format_args!("simulated {done} of {total} pairs of workload and policy"));
    };
    let rows_of = |scenario: &Scenario| -> Vec<Row> {
        let search = |contender: &Contender| {
            let of_seed = |&seed: &u64| capacity::find(scenario, contender, seed);
            let found = args.rate.is_none().then(|| seeds.par_iter().map(of_seed).collect());
            count_one();
            found.unwrap_or_default()
        };
        let capacities: Vec<Vec<f64>> = contenders.par_iter().map(search).collect();
        let high_load = || (HIGH_LOAD * report::mean(&capacities[0])).max(capacity::LOWEST_RATE);
        let rate = args.rate.unwrap_or_else(high_load);
        let row = |(contender, capacities): (&Contender, Vec<f64>)| {
            let runs: Vec<_> = seeds.iter().map(|&s| scenario.run(contender, rate, s)).collect();
            Row::new(&scenario.name, &contender.name, capacities, rate, &runs)
        };
        contenders.par_iter().zip(capacities).map(row).collect()
    };
    Ok(Report::new(scenarios.par_iter().map(rows_of).collect()))
}

impl Args {
    /// The policies to compare, with usher's own first.
    fn contenders(&self) -> anyhow::Result<Vec<Contender>> {
        let is_alone = self.configs.is_empty() && self.baseline.is_empty();
        let baselines = if is_alone { &[Baseline::RoundRobin][..] } else { &self.baseline };
        let configs = self.configs.iter().map(|path| Contender::from_file(path));
        let baselines =
            baselines.iter().map(|&baseline| Ok(Contender::baseline(baseline, &self.fleet)));
        [Ok(Contender::usher(&self.fleet))].into_iter().chain(configs).chain(baselines).collect()
    }

    fn scenarios(&self) -> anyhow::Result<Vec<Scenario>> {
        let slo = |usual_seconds| Slo {
            first_token: self.slo_first_token.unwrap_or(Duration::from_secs(usual_seconds)),
            per_token: self.slo_per_token,
        };
        let requests = self.requests.map(|count| count as usize);
        let mut scenarios = Vec::new();
        if let Some(trace) = self.replay.open()? {
            scenarios.push(Scenario {
                name: "trace".into(),
                requests: requests.unwrap_or(usize::MAX).min(trace.len()),
                workload: Workload::Replayed(trace),
                fleet: self.fleet,
                warm_up_share: self.warm_up,
                slo: slo(5),
            });
        }
        let presets = match &self.workload[..] {
            _ if self.all_workloads => Preset::value_variants(),
            [] if scenarios.is_empty() => &[Preset::Groups],
            chosen => chosen,
        };
        scenarios.extend(presets.iter().map(|&preset| Scenario {
            name: name_of(&preset),
            requests: requests.unwrap_or(REQUESTS_PER_POD * self.fleet.pods()),
            workload: Workload::Generated(preset.shape(self.shape)),
            fleet: if preset.has_slow_pods() { self.fleet.half_slow() } else { self.fleet },
            warm_up_share: self.warm_up,
            slo: slo(2),
        }));
        Ok(scenarios)
    }
}

fn name_of(choice: &impl ValueEnum) -> String {
    choice.to_possible_value().map_or_else(String::new, |value| value.get_name().into())
}
