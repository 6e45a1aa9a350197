//! What the latency predictor learns from the scheduler's events.

use super::*;
use crate::core::latency::{Forecast, Measure};

const PRODUCER: &str = "[{type: predicted-latency-producer}]";

fn streaming(plugins: &str, endpoints: usize) -> Fixture {
    Fixture { streams: true, ..Fixture::new(plugins, endpoints) }
}

/// Plays a reply of 11 tokens, and returns what was forecast for it.
fn play(
    fixture: &mut Fixture,
    mut assignment: Assignment,
    first_ms: u64,
    each_ms: u64,
) -> Forecast {
    fixture.now += Duration::from_millis(first_ms);
    fixture.scheduler.first_token(&mut assignment, fixture.now);
    fixture.now += Duration::from_millis(10 * each_ms);
    assignment.note_whole_reply(11, fixture.now);
    let forecast = assignment.timing().unwrap().forecast;
    end(&mut fixture.scheduler, assignment, None, fixture.now);
    forecast
}

#[track_caller]
fn assert_near(forecast: Forecast, measure: Measure, milliseconds: f64) {
    let ratio = forecast.of(measure) * 1e3 / milliseconds;
    assert!((0.9..1.1).contains(&ratio), "{measure:?} of {forecast:?}");
}

#[test]
fn models_on_one_endpoint_are_learned_apart() {
    let mut fixture = streaming(PRODUCER, 1);
    for request in 0..30 {
        for (model, first_ms, each_ms) in [("small", 20, 5), ("large", 300, 30)] {
            fixture.model = model;
            let assignment = fixture.send(prompt(request, 0, request));
            let forecast = play(&mut fixture, assignment, first_ms, each_ms);
            if request == 29 {
                assert_near(forecast, Measure::FirstToken, first_ms as f64);
                assert_near(forecast, Measure::PerToken, each_ms as f64);
            }
        }
    }
}

#[test]
fn only_so_many_models_are_remembered() {
    let mut fixture = streaming(PRODUCER, 1);
    for request in 0..70 {
        fixture.model = request.to_string().leak();
        let assignment = fixture.send(prompt(1, 0, request));
        play(&mut fixture, assignment, 20, 5);
    }
    assert_eq!(fixture.scheduler.latency_models.0.len(), 64);
}

#[test]
fn a_failed_or_late_request_teaches_nothing_and_leaves_nothing() {
    let mut fixture = streaming(PRODUCER, 1);
    let failed = fixture.send(prompt(1, 9, 0));
    let first_guess = failed.timing().unwrap().forecast;
    fixture.finish(failed, Outcome::Refused);
    let mut late = fixture.send(prompt(2, 9, 0));
    late.mark_late();
    assert_eq!(play(&mut fixture, late, 500, 50), first_guess);
    assert!(fixture.scheduler.latency_models.0.is_empty());
}

#[test]
fn a_buffered_reply_teaches_only_its_whole_time() {
    let mut fixture = Fixture::new(PRODUCER, 1);
    let mut forecast = Forecast::default();
    for request in 0..20 {
        let assignment = fixture.send(prompt(request, 0, 0));
        forecast = play(&mut fixture, assignment, 900, 0);
    }
    assert_near(forecast, Measure::Whole, 900.0);
    assert!(forecast.first_token < 0.3, "{forecast:?}");
}

#[test]
fn a_first_token_is_the_prefillers_and_the_rest_the_decoders() {
    let plugins = "[{type: predicted-latency-producer}, {type: prefill-filter}, \
        {type: decode-filter}, {type: random-picker}, \
        {type: disagg-profile-handler, parameters: {stageOrder: prefill-first}}]\n\
        schedulingProfiles: [{name: prefill, plugins: [{pluginRef: prefill-filter}]}, \
        {name: decode, plugins: [{pluginRef: decode-filter}]}]";
    let mut fixture = streaming(plugins, 4);
    let roles = ["prefill", "prefill", "decode", "decode"];
    fixture.pool.replace((0..4).map(|at| found(at).in_role(roles[at])));
    let milliseconds = [400, 800, 10, 20];
    for request in 0..200 {
        let assignment = fixture.send(prompt(request, 99, 0));
        let [first, each] =
            [&assignment.helpers[0], &assignment].map(|a| milliseconds[index_of(a)]);
        let forecast = play(&mut fixture, assignment, first, each);
        if request >= 190 {
            assert_near(forecast, Measure::FirstToken, first as f64);
            assert_near(forecast, Measure::PerToken, each as f64);
            assert_near(forecast, Measure::Whole, (first + 10 * each) as f64);
        }
    }
}

#[test]
fn a_policy_with_no_producer_keeps_no_forecast() {
    assert!(streaming("[]", 1).send(prompt(1, 0, 0)).timing().is_none());
}
