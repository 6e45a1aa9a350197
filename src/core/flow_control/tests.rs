use proptest::prelude::*;

use super::*;
use crate::testing::{policy, seeded};

const SECOND: Duration = Duration::from_secs(1);

struct Rig {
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

impl Rig {
    fn new(rules: Arc<Rules>) -> Self {
        let (mut queue, now) = (Queue::new(rules), Instant::now());
        queue.note_endpoints(true, now);
        Self { queue, programs: Programs::default(), now }
    }

    /// A name's first letter is its tenant.
    fn offer(
        &mut self,
        name: &'static str,
        priority: i32,
        due_in: Option<u32>,
    ) -> Option<QueueKey> {
        self.now += Duration::from_millis(1);
        let flow = Flow { fairness_id: name[..1].into(), priority };
        let due_at = due_in.map(|seconds| self.now + seconds * SECOND);
        let item =
            Item { flow, bytes: 400, enqueued_at: self.now, due_at, ttl: None, payload: name };
        self.queue.has_room(&item.flow, item.bytes).then(|| self.queue.push(item))
    }

    fn offer_all(&mut self, names: &'static str) -> usize {
        names.split(' ').filter_map(|name| self.offer(name, 0, None)).count()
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
    let mut rig = Rig::new(rules("", ""));
    for (name, priority) in [("a1", -1), ("b1", 0), ("a2", 0), ("c1", 7), ("b2", 0)] {
        rig.offer(name, priority, None);
    }
    assert_eq!(rig.drain(), "c1 b1 a2 b2 a1");
}

#[test]
fn tenants_take_turns() {
    let mut rig = Rig::new(band_with("round-robin-fairness-policy", "fairnessPolicyRef"));
    rig.offer_all("a1 a2 a3 a4 b1 c1 b2");
    assert_eq!(rig.drain(), "a1 b1 c1 a2 b2 a3 a4");
}

#[test]
fn the_least_served_program_goes_first_until_service_fades() {
    let rules = band_with("program-aware-fairness", "fairnessPolicyRef");
    let Fairness::ProgramAware(rule) = rules.band(0).fairness else { panic!() };
    let mut rig = Rig::new(rules);
    let serve = |rig: &mut Rig, id: &str, tokens| {
        rig.programs.note_dispatch(&id.into(), rule, tokens, SECOND, rig.now);
    };
    serve(&mut rig, "a", 100);
    serve(&mut rig, "b", 200);
    rig.programs.note_output("a", 100, rig.now);
    rig.offer_all("a1 b1 c1");
    assert_eq!(rig.drain(), "c1 b1 a1");

    rig.now += 60 * SECOND;
    assert_eq!(rig.programs.service_of("a", rig.now).round(), 150.0);
    rig.now += 3600 * SECOND;
    assert_eq!(rig.programs.reports(rig.now).count(), 0);
}

#[test]
fn a_reload_orders_those_that_wait_anew() {
    for (kind, expected) in
        [("slo-deadline-ordering-policy", "b1 a2 a1"), ("edf-ordering-policy", "a1 a2 b1")]
    {
        let mut rig = Rig::new(rules("", ""));
        for (name, due_in) in [("a1", None), ("a2", Some(9)), ("b1", Some(2))] {
            rig.offer(name, 0, due_in);
        }
        rig.queue.set_rules(band_with(kind, "orderingPolicyRef"));
        assert_eq!(rig.drain(), expected);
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
        assert_eq!(Rig::new(rules("", block)).offer_all("a1 a2 a3 b1 b2 b3"), expected, "{block}");
    }
}

#[test]
fn an_empty_pool_has_its_own_expiry_and_a_new_endpoint_a_fresh_one() {
    let mut rig = Rig::new(rules("", "defaultRequestTTL: 10s, noEndpointRequestTTL: 5m"));
    rig.queue.note_endpoints(false, rig.now);
    rig.offer_all("a1");
    assert!(!rig.expires_after(299) && rig.expires_after(1));

    rig.offer_all("a2");
    assert!(!rig.expires_after(200));
    rig.queue.note_endpoints(true, rig.now);
    assert!(!rig.expires_after(9) && rig.expires_after(1));

    let mut rig = Rig::new(rules("", "defaultRequestTTL: 0s"));
    rig.offer_all("a1");
    assert_eq!(rig.queue.next_expiry(), None);
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn every_request_leaves_once(steps in prop::collection::vec((0..4usize, -1..2, 0..3usize), 0..60)) {
        let mut rig = Rig::new(band_with("round-robin-fairness-policy", "fairnessPolicyRef"));
        let (mut spots, mut left) = (Vec::new(), 0);
        for (action, priority, which) in steps {
            match action {
                0 => left += usize::from(rig.queue.pop(&rig.programs, rig.now).is_some()),
                1 => left += spots.iter().rev().nth(which).and_then(|&s| rig.queue.remove(s)).iter().count(),
                _ => spots.extend(rig.offer(["a", "b", "c"][which], priority, None)),
            }
        }
        prop_assert_eq!(left + rig.drain().split_whitespace().count(), spots.len());
        prop_assert_eq!(rig.queue.load(), Load::default());
        prop_assert!(rig.queue.bands.is_empty());
    }
}
