//! `usher simulate`: compares policies on the engine model, in virtual time.

mod capacity;
mod closed_loop;
mod contender;
mod fleet;
mod open_loop;
mod picker;
mod pod;
mod report;
mod rules;
mod run;
mod sizing;
mod slo;
#[cfg(test)]
mod tests;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context as _, ensure};
use clap::ValueEnum;
use contender::{Baseline, Contender};
use fleet::FleetFlags;
use open_loop::Scenario;
use rayon::prelude::*;
use report::{Report, Row};
use run::Run;
use sizing::Demand;
use slo::Slo;

use super::{
    number_in, print,
    progress::Counter,
    sessions::{self, Extent, Plan, SessionFlags, Traffic},
    workload::{Preset, ShapeFlags, Trace, TraceFlags, Workload},
};
use crate::app::flags::values;

/// The warm-up, and an hour.
const SESSIONS_DURATION: Duration = Duration::from_secs(4200);
const REQUESTS_PER_POD: usize = 1250;
/// Latency is compared at this share of usher's capacity.
const HIGH_LOAD: f64 = 0.9;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// EndpointPickerConfig files to compare with usher's own policy
    #[arg(value_name = "CONFIG")]
    configs: Vec<PathBuf>,
    /// Built-in routing rules to compare as well [default: round-robin, if there is no config]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    baseline: Vec<Baseline>,
    /// The generated workloads to run [default: groups, if there is no trace]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    workload: Vec<Preset>,
    /// Run every generated workload
    #[arg(long, conflicts_with_all = ["workload", "sessions"])]
    all_workloads: bool,
    #[command(flatten)]
    replay: TraceFlags,
    /// Run at this many requests a second, and do not search for the capacity
    #[arg(long, value_name = "N", value_parser = number_in(0.001..=1e6))]
    rate: Option<f64>,
    /// How many requests each run has [default: 1,250 for each pod, or the whole trace]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    requests: Option<u32>,
    /// Do not measure this first share of each run, in which the caches fill
    #[arg(long, value_name = "SHARE", default_value_t = 0.0, value_parser = number_in(0.0..=0.9))]
    #[arg(conflicts_with = "sessions")]
    warm_up: f64,
    /// Find the fewest pods with which each policy meets the objectives, on a trace, sessions or --rate
    #[arg(long, conflicts_with_all = ["pods", "prefill_pods", "svg"])]
    find_pods: bool,
    /// Average this many runs, each with its own seed
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1000))]
    seeds: u32,
    /// The first run's seed
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u32,
    /// The objective for the time to a first token [default: 2s, or 5s for a trace or sessions]
    #[arg(long, value_name = "DURATION", value_parser = values::interval)]
    slo_first_token: Option<Duration>,
    /// The objective for the mean time between a reply's tokens
    #[arg(long, value_name = "DURATION", default_value = "50ms", value_parser = values::interval)]
    slo_per_token: Duration,
    /// Have requests state both objectives in their headers, for the latency predictor's plugins
    #[arg(long, conflicts_with = "sessions")]
    slo_headers: bool,
    /// Print the results as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "Sessions")]
    sessions: SessionFlags,
    /// Send turns for this long, the warm-up included [default: 70m times --scale]
    #[arg(long, value_name = "DURATION", value_parser = values::interval)]
    duration: Option<Duration>,
    #[command(flatten, next_help_heading = "The fleet")]
    fleet: FleetFlags,
    #[command(flatten, next_help_heading = "Changes to the workloads")]
    shape: ShapeFlags,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    args.fleet.check()?;
    let contenders = args.contenders()?;
    match (args.traffic()?, args.find_pods) {
        (Traffic::Timed(trace), false) => {
            print(&compare(args, &contenders, &args.scenarios(trace)), args.json)
        }
        (Traffic::Timed(trace), true) => {
            let scenarios = args.scenarios(trace);
            print(&find_pods(args, &contenders, &args.timed_demands(&scenarios)?), args.json)
        }
        (Traffic::Sessions(plan), false) => {
            let report = compare_on_sessions(args, &contenders, &plan);
            print(&report, args.json)?;
            args.sessions.draw(&report)
        }
        (Traffic::Sessions(plan), true) => {
            print(&find_pods(args, &contenders, &args.session_demands(&plan)), args.json)
        }
    }
}

