use std::time::{Duration, Instant};

use fastrand::Rng;

use super::*;

/// One model on two idle endpoints.
struct Rig {
    model: ModelCosts,
    endpoints: [Slowness; 2],
    random: Rng,
}

impl Rig {
    fn new() -> Self {
        Self {
            model: ModelCosts::default(),
            endpoints: Default::default(),
            random: Rng::with_seed(1),
        }
    }

    fn situation(&self, prompt_tokens: u32, max_tokens: Option<u32>) -> Situation {
        let prefill = Some(Work::of(prompt_tokens, prompt_tokens));
        let query = Query { prompt_tokens, prefill, max_tokens, ..Query::default() };
        self.model.situation(&query, Traffic::default())
    }

    fn truth(prompt_tokens: u32, reply_tokens: u32, slowness: f64) -> Forecast {
        let first_token = slowness * (0.02 + 3e-5 * f64::from(prompt_tokens));
        let per_token = slowness * 0.007;
        let whole = first_token + f64::from(reply_tokens - 1) * per_token;
        Forecast { first_token, per_token, whole }
    }

    fn serve(&mut self, endpoint: usize, slowness: f64, measures: &[Measure]) {
        let (prompt_tokens, tokens) = (self.random.u32(100..8000), self.random.u32(10..400));
        let situation = self.situation(prompt_tokens, Some(tokens));
        let situation = situation.in_hindsight(tokens, Some(alone(prompt_tokens)));
        self.model.note_reply(&situation, tokens, Some(tokens));
        for &measure in measures {
            let noise = 0.9 + 0.2 * self.random.f64();
            let seconds = noise * Self::truth(prompt_tokens, tokens, slowness).of(measure);
            self.model.learn(&mut self.endpoints[endpoint], &situation, measure, seconds);
        }
    }

    fn serve_both(&mut self, rounds: usize, slownesses: [f64; 2], measures: &[Measure]) {
        (0..2 * rounds).for_each(|at| self.serve(at % 2, slownesses[at % 2], measures));
    }

    #[track_caller]
    fn assert_knows(&self, slownesses: [f64; 2], measures: &[Measure]) {
        for (endpoint, slowness) in self.endpoints.iter().zip(slownesses) {
            let forecast = self.model.forecast(endpoint, &self.situation(3000, Some(100)));
            for &measure in measures {
                let ratio = forecast.of(measure) / Self::truth(3000, 100, slowness).of(measure);
                assert!((0.87..1.15).contains(&ratio), "{measure:?} at {slowness}: {ratio}");
            }
        }
    }
}

fn alone(prompt_tokens: u32) -> Company {
    Company { requests: 1.0, context_tokens: prompt_tokens.into(), prefills: Work::NONE }
}

const STREAMED: &[Measure] = &[Measure::FirstToken, Measure::PerToken];

#[test]
fn a_few_replies_teach_it_an_engine_of_any_speed() {
    for slowness in [0.1, 1.0, 300.0] {
        let mut rig = Rig::new();
        rig.serve_both(10, [slowness; 2], STREAMED);
        rig.assert_knows([slowness; 2], &Measure::ALL);
    }
}

#[test]
fn whole_replies_alone_teach_it() {
    let mut rig = Rig::new();
    rig.serve_both(40, [5.0, 10.0], &[Measure::Whole]);
    rig.assert_knows([5.0, 10.0], &[Measure::PerToken, Measure::Whole]);
}

#[test]
fn it_follows_one_endpoint_that_slows_and_recovers() {
    let mut rig = Rig::new();
    rig.serve_both(300, [1.0; 2], STREAMED);
    for slownesses in [[1.0, 3.0], [1.0, 1.0]] {
        rig.serve_both(25, slownesses, STREAMED);
        rig.assert_knows(slownesses, &Measure::ALL);
    }
}

