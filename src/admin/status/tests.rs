use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant, SystemTime},
};

use serde_json::{Value, json};

use super::{history::INTERVAL, *};
use crate::app::flags::ServeFlags;
use crate::core::pool::{Endpoint, Model, ModelList, Reading};
use crate::router::Router;
use crate::sources::kubernetes::lease::Leadership;
use crate::telemetry::{ErrorCode, ErrorKind, Labels, Metrics, RequestSeries};
use crate::testing::{found, policy, pool_of};

/// A monitor in virtual time.
struct Rig {
    monitor: Arc<Monitor>,
    now: Instant,
    time: SystemTime,
}

impl Rig {
    fn new(endpoints: usize) -> Self {
        let router =
            Router::new(pool_of(endpoints), policy(""), Metrics::new(10), Default::default());
        let monitor = Monitor::new(Arc::new(router));
        let mut rig = Self { monitor, now: Instant::now(), time: SystemTime::now() };
        rig.pass(5);
        rig
    }

    fn pass(&mut self, seconds: u64) -> Summary {
        for _ in 0..seconds / INTERVAL.as_secs() {
            (self.now, self.time) = (self.now + INTERVAL, self.time + INTERVAL);
            self.monitor.sample(self.now, self.time);
        }
        self.monitor.look(self.now, self.time).0.summary.clone()
    }

    fn endpoint(&self, at: usize) -> Arc<Endpoint> {
        Arc::clone(&self.monitor.router.pool.members()[at])
    }

    fn lists(&self, at: usize, models: &[Model]) {
        self.endpoint(at).publish_models(ModelList::new(models.to_vec(), true));
    }

    fn requests(&self, model: &str, tenant: &str, count: u64, failed: u64) -> Arc<RequestSeries> {
        let metrics = &self.monitor.router.metrics;
        let series = metrics.requests.series(Labels::new(model, model, Some(tenant), 0));
        series.requests.fetch_add(count, Relaxed);
        for _ in 0..failed {
            series.count_error(ErrorCode::ModelServerError);
            metrics.errors.count(ErrorKind::ServerError);
        }
        series
    }

    fn events(&self) -> Vec<String> {
        let events = self.monitor.look(self.now, self.time).0.events.to_json();
        events.as_array().unwrap().iter().map(|e| e["text"].as_str().unwrap().into()).collect()
    }

    fn data(&self) -> Value {
        let view = ServeFlags::default().metrics_view();
        data_at(&self.monitor, &view, &Selection::default(), self.now, self.time)
    }
}

fn texts(summary: &Summary) -> Vec<&str> {
    summary.problems.iter().map(|problem| &*problem.text).collect()
}

#[test]
fn a_fault_is_dated_from_its_start_through_every_state_until_it_is_mended() {
    let mut rig = Rig::new(2);
    assert!(rig.pass(60).well);
    let endpoint = rig.endpoint(1);
    endpoint.is_refusing.store(true, Relaxed);
    rig.pass(0);
    let summary = rig.pass(120);
    assert_eq!(texts(&summary), ["127.0.0.1:8001 is unreachable: it takes no connections."]);
    assert!(!summary.well && summary.detail.starts_with("1 of 2 endpoints can serve."));

    endpoint.scraping.lock().fault = Some("Connection refused".into());
    endpoint.is_unconfirmed.store(true, Relaxed);
    endpoint.is_refusing.store(false, Relaxed);
    endpoint.restarts.fetch_add(1, Relaxed);
    rig.pass(0);
    endpoint.is_loading.store(true, Relaxed);
    assert_eq!(rig.pass(60).problems[0].duration_ms, 180_000);
    endpoint.is_loading.store(false, Relaxed);
    endpoint.scraping.lock().fault = None;
    assert!(rig.pass(60).well);
    let events = rig.events();
    let starts = Vec::from_iter(events.iter().map(|text| &text[..9]));
    assert_eq!(starts[..5], ["Healthy a", "Now loadi", "Restarted", "Now unrea", "Joined th"]);
    endpoint.restarts.fetch_add(1, Relaxed);
    assert!(rig.events()[0].starts_with("Restarted"));
}

#[test]
fn a_thousand_endpoints_with_one_fault_are_one_problem_and_one_event() {
    let mut rig = Rig::new(1000);
    (0..1000).for_each(|at| rig.endpoint(at).is_refusing.store(true, Relaxed));
    let summary = rig.pass(0);
    assert_eq!((&*summary.headline, summary.problems.len()), ("The pool is failing.", 2));
    assert!(summary.problems[1].text.ends_with("127.0.0.1:8002 and 997 more."));
    assert_eq!(rig.events().len(), 4);
}