fn compare(args: &Args, contenders: &[Contender], scenarios: &[Scenario]) -> Report {
    let (seeds, counter) = (args.seeds(), Counter::start(scenarios.len() * contenders.len()));
    let rows_of = |scenario: &Scenario| -> Vec<Row> {
        let search = |contender: &Contender| {
            let of_seed = |&seed: &u64| capacity::find(scenario, contender, seed);
            let found = args.rate.is_none().then(|| seeds.par_iter().map(of_seed).collect());
            counter.count_one();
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
    Report::new(scenarios.par_iter().map(rows_of).collect())
}

fn compare_on_sessions(args: &Args, contenders: &[Contender], plan: &Plan) -> sessions::Report {
    let (fleet, seeds) = (args.fleet.for_sessions(), args.seeds());
    let results = for_each_pair(&plan.crowds, contenders, |&crowd, contender| {
        let play = |&seed| closed_loop::play(Run::new(fleet, contender, seed), plan, crowd, seed);
        sessions::Row::new(&contender.name, crowd, &seeds.par_iter().map(play).collect::<Vec<_>>())
    });
    sessions::Report { simulated: true, results }
}

fn find_pods(args: &Args, contenders: &[Contender], demands: &[Demand]) -> sizing::Report {
    let size = |demand: &Demand, contender: &_| demand.size_for(contender, &args.seeds());
    sizing::Report::new(for_each_pair(demands, contenders, size))
}

fn for_each_pair<W: Sync, R: Send>(
    workloads: &[W],
    contenders: &[Contender],
    simulate: impl Fn(&W, &Contender) -> R + Sync,
) -> Vec<R> {
    let counter = Counter::start(workloads.len() * contenders.len());
    let pairs = workloads.par_iter().flat_map(|w| contenders.par_iter().map(move |c| (w, c)));
    let results = pairs.map(|(workload, contender)| simulate(workload, contender));
    results.inspect(|_| counter.count_one()).collect()
}

impl Args {
    fn seeds(&self) -> Vec<u64> {
        (0..self.seeds).map(|n| u64::from(self.seed) + u64::from(n)).collect()
    }

    fn traffic(&self) -> anyhow::Result<Traffic> {
        let scale = self.fleet.engine.scale;
        let usual_duration = SESSIONS_DURATION.mul_f64(scale.unwrap_or(1.0));
        let extent = Extent { duration: self.duration, usual_duration, scale };
        let traffic = self.sessions.traffic(&self.replay, &extent)?;
        let has_rate_flags = self.rate.is_some() || self.requests.is_some() || self.warm_up > 0.0;
        match traffic {
            Traffic::Timed(_) => ensure!(self.duration.is_none(), "--duration needs --sessions"),
            Traffic::Sessions(_) => ensure!(
                !has_rate_flags
                    && !self.slo_headers
                    && self.workload.is_empty()
                    && !self.all_workloads,
                "the trace holds sessions, which take no --rate, --requests, --warm-up, \
                 --slo-headers or workload"
            ),
        }
        Ok(traffic)
    }

    fn slo(&self, usual_seconds: f64) -> Slo {
        let first_token = self.slo_first_token.unwrap_or(Duration::from_secs_f64(usual_seconds));
        Slo { first_token, per_token: self.slo_per_token }
    }

    fn timed_demands<'a>(&self, scenarios: &'a [Scenario]) -> anyhow::Result<Vec<Demand<'a>>> {
        let demand = |scenario: &'a Scenario| {
            let rate = self.rate.or(scenario.workload.recorded_rate());
            let rate = rate.context("--find-pods needs --rate for a generated workload")?;
            Ok(Demand {
                name: format!("{} at {rate:.2} requests/s", scenario.name),
                fleet: scenario.fleet,
                most_pods: scenario.requests,
                is_met: Box::new(move |run, seed| scenario.meets_objective(run, rate, seed)),
            })
        };
        scenarios.iter().map(demand).collect()
    }

    fn session_demands<'a>(&self, plan: &'a Plan) -> Vec<Demand<'a>> {
        let slo = self.slo(5.0 * plan.scale);
        let demand = |&crowd: &sessions::Crowd| Demand {
            name: crowd.to_string(),
            fleet: self.fleet.for_sessions(),
            most_pods: plan.clients(crowd, 0).len(),
            is_met: Box::new(move |run, seed| {
                closed_loop::meets_objective(&closed_loop::play(run, plan, crowd, seed), slo)
            }),
        };
        plan.crowds.iter().map(demand).collect()
    }

    /// The policies to compare, with usher's own first.
    fn contenders(&self) -> anyhow::Result<Vec<Contender>> {
        let is_alone = self.configs.is_empty() && self.baseline.is_empty();
        let baselines = if is_alone { &[Baseline::RoundRobin][..] } else { &self.baseline };
        let configs = self.configs.iter().map(|path| Contender::from_file(path));
        let baselines =
            baselines.iter().map(|&baseline| Ok(Contender::baseline(baseline, &self.fleet)));
        [Ok(Contender::usher(&self.fleet))].into_iter().chain(configs).chain(baselines).collect()
    }

    fn scenarios(&self, trace: Option<Trace>) -> Vec<Scenario> {
        let requests = self.requests.map(|count| count as usize);
        let mut scenarios = Vec::new();
        if let Some(trace) = trace {
            scenarios.push(Scenario {
                name: "trace".into(),
                requests: requests.unwrap_or(usize::MAX).min(trace.len()),
                workload: Workload::Replayed(trace),
                fleet: self.fleet,
                warm_up_share: self.warm_up,
                slo: self.slo(5.0),
                states_slo: self.slo_headers,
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
            slo: self.slo(2.0),
            states_slo: self.slo_headers,
        }));
        scenarios
    }
}

fn name_of(choice: &impl ValueEnum) -> String {
    choice.to_possible_value().map_or_else(String::new, |value| value.get_name().into())
}
