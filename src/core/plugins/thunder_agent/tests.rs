use super::*;
use crate::core::{
    flow_control::{Flow, FullReaches, HoldTerms, Item, Programs, Queue},
    scheduler::test_support::*,
};
use crate::testing::found;

const GATE: &str = "featureGates: [flowControl]
flowControl:
  defaultRequestTTL: 0s
  saturationDetector: {pluginRef: t}
  defaultPriorityBand: {fairnessPolicyRef: t}";

/// The queue in front of the scheduler. Sizes are in blocks of 64 tokens, and an endpoint holds 10.
struct Gateway {
    fixture: Fixture,
    queue: Queue<(&'static str, u64)>,
    /// In the order in which they were let go.
    open: Vec<(&'static str, Assignment)>,
}

impl Gateway {
    fn new(endpoints: usize, parameters: &str, rest: &str) -> Self {
        let plugins = format!(
            "[{{type: agent-identity}},
              {{name: t, type: thunder-agent, parameters: {{capacityTokens: 640, {parameters}}}}}]\n{rest}"
        );
        let fixture = Fixture::new(&plugins, endpoints);
        let queue = Queue::new(fixture.policy.queueing.clone().unwrap_or_default());
        Self { fixture, queue, open: Vec::new() }
    }

    fn gated(endpoints: usize) -> Self {
        Self::new(endpoints, "headWaitStarvationMs: 100000", GATE)
    }

    /// Returns where the turn went, unless it waits.
    fn send(&mut self, session: &'static str, blocks: u64) -> Option<usize> {
        let flow = Flow { fairness_id: session.into(), priority: 0 };
        let (enqueued_at, payload) = (self.fixture.now, (session, blocks));
        let (due_at, ttl, hold) = (None, None, None);
        self.queue.push(Item { flow, bytes: 0, enqueued_at, due_at, ttl, hold, payload });
        self.wait(0).contains(&session).then(|| self.place_of(session))
    }

    fn place_of(&self, session: &str) -> usize {
        index_of(&self.open.iter().rfind(|(name, _)| *name == session).unwrap().1)
    }

    /// Returns the sessions that go after that time.
    fn wait(&mut self, seconds: u64) -> Vec<&'static str> {
        self.fixture.now += Duration::from_secs(seconds);
        let (mut full, now, before) = (FullReaches::default(), self.fixture.now, self.open.len());
        let mut offer = |item: &mut Item<(&'static str, u64)>, _: Option<&FullReaches>| {
            self.fixture.headers = vec![("session-id", item.payload.0)];
            let terms = HoldTerms { queued_at: Some(item.enqueued_at), ..HoldTerms::default() };
            match self.fixture.offer(prompt(1, item.payload.1 - 1, 0), terms) {
                Err(Unassigned::MustWait(wait)) => Err(wait),
                verdict => Ok(verdict.unwrap()),
            }
        };
        let programs = Programs::default();
        while let Some((item, verdict)) = self.queue.settle(&mut full, &programs, now, &mut offer) {
            self.open.push((item.payload.0, verdict.unwrap()));
        }
        self.open[before..].iter().map(|(session, _)| *session).collect()
    }

    fn end_with(&mut self, session: &str, outcome: Outcome) {
        let at = self.open.iter().position(|(name, _)| *name == session).unwrap();
        self.fixture.finish(self.open.remove(at).1, outcome);
    }

    fn serve(&mut self, session: &'static str, blocks: u64) -> usize {
        let place = self.send(session, blocks).unwrap();
        self.end_with(session, RAN);
        place
    }

    /// The values of a family, in the order of its labels.
    fn metric(&self, name: &str) -> Vec<u64> {
        let gate = self.fixture.policy.session_gate.as_ref().unwrap();
        let all = gate.series(&self.fixture.pool.members(), self.fixture.now).into_iter();
        let named = all.filter(|metric| metric.suffix.ends_with(name));
        let value = |metric: PluginMetric| match metric.value {
            MetricValue::Counter(count) => count,
            MetricValue::Histogram { counts, .. } => counts.iter().sum(),
            MetricValue::Gauge(level) => level as u64,
        };
        named.map(value).collect()
    }
}

#[test]
fn a_new_session_takes_the_most_free_room_or_waits_and_the_admitted_always_go_home() {
    let mut gateway = Gateway::gated(2);
    let (a, b) = (gateway.serve("a", 7), gateway.serve("b", 5));
    assert_ne!(a, b);
    assert_eq!(gateway.serve("c", 3), b);
    assert_eq!(gateway.send("large", 4), None);
    assert_eq!(gateway.send("small", 3), Some(a));
    assert_eq!((gateway.serve("a", 20), gateway.serve("b", 20)), (a, b));
    assert!(gateway.send(" ", 50).is_some());
    assert_eq!(gateway.metric("releases_total"), [3, 0, 4]);
    assert_eq!(gateway.metric("sessions"), [1, 3, 0]);
}

