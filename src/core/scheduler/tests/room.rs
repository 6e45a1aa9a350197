//! The queue and the pick, together.

use std::sync::atomic::Ordering::Relaxed;

use proptest::prelude::*;

use super::*;
use crate::core::{
    flow_control::{FullReaches, Item, Programs, Queue},
    health::Fault,
};
use crate::testing::seeded;

const ADDRESSES: [&str; 4] =
    ["127.0.0.1:8000", "127.0.0.1:8001", "127.0.0.1:8002", "127.0.0.1:8003"];

const STATIC: &str = "type: static-usage-limit-policy";
const HOLDBACK: &str = "type: priority-holdback-policy, parameters: {minCeiling: 0.5}";
const REFLECTIVE: &str = "type: soft-reflective-ceiling-policy";

/// Gives a request the priority 1, where others have 0.
const HIGH: u8 = 0b1_0000;

/// A queue in front of a scheduler. A request is the set of endpoints that it may use, as bits.
struct Gateway {
    fixture: Fixture,
    queue: Queue<u8>,
    waiting: Vec<u8>,
    open: Vec<Assignment>,
    arrivals: u64,
    refused: usize,
}

fn limited(limit: u32) -> String {
    format!("{{name: d, type: concurrency-detector, parameters: {{maxConcurrency: {limit}}}}}")
}

impl Gateway {
    fn new(detector: &str, endpoints: usize) -> Self {
        Self::under(STATIC, detector, endpoints)
    }

    fn under(ceilings: &str, detector: &str, endpoints: usize) -> Self {
        let config = format!(
            "[{detector}, {{type: header-based-testing-filter, name: f}}, {{type: usher-cost-scorer, name: s}},
             {{type: prefix-cache-affinity-filter, name: a}}, {{type: round-robin-fairness-policy, name: r}},
             {{name: c, {ceilings}}}]
featureGates: [flowControl]
flowControl: {{saturationDetector: {{pluginRef: d}}, defaultPriorityBand: {{fairnessPolicyRef: r}},
  usageLimitPolicyPluginRef: c}}
schedulingProfiles: [{{name: p, plugins: [{{pluginRef: f}}, {{pluginRef: a}}, {{pluginRef: s}}]}}]"
        );
        let mut fixture = Fixture::new(&config, endpoints);
        let priorities = [("high".into(), 1)].into();
        fixture.scheduler.pool_rules = Arc::new(Rules { priorities, ..Rules::default() });
        let queue = Queue::new(fixture.policy.queueing.clone().unwrap());
        Self { fixture, queue, waiting: Vec::new(), open: Vec::new(), arrivals: 0, refused: 0 }
    }

    fn arrive(&mut self, count: usize, allowed: u8) {
        for _ in 0..count {
            let flow = Flow {
                fairness_id: (allowed % 3).to_string().into(),
                priority: (allowed / HIGH).into(),
            };
            let enqueued_at = self.fixture.now;
            let (due_at, ttl) = (None, None);
            self.queue.push(Item {
                flow,
                bytes: 0,
                enqueued_at,
                due_at,
                ttl,
                hold: None,
                payload: allowed,
            });
            self.waiting.push(allowed);
            self.settle();
        }
    }

    fn settle(&mut self) {
        let (mut full, now) = (FullReaches::default(), self.fixture.now);
        let mut offer = |item: &mut Item<u8>, _: Option<&FullReaches>| {
            let allowed = (0..4).filter(|at| item.payload >> at & 1 == 1).map(|at| ADDRESSES[at]);
            let list = Vec::from_iter(allowed).join(",").leak();
            self.fixture.headers = vec![("test-epp-endpoint-selection", list)];
            self.fixture.priority = item.flow.priority;
            self.arrivals += 1;
            match self.fixture.try_send(prompt(1, 9, self.arrivals)) {
                Err(Unassigned::MustWait(wait)) => Err(wait),
                verdict => Ok(verdict),
            }
        };
        while let Some((item, verdict)) =
            self.queue.settle(&mut full, &Programs::default(), now, &mut offer)
        {
            let position = self.waiting.iter().position(|&allowed| allowed == item.payload);
            self.waiting.swap_remove(position.unwrap());
            let verdict = verdict.ok().and_then(Result::ok);
            self.refused += usize::from(verdict.is_none());
            self.open.extend(verdict);
        }
    }

    fn end(&mut self, position: usize, fault: Option<Fault>) {
        let assignment = self.open.remove(position);
        end(&mut self.fixture.scheduler, assignment, fault, self.fixture.now);
        self.settle();
    }

    fn held(&self) -> [usize; 4] {
        [0, 1, 2, 3].map(|index| self.open.iter().filter(|open| index_of(open) == index).count())
    }
}