#[test]
fn an_endpoint_that_flaps_does_not_push_out_other_events() {
    let mut rig = Rig::new(2);
    rig.monitor.router.metrics.reloads.successes.fetch_add(1, Relaxed);
    for leadership in [Leadership::Theirs, Leadership::Ours, Leadership::Ours] {
        rig.monitor.note_leadership(leadership);
    }
    for round in 0..500 {
        rig.endpoint(0).is_loading.store(round % 2 == 0, Relaxed);
        rig.pass(0);
    }
    let events = rig.events();
    assert_eq!(events.len(), 105);
    assert_eq!(events[100..102], ["The config was reloaded.", "This replica became the leader."]);
}

#[test]
fn a_model_is_down_if_its_endpoints_are_or_if_they_have_left_and_it_is_wanted() {
    let mut rig = Rig::new(3);
    rig.lists(0, &[Model::base("chat")]);
    rig.lists(1, &[Model::base("chat"), Model::adapter("sql", "chat")]);
    rig.lists(2, &[Model::base("coder")]);
    (1..3).for_each(|at| rig.endpoint(at).is_refusing.store(true, Relaxed));
    assert_eq!(rig.pass(0).problems[0].text, "No endpoint can serve the models coder, sql.");

    rig.monitor.router.pool.replace([found(0)]);
    rig.requests("misspelt", "a", 1, 1);
    assert!(rig.pass(5).well);
    rig.requests("coder", "a", 1, 1);
    let summary = rig.pass(5);
    assert_eq!(summary.headline, "Part of the pool is failing.");
    assert_eq!(summary.problems[0].models, ["coder"]);
    assert!(rig.pass(120).well);
}

#[test]
fn errors_are_a_problem_by_their_share_unless_they_are_the_clients() {
    for (failed, level) in [(4, None), (5, Some(Level::Warning)), (50, Some(Level::Critical))] {
        let mut rig = Rig::new(1);
        rig.requests("m", "a", 100, failed);
        (0..50).for_each(|_| rig.monitor.router.metrics.errors.count(ErrorKind::BadRequest));
        assert_eq!(rig.pass(60).problems.first().map(|problem| problem.level), level);
        assert!(rig.pass(5).well);
    }
}

#[test]
fn missing_metrics_are_a_problem_only_where_there_were_some() {
    let mut rig = Rig::new(1);
    rig.endpoint(0).scraping.lock().fault = Some("HTTP 404".into());
    let summary = rig.pass(5);
    assert!(summary.well && texts(&summary)[0].contains("unmeasured"));
    rig.endpoint(0).scraping.lock().engine = Some("vllm");
    assert!(!rig.pass(5).well);
}

#[test]
fn an_empty_pool_is_failing_only_while_it_is_wanted() {
    let mut rig = Rig::new(0);
    assert_eq!(rig.pass(5).problems[0].level, Level::Warning);
    rig.requests("m", "a", 1, 0);
    assert_eq!(rig.pass(5).problems[0].level, Level::Critical);
}

#[test]
fn the_charts_and_views_hold_a_quarter_of_an_hour() {
    let mut rig = Rig::new(1);
    rig.lists(0, &[Model::base("chat"), Model::adapter("sql", "chat")]);
    let counters = |rig: &Rig, hits, queries| {
        let (prefix_hits, prefix_queries) = (Some(hits), Some(queries));
        let reading = Reading { prefix_hits, prefix_queries, ..Reading::default() };
        rig.endpoint(0).publish(reading, 0, rig.now, Duration::from_secs(9999));
    };
    counters(&rig, 900, 1000);
    rig.requests("chat", "early", 7, 0);
    rig.pass(20 * 60);

    counters(&rig, 925, 1100);
    let series = rig.requests("chat:sql", "late", 10, 2);
    (0..10).for_each(|_| series.first_token[1].observe(0.3));
    rig.pass(5);
    let data = rig.data();
    let history = &data["history"];
    assert_eq!(history["unix_ms"].as_array().unwrap().len(), 180);
    for (column, before, latest) in [
        (&history["requests_per_second"], json!(0.0), 2.0),
        (&history["errors_per_second"]["server_error"], json!(0.0), 0.4),
        (&history["first_token_p50_ms"], Value::Null, 300.0),
        (&history["first_token_p95_ms"], Value::Null, 390.0),
        (&history["reported_hit_rate"], Value::Null, 0.25),
    ] {
        assert_eq!((&column[178], &column[179]), (&before, &json!(latest)));
    }
    let view = |name: &str| {
        let rows = data["traffic"][name].as_array().unwrap().iter();
        Value::from_iter(rows.map(|row| json!([row["name"], row["requests"], row["errors"]])))
    };
    assert_eq!(view("tenants"), json!([["late", 10, 2]]));
    assert_eq!(view("models"), json!([["chat", 0, 0]]));
    assert_eq!(view("adapters"), json!([["sql", 10, 2]]));
}