#[test]
fn an_endpoint_is_not_taken_as_slow_for_the_prefills_that_held_up_its_replies() {
    let mut rig = Rig::new();
    rig.serve_both(100, [1.0; 2], STREAMED);
    let company = Company { prefills: Work::of(4000, 4000).times(10.0), ..alone(3000) };
    let situation = rig.situation(3000, Some(101)).in_hindsight(101, Some(company));
    for _ in 0..30 {
        let seconds = 0.007 + 3e-5 * company.prefills.tokens / 100.0;
        rig.model.learn(&mut rig.endpoints[1], &situation, Measure::PerToken, seconds);
    }
    let [calm, busy] = rig.endpoints.map(|endpoint| endpoint.factors.values[1]);
    assert!((0.9..1.1).contains(&(busy / calm)), "{busy} and {calm}");
}

#[test]
fn a_requests_company_is_the_mean_batch_and_the_later_prefills_that_ran() {
    let start = Instant::now();
    let (mut lane, after) = (Lane::new(start), |seconds| start + Duration::from_secs(seconds));
    let [own, later, refused, waiting] = [1, 2, 3, 4].map(|id| Job {
        id,
        prompt_tokens: 100,
        prefill: Some(Work::of(100, 10 * id as u32)),
        shows_first_token: true,
    });
    let since = lane.start(own, start);
    assert_eq!(lane.company(since, start), None);
    lane.first_token(own, after(1));
    [later, refused].iter().for_each(|&job| _ = lane.start(job, after(2)));
    lane.finish(refused, after(2));
    lane.first_token(later, after(3));
    lane.start(waiting, after(4));
    lane.finish(own, after(4));
    let company = Company { requests: 1.5, context_tokens: 150.0, prefills: Work::of(100, 20) };
    assert_eq!(lane.company(since, after(4)), Some(company));
}

#[test]
fn slowness_fades_while_an_endpoint_gets_no_request() {
    let mut rig = Rig::new();
    rig.serve_both(50, [1.0, 4.0], STREAMED);
    rig.endpoints.iter_mut().for_each(|endpoint| endpoint.fade(0.5_f64.powi(200)));
    assert!(rig.endpoints.iter().flat_map(|e| e.factors.values).all(|f| (f - 1.0).abs() < 0.01));
}

#[test]
fn outliers_do_not_sway_it() {
    let mut rig = Rig::new();
    rig.serve_both(30, [1.0; 2], STREAMED);
    for outlier in [1e3, 0.0, 1e-4, f64::INFINITY, 50.0, 1e9, 50.0, 50.0] {
        rig.serve_both(5, [1.0; 2], STREAMED);
        rig.serve(0, outlier, STREAMED);
        rig.assert_knows([1.0; 2], &Measure::ALL);
    }
}

#[test]
fn a_limit_foretells_the_length_only_if_replies_reach_their_limits() {
    for (limit, expected) in [(50, 4000.0), (9000, 50.0)] {
        let mut rig = Rig::new();
        rig.model.note_reply(&rig.situation(10, None), 50, Some(limit));
        let tokens = [Some(4000), Some(7), None].map(|max| rig.situation(10, max).reply_tokens);
        assert_eq!(tokens.map(f64::round), [expected, 7.0, 50.0]);
    }
}

#[test]
fn a_lane_ends_prefills_at_first_tokens_or_else_by_the_clock() {
    let start = Instant::now();
    let (mut lane, after) = (Lane::new(start), |seconds| start + Duration::from_secs(seconds));
    let jobs = [(1, false), (2, false), (3, true), (4, true)].map(|(id, shows_first_token)| Job {
        id,
        prompt_tokens: 100,
        prefill: Some(Work::of(100, 10)),
        shows_first_token,
    });
    let queue = |lane: &Lane, seconds| {
        let traffic = lane.traffic(after(seconds));
        (traffic.queued.tokens, traffic.queued_seconds)
    };
    jobs.iter().for_each(|&job| _ = lane.start(job, start));
    lane.presume_prefills(after(3), |_| 2.0);
    assert_eq!(queue(&lane, 3), (30.0, 1.0));
    lane.first_token(jobs[2], after(4));
    lane.presume_prefills(after(9), |_| 2.0);
    assert_eq!(queue(&lane, 9), (10.0, 5.0));
    jobs.iter().for_each(|&job| lane.finish(job, after(9)));
    let Traffic { requests, context_tokens, widest_batch, .. } = lane.traffic(after(9));
    assert_eq!(
        (queue(&lane, 9), requests, context_tokens, widest_batch),
        ((0.0, 0.0), 0.0, 0.0, 3.0)
    );
}