#[test]
fn one_endpoint_with_a_long_queue_does_not_hold_up_the_idle_ones() {
    let mut gateway = Gateway::new("{name: d, type: utilization-detector}", 4);
    gateway.fixture.report(0, waiting(40));
    gateway.arrive(20, 0b1111);
    assert_eq!((gateway.held(), gateway.waiting.len()), ([0, 5, 5, 5], 5));
}

#[test]
fn an_endpoint_that_flaps_drains_in_view_and_keeps_its_limit() {
    let mut gateway = Gateway::new(&limited(4), 1);
    gateway.arrive(20, 1);
    for _ in 0..3 {
        gateway.fixture.pool.replace([]);
        gateway.settle();
        assert_eq!(states(&mut gateway.fixture), ["draining"]);
        gateway.fixture.pool.replace([found(0)]);
        gateway.settle();
    }
    assert_eq!(gateway.held()[0], 4);
    gateway.fixture.pool.replace([]);
    (0..4).for_each(|_| gateway.end(0, None));
    assert_eq!(states(&mut gateway.fixture), [""; 0]);
}

#[test]
fn an_ejected_endpoint_is_probed_while_the_rest_are_full() {
    let mut gateway = Gateway::new(&limited(2), 2);
    gateway.fixture.pool.members()[0].device_losses.fetch_add(1, Relaxed);
    gateway.arrive(9, 0b11);
    assert_eq!(gateway.held(), [0, 2, 0, 0]);
    gateway.fixture.now += Duration::from_secs(1);
    gateway.settle();
    assert_eq!(gateway.held(), [1, 2, 0, 0]);
    gateway.end(2, None);
    assert_eq!(gateway.held(), [2, 2, 0, 0]);
}

#[test]
fn requests_wait_for_the_endpoints_that_a_filter_leaves_and_others_pass_them() {
    let mut gateway = Gateway::new(&limited(4), 4);
    gateway.arrive(40, 0b0111);
    assert_eq!((gateway.held(), gateway.waiting.len()), ([4, 4, 4, 0], 28));
    gateway.arrive(1, 0b1110);
    assert_eq!((gateway.held(), gateway.refused), ([4, 4, 4, 1], 0));
}

#[test]
fn the_queue_sends_a_frozen_endpoint_three_requests() {
    let mut gateway = Gateway::new(&limited(16), 2);
    gateway.fixture.pool.members()[0].is_silent.store(true, Relaxed);
    gateway.arrive(40, 0b11);
    assert_eq!(gateway.held(), [3, 16, 0, 0]);
}

#[test]
fn requests_wait_for_an_endpoint_that_is_unconfirmed_loading_or_asleep() {
    let mut gateway = Gateway::new(&limited(16), 1);
    let endpoint = gateway.fixture.pool.members()[0].clone();
    endpoint.is_unconfirmed.store(true, Relaxed);
    gateway.arrive(4, 1);
    endpoint.is_loading.store(true, Relaxed);
    endpoint.is_unconfirmed.store(false, Relaxed);
    gateway.arrive(4, 1);
    gateway.fixture.report(0, Reading { halted: Some("is asleep"), ..waiting(0) });
    endpoint.is_loading.store(false, Relaxed);
    gateway.arrive(4, 1);
    assert_eq!(gateway.waiting.len(), 12);
    gateway.fixture.report(0, waiting(0));
    gateway.settle();
    assert_eq!(gateway.held()[0], 12);
}

#[test]
fn a_retry_does_not_take_the_room_that_it_left_on_a_hung_endpoint() {
    let mut gateway = Gateway::new(&limited(1), 2);
    gateway.arrive(2, 0b11);
    gateway.fixture.conversation = gateway.open[0].features.identity.map(|own| own.conversation);
    gateway.end(0, Some(Fault::Left));
    gateway.arrive(1, 0b11);
    assert_eq!((gateway.open.len(), gateway.waiting.len()), (1, 1));
}

#[test]
fn holdback_keeps_room_for_the_higher_priority() {
    // With a limit of 1, half of each endpoint cannot be kept, so half of the endpoints are.
    for (limit, low) in [(4, 8), (1, 2)] {
        let mut gateway = Gateway::under(HOLDBACK, &limited(limit), 4);
        gateway.arrive(20, 0b1111);
        assert_eq!(gateway.open.len(), low);
        assert!(gateway.held().iter().all(|&count| count <= 2));
        gateway.arrive(low + 1, HIGH | 0b1111);
        assert_eq!((gateway.open.len(), gateway.waiting.len()), (2 * low, 21 - low));
    }
}