#[test]
fn only_as_many_are_paused_as_must_be_longest_idle_first_and_none_within_the_lease() {
    let mut gateway = Gateway::gated(1);
    for session in ["oldest", "older", "old"] {
        gateway.serve(session, 3);
        gateway.wait(1);
    }
    assert_eq!(gateway.send("new", 5), None);
    assert!(gateway.wait(27).is_empty());
    assert_eq!(gateway.metric("pauses_total"), [0]);
    assert_eq!(gateway.wait(10), ["new"]);
    assert_eq!(gateway.metric("sessions"), [1, 1, 2]);
    assert_eq!((gateway.send("old", 3), gateway.send("older", 3)), (Some(0), None));
    assert_eq!(gateway.metric("delayed_dispatches_total"), [0, 0, 1]);
}

#[test]
fn an_admitted_sessions_growth_pauses_others_and_a_paused_one_waits_for_its_own_endpoint() {
    let mut gateway = Gateway::gated(2);
    let other = gateway.serve("other", 5);
    let home = gateway.serve("idle", 4);
    assert_eq!(gateway.serve("growing", 4), home);
    gateway.wait(30);
    assert_eq!(gateway.serve("growing", 8), home);
    assert_eq!(gateway.metric("pauses_total"), [1]);
    assert_eq!((gateway.send("idle", 4), gateway.send("new", 4)), (None, Some(other)));
    assert_eq!(gateway.wait(30), ["idle"]);
    assert_eq!((gateway.place_of("idle"), gateway.metric("resumes_total")), (home, vec![1]));
}

#[test]
fn the_paused_go_before_the_new_and_the_small_before_the_large() {
    let mut gateway = Gateway::gated(1);
    gateway.serve("paused", 4);
    gateway.wait(30);
    gateway.serve("whole", 10);
    for (session, blocks) in [("large", 5), ("middle", 3), ("small", 2), ("paused", 4)] {
        assert_eq!(gateway.send(session, blocks), None);
    }
    assert_eq!(gateway.wait(30), ["paused", "small", "middle"]);
}

#[test]
fn after_the_longest_wait_a_turn_goes_even_behind_a_smaller_one_unless_that_is_off() {
    for (longest, expected) in [(100_000, &["large"][..]), (0, &[])] {
        let mut gateway = Gateway::new(1, &format!("headWaitStarvationMs: {longest}"), GATE);
        gateway.send("running", 10);
        gateway.send("large", 5);
        gateway.wait(99);
        assert_eq!(gateway.send("small", 1), None);
        assert_eq!(gateway.wait(1), expected);
        assert_eq!(gateway.metric("starvation_promotions_total"), [expected.len() as u64]);
    }
}

#[test]
fn a_second_turn_follows_once_its_session_is_admitted() {
    let mut gateway = Gateway::gated(1);
    gateway.serve("whole", 10);
    assert_eq!([gateway.send("twice", 7), gateway.send("twice", 7)], [None, None]);
    assert_eq!(gateway.wait(30), ["twice", "twice"]);
    assert_eq!(gateway.metric("working_set_tokens"), [14 * 64]);
}

#[test]
fn sizes_come_from_usage_and_capacity_from_the_engine() {
    let mut gateway = Gateway::new(1, "utilThreshold: 0.5", GATE);
    gateway.fixture.report(0, Reading { capacity_tokens: Some(2000), ..waiting(0) });
    assert_eq!(gateway.send("oversized", 100), Some(0));
    let usage = Outcome::Ran { input_tokens: Some(800), output_tokens: 72, cached_tokens: None };
    gateway.end_with("oversized", usage);
    assert_eq!(gateway.metric("_tokens"), [872, 2000]);
    assert_eq!((gateway.send("over", 3), gateway.send("exact", 2)), (None, Some(0)));
}

#[test]
fn a_session_is_new_again_once_its_endpoint_leaves_or_it_is_forgotten() {
    let mut gateway = Gateway::gated(2);
    let (gone, stays) = (gateway.serve("moved", 6), gateway.serve("staying", 6));
    assert_ne!(gone, stays);
    gateway.fixture.pool.replace([found(stays)]);
    assert_eq!(gateway.send("moved", 1), None);
    assert_eq!(gateway.wait(30), ["moved"]);
    gateway.wait(3601);
    assert_eq!(gateway.metric("sessions"), [1, 0, 0]);
    assert_eq!(gateway.metric("working_set_tokens"), [6 * 64]);
}

#[test]
fn as_a_scorer_alone_it_keeps_sessions_home_and_nothing_waits() {
    let mut gateway = Gateway::new(4, "idleLeaseSeconds: 0", "");
    for session in ["a", "b", "c", "d", "e"] {
        let home = gateway.serve(session, 10);
        assert!((0..8).all(|_| gateway.serve(session, 10) == home));
    }
    gateway.fixture.headers = vec![("session-id", "unknown")];
    assert_eq!(gateway.fixture.scores(prompt(1, 0, 0)), [0.0; 4]);
    assert_eq!(gateway.metric("sessions"), [0, 5, 0]);
}

#[test]
fn only_the_latest_sessions_are_remembered() {
    let (mut ledger, now) = (Ledger::default(), Instant::now());
    let endpoint = crate::testing::pool_of(1).members()[0].id;
    (0..=200_000)
        .for_each(|session| ledger.start(SessionTurn { session, tokens: 1 }, endpoint, now));
    assert_eq!((ledger.session(0).is_none(), ledger.tokens_on(endpoint)), (true, 200_000));
}
