//! `usher load`: sends a workload to an OpenAI-style server, and reports what clients would see.

mod client;
mod closed_loop;
mod report;
pub(super) mod words;

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use anyhow::ensure;
use client::{Client, ClientFlags};
use report::Tally;
use tokio::{
    task::JoinSet,
    time::{Instant, interval, sleep_until},
};

use super::{
    SCALES, number_in, print,
    progress::Progress,
    sessions::{Extent, Plan, SessionFlags, Traffic},
    workload::{Preset, Request, ShapeFlags, Trace, TraceFlags, Workload},
};
use crate::app::flags::values;
use crate::support::process::Signals;

const DEFAULT_RATE: f64 = 5.0;
const DEFAULT_DURATION: Duration = Duration::from_secs(30);
const SESSIONS_DURATION: Duration = Duration::from_secs(60);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    client: ClientFlags,
    /// The generated workload to send
    #[arg(long, value_name = "NAME", default_value = "groups", conflicts_with = "trace")]
    workload: Preset,
    #[command(flatten)]
    replay: TraceFlags,
    /// Send this many requests a second, whether or not earlier ones have ended [default: 5, or the trace's]
    #[arg(long, value_name = "N", value_parser = number_in(0.001..=1e6))]
    rate: Option<f64>,
    /// Keep this many requests open, instead of sending at a rate
    #[arg(long, value_name = "N", conflicts_with_all = ["rate", "sessions"])]
    concurrency: Option<NonZeroUsize>,
    /// Stop sending after this long [default: 1m with --sessions; else 30s, unless there is a trace
    /// or --requests]
    #[arg(long, value_name = "DURATION", value_parser = values::interval)]
    duration: Option<Duration>,
    /// Stop sending after this many requests
    #[arg(long, value_name = "N")]
    requests: Option<NonZeroUsize>,
    /// Count a request as failed, unsent, while this many are open
    #[arg(long, value_name = "N", default_value = "10000")]
    #[arg(conflicts_with_all = ["concurrency", "sessions"])]
    max_open: NonZeroUsize,
    /// The random seed. The same one gives the same requests, and another shares no prefix with them
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Print the results as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "Sessions")]
    sessions: SessionFlags,
    /// Shrink the sessions' lengths and pauses by this factor. Give `usher mock` the same --scale
    #[arg(long, value_name = "FACTOR", value_parser = number_in(SCALES))]
    scale: Option<f64>,
    #[command(flatten, next_help_heading = "Changes to the workload")]
    shape: ShapeFlags,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let Args { duration, scale, .. } = args;
    let extent = Extent { duration, usual_duration: SESSIONS_DURATION, scale };
    match args.sessions.traffic(&args.replay, &extent)? {
        Traffic::Sessions(plan) => play_sessions(&args, &plan).await,
        Traffic::Timed(trace) => send_timed(&args, trace).await,
    }
}

async fn play_sessions(args: &Args, plan: &Plan) -> anyhow::Result<()> {
    ensure!(
        args.rate.is_none() && args.concurrency.or(args.requests).is_none(),
        "the trace holds sessions, which take no --rate, --concurrency or --requests"
    );
    let client = Arc::new(Client::open(&args.client).await?);
    let report = closed_loop::play_all(plan, &client, args.seed).await?;
    print(&report, args.json)?;
    args.sessions.draw(&report)?;
    ensure!(
        report.results.iter().any(|row| row.turns > 0),
        "no turn succeeded in the measured time"
    );
    Ok(())
}

async fn send_timed(args: &Args, trace: Option<Trace>) -> anyhow::Result<()> {
    let rate = args.rate.or(trace.as_ref().map(Trace::rate)).unwrap_or(DEFAULT_RATE);
    let generated = Workload::Generated(args.workload.shape(args.shape));
    let workload = trace.map_or(generated, Workload::Replayed);
    let client = Arc::new(Client::open(&args.client).await?);
    let requests = workload.requests(rate, args.seed);
    let requests = requests.take(args.requests.map_or(usize::MAX, NonZeroUsize::get));

    let report = send_all(args, &client, requests).await?.into_report();
    print(&report, args.json)?;
    ensure!(report.succeeded > 0, "no request succeeded");
    Ok(())
}

/// Sends the requests on schedule. A signal ends the run with the results so far.
async fn send_all(
    args: &Args,
    client: &Arc<Client>,
    requests: impl Iterator<Item = Request>,
) -> anyhow::Result<Tally> {
    let has_own_end = args.replay.trace.is_some() || args.requests.is_some();
    let duration = args.duration.or((!has_own_end).then_some(DEFAULT_DURATION));
    let mut requests = requests.peekable();
    let mut open = JoinSet::new();
    let mut signals = Signals::new()?;
    let (mut tally, mut progress) = (Tally::start(), Progress::start());
    let (started, mut redraw) = (Instant::now(), interval(Duration::from_millis(250)));
    loop {
        let time_of = |request: &Request| match args.concurrency {
            Some(_) => started.elapsed(),
            None => request.at,
        };
        let next = requests.peek().map(time_of).filter(|&at| duration.is_none_or(|end| at < end));
        if next.is_none() && open.is_empty() {
            return Ok(tally);
        }
        let has_room = args.concurrency.is_none_or(|limit| open.len() < limit.get());
        let due = started + next.unwrap_or_default();
        let arrival = async {
            // A timer that is due already would still wait for its next millisecond.
            if due > Instant::now() {
                sleep_until(due).await;
            }
        };
        tokio::select! {
            biased;
            _ = signals.next() => return Ok(tally.interrupted(open.len())),
            Some(result) = open.join_next() => tally.add(result?),
            _ = redraw.tick() => progress.show(tally.status(open.len())),
            () = arrival, if next.is_some() && has_room => match requests.next() {
                Some(_) if args.concurrency.is_none() && open.len() >= args.max_open.get() => {
                    tally.add(Err("not sent, because --max-open requests were open".into()));
                }
                Some(request) => {
                    tally.note_lateness(due.elapsed());
                    open.spawn(Arc::clone(client).send(request, None));
                }
                None => {}
            },
        }
    }
}