#[test]
fn holdback_counts_only_the_endpoints_that_a_request_may_use_and_none_as_over_full() {
    let mut gateway = Gateway::under(HOLDBACK, &limited(4), 4);
    gateway.arrive(8, HIGH | 0b0011);
    gateway.arrive(9, 0b1100);
    assert_eq!(gateway.held(), [4, 4, 2, 2]);

    let mut gateway = Gateway::under(HOLDBACK, "{name: d, type: utilization-detector}", 4);
    gateway.fixture.report(0, waiting(40));
    gateway.arrive(9, 0b1111);
    assert_eq!(gateway.open.len(), 5);
}

#[test]
fn a_reflective_ceiling_slows_the_lower_priority_and_leaves_no_room_unused() {
    let mut gateway = Gateway::under(REFLECTIVE, &limited(20), 2);
    gateway.arrive(14, HIGH | 1);
    gateway.arrive(9, 1);
    gateway.arrive(1, HIGH | 1);
    gateway.arrive(1, 0b10);
    assert_eq!(gateway.held()[..2], [16, 1]);
    let intervals = [17, 18, 19, 20].map(|count| {
        let since = gateway.fixture.now;
        while gateway.held()[0] < count {
            gateway.fixture.now = gateway.queue.next_expiry().unwrap();
            gateway.settle();
        }
        (gateway.fixture.now - since).as_millis()
    });
    assert_eq!(intervals, [4, 6, 9, 19]);
}

#[test]
fn a_stale_endpoint_is_full_or_is_used_only_if_all_are_stale() {
    for (policy, when_all_are_stale) in [("saturated", 5), ("ignore", 20)] {
        let parameters = format!("{{stalenessPolicy: {policy}, headroom: 0.2}}");
        let detector = format!("{{name: d, type: utilization-detector, parameters: {parameters}}}");
        let mut gateway = Gateway::new(&detector, 2);
        gateway.fixture.now += Duration::from_millis(201);
        gateway.fixture.report(1, waiting(0));
        gateway.arrive(20, 0b11);
        assert_eq!(gateway.held()[..2], [0, 5]);
        gateway.fixture.now += Duration::from_millis(201);
        gateway.settle();
        assert_eq!(gateway.open.len(), when_all_are_stale);
    }
}

proptest! {
    #![proptest_config(seeded(90))]

    #[test]
    fn no_request_waits_beside_room_and_no_endpoint_passes_its_limit(
        limit in 1..5u32,
        ceilings in prop::sample::select(&[STATIC, HOLDBACK, REFLECTIVE][..]),
        steps in prop::collection::vec((0..12u8, 1..16u8), 1..150),
    ) {
        let mut gateway = Gateway::under(ceilings, &limited(limit), 4);
        let mut members = 0b1111;
        for (action, choice) in steps {
            let (index, open) = (usize::from(choice % 4), gateway.open.len());
            let member = gateway.fixture.pool.find(target(index).address);
            match action {
                0..=4 => gateway.arrive(1, choice | (action % 2 * HIGH)),
                5 | 6 if open > 0 => gateway.end(usize::from(choice) % open, None),
                7 if open > 0 => gateway.end(0, Some(Fault::Status(500))),
                8 => {
                    members ^= 1 << index;
                    gateway.fixture.pool.replace((0..4).filter(|at| members >> at & 1 == 1).map(found));
                }
                9 => member.iter().for_each(|member| _ = member.device_losses.fetch_add(1, Relaxed)),
                10 => member.iter().for_each(|member| _ = member.is_refusing.fetch_not(Relaxed)),
                _ => gateway.fixture.now += Duration::from_millis(200) * choice.into(),
            }
            gateway.settle();
            // A request that is slowed does wait beside room, but the queue knows until when.
            let is_soon = |at, now| at < now + Duration::from_millis(20);
            while let Some(at) = gateway.queue.next_expiry().filter(|&at| is_soon(at, gateway.fixture.now)) {
                gateway.fixture.now = at;
                gateway.settle();
            }

            let held = gateway.held();
            prop_assert!(held.iter().all(|&count| count <= limit as usize), "{held:?}");
            for &request in &gateway.waiting {
                // The load of each endpoint that it may use, and whether that endpoint is in use.
                let loads = Vec::from_iter(gateway.fixture.scheduler.endpoints.iter().filter_map(|state| {
                    let index = usize::from(state.endpoint.target.address.port() - 8000);
                    let is_usable = state.health.is_available() && !state.health.is_set_aside();
                    (request >> index & 1 == 1).then_some((held[index], is_usable))
                }));
                let usable = Vec::from_iter(loads.iter().filter(|load| load.1).map(|load| load.0));
                // One that is set aside joins the mean while it is due a probe, and may be full.
                let aside = loads.len() - usable.len();
                let taken = usable.iter().sum::<usize>() + aside * limit as usize;
                let capacity = loads.len() * limit as usize;
                let is_held_back = ceilings == HOLDBACK && request < HIGH && 2 * taken >= capacity;
                prop_assert!(is_held_back || taken == capacity, "{request:b} beside {held:?}");
            }
        }
    }
}
