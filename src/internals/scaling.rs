//! Times reading a prompt and choosing for it, at sizes ten times apart.

use std::{
    collections::VecDeque,
    hint::black_box,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::cmd::lab::{Part, Words};
use crate::config::{self, Config, PolicyChoice};
use crate::core::{
    payload::{Api, Request},
    pool::{Pool, Reading},
    scheduler::{Outcome, RequestFeatures, Subset},
};
use crate::router::{InFlightGuard, RouteRequest, Router};
use crate::support::yaml::Report;
use crate::telemetry::{Labels, Metrics};

const STOCK: &str = include_str!("../../hack/peers/stock.yaml");
const LATENCY: &str = include_str!("../../hack/peers/llm-d-latency.yaml");
const ROUNDS: u64 = 301;

pub fn report() {
    println!("Medians of {ROUNDS} requests on a prefix that every endpoint holds.");
    println!(
        "policy   endpoints   prompt tokens   scan and hash µs   choose µs   finish µs   index blocks"
    );
    for (name, config) in [("usher", config::EMPTY), ("stock", STOCK)] {
        for (endpoints, tokens) in [(100, 10_000), (100, 100_000), (1000, 10_000), (1000, 100_000)]
        {
            let rig = Rig::warmed(config, endpoints, tokens);
            let laps: Vec<_> = (0..ROUNDS).map(|round| rig.serve(round, None)).collect();
            let [read, choose, finish] =
                [0, 1, 2].map(|lap| median_micros(laps.iter().map(|times| times[lap])));
            let blocks = rig.router.index_sizes()[0].1;
            println!(
                "{name:<6}{endpoints:>12}{tokens:>16}{read:>19.0}{choose:>12.0}{finish:>12.0}{blocks:>15}"
            );
        }
    }
    report_predicting();
}

/// Every endpoint has open requests, and the predictor has learned from replies.
fn report_predicting() {
    println!("\nendpoints   predict µs   choose µs, with llm-d's predicted-latency guide");
    for endpoints in [100, 1000] {
        let rig = Rig::warmed(LATENCY, endpoints, 10_000);
        let (mut open, mut laps) = (VecDeque::new(), Vec::new());
        for question in 0..4 * endpoints as u64 + ROUNDS {
            let (in_flight, [_, choose]) = rig.send(question, None);
            laps.push([in_flight.assignment().timing().expect("a producer").predicted_in, choose]);
            open.push_back(in_flight);
            if let Some(mut oldest) = open.pop_front_if(|_| question >= 4 * endpoints as u64) {
                oldest.delivered_at = Some(Instant::now());
                oldest.judge_forecast(&Labels::new("m", "m", None, 0), Some(100));
            }
        }
        let laps = &laps[laps.len() - ROUNDS as usize..];
        let [predict, choose] =
            [0, 1].map(|lap| median_micros(laps.iter().map(|times| times[lap])));
        println!("{endpoints:>9}{predict:>13.1}{choose:>12.0}");
    }
}

fn median_micros(times: impl Iterator<Item = Duration>) -> f64 {
    let mut times: Vec<_> = times.collect();
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e6
}

struct Rig {
    router: Arc<Router>,
    words: Words,
    prefix: Part,
}

impl Rig {
    fn warmed(config: &str, endpoints: usize, tokens: u32) -> Self {
        let config = Config::load(config, PolicyChoice::Config, None, &Report::default());
        let policy = config.expect("a shipped config").policy;
        let pool = Arc::new(Pool::numbered(endpoints));
        let addresses: Vec<_> = pool.members().iter().map(|m| m.target.address).collect();
        for member in pool.members().iter() {
            let idle = Reading { waiting: Some(0), kv_usage: Some(0.0), ..Reading::default() };
            member.publish(idle, 0, Instant::now(), Duration::from_secs(3600));
        }
        let router = Arc::new(Router::new(pool, policy, Metrics::new(10), Default::default()));
        let rig = Self { router, words: Words::new(), prefix: Part { id: 0, tokens } };
        for address in addresses {
            let mut only = Subset::default();
            only.add(&address.to_string());
            rig.serve(ROUNDS + u64::from(address.port()), Some(only));
        }
        rig
    }

    /// The times to read, to choose and count, and to finish.
    fn serve(&self, question: u64, subset: Option<Subset>) -> [Duration; 3] {
        let (in_flight, [read, choose]) = self.send(question, subset);
        let chosen = Instant::now();
        drop(in_flight);
        [read, choose, chosen.elapsed()]
    }

    fn send(&self, question: u64, subset: Option<Subset>) -> (InFlightGuard, [Duration; 2]) {
        let mut body = String::from(r#"{"model":"m","prompt":""#);
        for part in [self.prefix, Part { id: question + 1, tokens: 200 }] {
            self.words.write(part, &mut body);
        }
        body += r#""}"#;
        let router = &self.router;

        let started = Instant::now();
        let policy = router.policy();
        let request = Request::scan(Api::Completions, body.as_bytes());
        let features =
            RequestFeatures::of(&request.expect("valid JSON"), "m", policy, &router.pool.members());
        let read = Instant::now();
        let request = RouteRequest { subset, ..RouteRequest::bare(router, features) };
        let mut in_flight =
            black_box(router.dispatch(&request, Default::default(), read).expect("a full pool"));
        in_flight.outcome = Outcome::ran(0);
        (in_flight, [read - started, read.elapsed()])
    }
}
