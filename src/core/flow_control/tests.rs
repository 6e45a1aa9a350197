use proptest::prelude::*;

use super::*;
use crate::testing::{policy, seeded};

const SECOND: Duration = Duration::from_secs(1);

struct Fixture {
    queue: Queue<&'static str>,
    programs: Programs,
    now: Instant,
}

fn rules(plugin: &str, block: &str) -> Arc<Rules> {
    let config =
        format!("featureGates: [flowControl]\nplugins: [{plugin}]\nflowControl: {{{block}}}");
    policy(&config).queueing.clone().unwrap()
}

fn band_with(kind: &str, key: &str) -> Arc<Rules> {
    rules(&format!("{{type: {kind}}}"), &format!("defaultPriorityBand: {{{key}: {kind}}}"))
}

impl Fixture {
    fn new(rules: Arc<Rules>) -> Self {
        let (mut queue, now) = (Queue::new(rules), Instant::now());
        queue.note_endpoints(true, now);
        Self { queue, programs: Programs::default(), now }
    }

    /// Queues a request if there is room. The first letter of `name` is its tenant.
    fn push(&mut self, name: &'static str, priority: i32, due_in: Option<u32>) -> Option<QueueKey> {
        self.now += Duration::from_millis(1);
        let flow = Flow { fairness_id: name[..1].into(), priority };
        let due_at = due_in.map(|seconds| self.now + seconds * SECOND);
        let item = Item {
            flow,
            bytes: 400,
            enqueued_at: self.now,
            due_at,
            ttl: None,
            hold: None,
            payload: name,
        };
        self.queue.has_room(&item.flow, item.bytes).then(|| self.queue.push(item))
    }

    fn push_all(&mut self, names: &'static str) -> usize {
        names.split(' ').filter_map(|name| self.push(name, 0, None)).count()
    }

    fn drain(&mut self) -> String {
        let popped = std::iter::from_fn(|| self.queue.pop(&self.programs, self.now));
        Vec::from_iter(popped.map(|item| item.payload)).join(" ")
    }

    fn expires_after(&mut self, seconds: u32) -> bool {
        self.now += seconds * SECOND;
        self.queue.pop_expired(self.now).is_some()
    }
}

#[test]
fn priority_comes_before_arrival() {
    let mut fixture = Fixture::new(rules("", ""));
    for (name, priority) in [("a1", -1), ("b1", 0), ("a2", 0), ("c1", 7), ("b2", 0)] {
        fixture.push(name, priority, None);
    }
    assert_eq!(fixture.drain(), "c1 b1 a2 b2 a1");
}

#[test]
fn tenants_take_turns() {
    let mut fixture = Fixture::new(band_with("round-robin-fairness-policy", "fairnessPolicyRef"));
    fixture.push_all("a1 a2 a3 a4 b1 c1 b2");
    assert_eq!(fixture.drain(), "a1 b1 c1 a2 b2 a3 a4");
}

#[test]
fn the_least_served_program_goes_first_until_service_fades() {
    let rules = band_with("program-aware-fairness", "fairnessPolicyRef");
    let Fairness::ProgramAware(rule) = rules.band(0).fairness else { panic!() };
    let mut fixture = Fixture::new(rules);
    let serve = |fixture: &mut Fixture, id: &str, tokens| {
        fixture.programs.note_dispatch(&id.into(), rule, tokens, SECOND, fixture.now);
    };
    serve(&mut fixture, "a", 100);
    serve(&mut fixture, "b", 200);
    fixture.programs.note_end("a", 100, fixture.now);
    fixture.programs.note_end("b", 0, fixture.now);
    fixture.push_all("a1 b1 c1");
    assert_eq!(fixture.drain(), "c1 b1 a1");

    fixture.now += 60 * SECOND;
    assert_eq!(fixture.programs.service_of("a", fixture.now).round(), 150.0);
    fixture.now += 3600 * SECOND;
    assert_eq!(fixture.programs.reports(fixture.now).count(), 0);
}

#[test]
fn the_deepest_program_goes_first_unless_it_was_idle_or_another_has_long_waited() {
    let plugin = "{name: p, type: program-aware-fairness, parameters: {strategy: turn-priority}}";
    let rules = rules(plugin, "defaultPriorityBand: {fairnessPolicyRef: p}");
    let Fairness::ProgramAware(rule) = rules.band(0).fairness else { panic!() };
    let mut fixture = Fixture::new(rules);
    // The last turn of b is still running.
    for (id, has_ended) in [("a", true), ("a", true), ("a", true), ("b", true), ("b", false)] {
        fixture.programs.note_dispatch(&id.into(), rule, 1, SECOND, fixture.now);
        if has_ended {
            fixture.programs.note_end(id, 1, fixture.now);
        }
    }
    fixture.push_all("d1 c1 b1 a1");
    assert_eq!(fixture.drain(), "a1 b1 d1 c1");

    fixture.push_all("c2");
    fixture.now += 50 * SECOND;
    fixture.push_all("b2 a2");
    // A request's own wait does not make its program idle.
    fixture.now += 100 * SECOND;
    assert_eq!(fixture.drain(), "a2 c2 b2");

    fixture.push_all("c3 a3 b3");
    assert_eq!(fixture.drain(), "b3 c3 a3");
    assert!(fixture.programs.reports(fixture.now).all(|report| report.service_tokens.is_none()));
}

#[test]
fn a_reload_orders_those_that_wait_anew() {
    let cases = [("slo-deadline-ordering-policy", "b1 a2 a1"), ("edf-ordering-policy", "a1 a2 b1")];
    for (kind, expected) in cases {
        let mut fixture = Fixture::new(rules("", ""));
        for (name, due_in) in [("a1", None), ("a2", Some(9)), ("b1", Some(2))] {
            fixture.push(name, 0, due_in);
        }
        fixture.queue.set_rules(band_with(kind, "orderingPolicyRef"));
        assert_eq!(fixture.drain(), expected);
    }
}

#[test]
fn each_limit_holds() {
    for (block, expected) in [
        ("maxRequests: 3", 3),
        ("maxBytes: 1k", 2),
        ("maxBytes: '1.6Ki'", 4),
        ("maxBytes: 0, maxRequests: '0'", 6),
        ("priorityBands: [{priority: 0, maxRequests: 1}]", 1),
        ("priorityBands: [{priority: 1, maxRequests: 1}]", 6),
        ("defaultPriorityBand: {maxBytes: 1200}", 3),
        ("defaultPriorityBand: {maxRequestsPerFlow: 2}", 4),
        ("defaultPriorityBand: {maxBytesPerFlow: 400}", 2),
    ] {
        assert_eq!(
            Fixture::new(rules("", block)).push_all("a1 a2 a3 b1 b2 b3"),
            expected,
            "{block}"
        );
    }
}

#[test]
fn an_empty_pool_has_its_own_expiry_and_a_new_endpoint_a_fresh_one() {
    let mut fixture = Fixture::new(rules("", "defaultRequestTTL: 10s, noEndpointRequestTTL: 5m"));
    fixture.queue.note_endpoints(false, fixture.now);
    fixture.push_all("a1");
    assert!(!fixture.expires_after(299) && fixture.expires_after(1));

    fixture.push_all("a2");
    assert!(!fixture.expires_after(200));
    fixture.queue.note_endpoints(true, fixture.now);
    assert!(!fixture.expires_after(9) && fixture.expires_after(1));

    let mut fixture = Fixture::new(rules("", "defaultRequestTTL: 0s"));
    fixture.push_all("a1");
    assert_eq!(fixture.queue.next_expiry(), None);
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn every_request_leaves_once(steps in prop::collection::vec((0..4usize, -1..2, 0..3usize), 0..60)) {
        let mut fixture = Fixture::new(band_with("round-robin-fairness-policy", "fairnessPolicyRef"));
        let (mut keys, mut left) = (Vec::new(), 0);
        for (action, priority, which) in steps {
            match action {
                0 => left += usize::from(fixture.queue.pop(&fixture.programs, fixture.now).is_some()),
                1 => left += keys.iter().rev().nth(which).and_then(|&s| fixture.queue.remove(s)).iter().count(),
                _ => keys.extend(fixture.push(["a", "b", "c"][which], priority, None)),
            }
        }
        prop_assert_eq!(left + fixture.drain().split_whitespace().count(), keys.len());
        prop_assert_eq!(fixture.queue.load(), Load::default());
        prop_assert!(fixture.queue.bands.is_empty());
    }
}
