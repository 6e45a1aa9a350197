//! Flow control: the one queue, for requests whose endpoints are full and for those that are held.
//!
//! The queue's lock is held until a pick is counted. It is taken before the scheduler's, never after.

use std::{
    future::pending,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll},
    time::{Duration, Instant},
};

use futures_util::FutureExt as _;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::sleep_until,
};

use super::{InFlightGuard, RouteRequest, Router, holds::HoldLog};
use crate::core::{
    flow_control::{
        Dropped, Fairness, FullReaches, Hold, HoldTerms, Item, Load, Programs, Queue, QueueKey,
        Rules, Wait,
    },
    scheduler::{Policy, Unassigned},
};
use crate::telemetry::{HoldEnd, QueueOutcome};

/// After a look that let nothing go, the queue rests this many times as long as the look took. In a
/// large pool, scrapes would otherwise keep it looking.
const REST_FACTOR: u32 = 30;

#[derive(Debug)]
pub struct FlowController {
    queue: Mutex<Queue<Waiter>>,
    pub programs: Mutex<Programs>,
    has_waiters: AtomicBool,
    is_draining: AtomicBool,
    is_closed: AtomicBool,
    hold_log: HoldLog,
    wakeup: Notify,
}

#[derive(Debug)]
struct Waiter {
    request: RouteRequest,
    verdict: oneshot::Sender<Verdict>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    Unassigned(Unassigned),
    Dropped(Dropped),
}

pub type Verdict = Result<InFlightGuard, Rejection>;

#[expect(clippy::large_enum_variant, reason = "it is matched at once")]
pub enum Admission {
    Decided(Verdict),
    Waiting(Ticket),
}

impl FlowController {
    pub fn new(policy: &Policy) -> Self {
        Self {
            queue: Mutex::new(Queue::new(policy.queueing.clone().unwrap_or_default())),
            programs: Mutex::default(),
            has_waiters: AtomicBool::new(false),
            is_draining: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            hold_log: HoldLog::default(),
            wakeup: Notify::new(),
        }
    }

    /// Wakes the queue's task after an event that may have made room.
    pub fn wake(&self) {
        if self.has_waiters() {
            self.wakeup.notify_one();
        }
    }

    pub(super) fn has_waiters(&self) -> bool {
        self.has_waiters.load(SeqCst)
    }

    /// The queue's total load, and its load at each priority.
    pub fn loads(&self) -> (Load, Vec<(i32, Load)>) {
        let queue = self.queue.lock();
        (queue.load(), queue.band_loads())
    }

    pub fn set_rules(&self, rules: Option<Arc<Rules>>) {
        self.queue.lock().set_rules(rules.unwrap_or_default());
        self.wake();
    }

    /// Visits the requests by priority and then by arrival, each with its hold if it has one.
    pub fn for_each_waiting(&self, mut visit: impl FnMut(&RouteRequest, Option<Hold>)) {
        self.queue.lock().items().for_each(|item| visit(&item.payload.request, item.hold));
    }

    /// Lets the held requests go, so that they can end before the process does.
    pub fn stop_holding(&self) {
        self.is_draining.store(true, SeqCst);
        self.wake();
    }

    /// Closes the queue: a request that would have to wait is refused.
    pub fn close(&self) {
        self.stop_holding();
        self.is_closed.store(true, SeqCst);
        self.wakeup.notify_one();
    }
}

impl Router {
    /// Dispatches, queues or rejects a request. `claim_buffer` reserves memory for a queued body.
    pub fn admit(
        self: &Arc<Self>,
        mut request: RouteRequest,
        claim_buffer: impl FnOnce() -> bool,
        now: Instant,
    ) -> Admission {
        let (features, mut full) = (&request.features, FullReaches::default());
        let is_gated = features.policy.queueing.is_some() && features.has_body;
        if !is_gated
            && !self.flow_control.has_waiters()
            && let Ok(verdict) = self.offer(&mut request, Some(&full), None, now)
        {
            return Admission::Decided(verdict);
        }
        let started = Instant::now();
        let series = Arc::clone(&request.series);
        let mut queue = self.flow_control.queue.lock();
        // Those that wait go first. Any room that they leave is room that they cannot use.
        while self.settle_next(&mut queue, &mut full, now) {}
        let wait = match self.offer(&mut request, Some(&full), None, now) {
            Ok(verdict) if !is_gated => return Admission::Decided(verdict),
            Ok(verdict) => {
                series.queue.count_enqueue(QueueOutcome::NotYetFinalized, started.elapsed());
                let verdict = self.count_release(&queue, &request, verdict, Duration::ZERO, now);
                self.metrics.dispatch_cycle.observe_time(started.elapsed());
                return Admission::Decided(verdict);
            }
            Err(wait) => wait,
        };
        let has_endpoints = self.note_endpoints(&mut queue, now);
        let (flow, bytes, hold) = (request.queue_flow(), request.bytes, wait.hold());
        let dropped = if self.flow_control.is_closed.load(SeqCst) {
            Some(Dropped::ShuttingDown)
        } else {
            let is_full = !queue.has_room(&flow, bytes) || !claim_buffer();
            is_full.then_some(Dropped::Full { has_endpoints })
        };
        if let Some(dropped) = dropped {
            if let Some(Ok(verdict)) = hold.map(|_| self.offer(&mut request, None, hold, now)) {
                return Admission::Decided(self.end_hold(verdict, HoldEnd::NoSpace, None));
            }
            let dropped = self.for_its_model(dropped, &request, now);
            series.queue.count_enqueue(dropped.into(), started.elapsed());
            series.queue.count_outcome(dropped.into(), Default::default());
            return Admission::Decided(Err(Rejection::Dropped(dropped)));
        }

        let (verdict, receiver) = oneshot::channel();
        let (due_at, ttl) = (request.due_at, request.headers.queue_ttl());
        let payload = Waiter { request: RouteRequest { queued_at: Some(now), ..request }, verdict };
        let key = queue.push(Item { flow, bytes, enqueued_at: now, due_at, ttl, hold, payload });
        queue.note_wait(key, wait);
        series.queue.join(bytes);
        series.queue.count_enqueue(QueueOutcome::NotYetFinalized, started.elapsed());
        self.flow_control.has_waiters.store(true, SeqCst);
        self.has_requests.notify_one();
        self.flow_control.wake();
        Admission::Waiting(Ticket { router: Arc::clone(self), key, receiver })
    }

    pub async fn run_queue(self: Arc<Self>) {
        loop {
            let mut looked_at = Instant::now();
            while self.settle_one(looked_at) {
                tokio::task::coop::consume_budget().await;
                looked_at = Instant::now();
            }
            let rest = (looked_at.elapsed() * REST_FACTOR).min(Duration::from_millis(20));
            if rest >= Duration::from_millis(2) {
                tokio::time::sleep(rest).await;
            }
            let expiry = self.flow_control.queue.lock().next_expiry();
            let expired = async {
                match expiry {
                    Some(at) => sleep_until(at.into()).await,
                    None => pending().await,
                }
            };
            tokio::select! {
                () = self.flow_control.wakeup.notified() => {}
                () = expired => {}
            }
        }
    }

    /// Gives one waiting request its verdict. False if none can have one yet.
    pub fn settle_one(self: &Arc<Self>, now: Instant) -> bool {
        self.settle_next(&mut self.flow_control.queue.lock(), &mut FullReaches::default(), now)
    }

    fn settle_next(
        self: &Arc<Self>,
        queue: &mut Queue<Waiter>,
        full: &mut FullReaches,
        now: Instant,
    ) -> bool {
        if queue.load().requests == 0 {
            self.flow_control.has_waiters.store(false, SeqCst);
            return false;
        }
        let started = Instant::now();
        self.note_endpoints(queue, now);
        let (programs, mut may_hold) = (self.flow_control.programs.lock(), true);
        let settled = queue.settle(full, &programs, now, |item, behind| {
            may_hold = behind.is_some();
            self.offer(&mut item.payload.request, behind, item.hold, now)
        });
        let settled = settled.or_else(|| {
            let item =
                self.flow_control.is_closed.load(SeqCst).then(|| queue.pop(&programs, now))??;
            Some((item, Err(Dropped::ShuttingDown)))
        });
        drop(programs);
        let Some((
            Item { payload: Waiter { request, verdict }, bytes, enqueued_at, hold, .. },
            outcome,
        )) = settled
        else {
            if queue.items().next().is_some_and(|first| first.hold.is_none()) {
                self.request_gauges();
            }
            return false;
        };
        request.series.queue.leave(bytes);
        let waited = now.saturating_duration_since(enqueued_at);
        let mut outcome = match outcome {
            Ok(verdict) => self.count_release(queue, &request, verdict, waited, now),
            Err(dropped) => {
                let dropped = self.for_its_model(dropped, &request, now);
                request.series.queue.count_outcome(dropped.into(), waited);
                Err(Rejection::Dropped(dropped))
            }
        };
        if let Some(hold) = hold {
            let end = match () {
                () if self.flow_control.is_draining.load(SeqCst) => HoldEnd::Drain,
                () if !may_hold => HoldEnd::Expiry,
                () if now >= hold.until => HoldEnd::TimeLimit,
                () => HoldEnd::Room,
            };
            outcome = self.end_hold(outcome, end, Some(waited));
        }
        self.metrics.dispatch_cycle.observe_time(started.elapsed());
        // If its client has just left, the pick is withdrawn as this drops.
        let _ = verdict.send(outcome);
        true
    }

    /// Asks the scheduler for a verdict, under the policy in force. The request may be held only if
    /// it is given the reaches that it is `behind`. `hold` is its latest hold.
    fn offer(
        self: &Arc<Self>,
        request: &mut RouteRequest,
        behind: Option<&FullReaches>,
        hold: Option<Hold>,
        now: Instant,
    ) -> Result<Verdict, Wait> {
        if !Arc::ptr_eq(&request.features.policy, &self.policy.load()) {
            request.features = Arc::new(request.features.under(self.policy()));
        }
        let may_hold = request.may_hold && !self.flow_control.is_draining.load(SeqCst);
        let (since, deadline) = (hold.map(|hold| hold.since), request.deadline);
        let behind = behind.filter(|_| may_hold);
        let terms = HoldTerms { behind, since, deadline, queued_at: request.queued_at };
        match self.dispatch(request, terms, now) {
            Err(Unassigned::MustWait(wait)) => {
                wait.hold().inspect(|_| self.flow_control.hold_log.note_hold(now));
                Err(wait)
            }
            verdict => Ok(verdict.map_err(Rejection::Unassigned)),
        }
    }

    fn end_hold(&self, mut verdict: Verdict, end: HoldEnd, waited: Option<Duration>) -> Verdict {
        self.metrics.holds.count(end, waited);
        verdict.iter_mut().for_each(|in_flight| in_flight.hold = Some(end));
        verdict
    }

    /// Tells the queue whether any endpoint can serve, since its expiries depend on that.
    fn note_endpoints(&self, queue: &mut Queue<Waiter>, now: Instant) -> bool {
        let policy = self.policy();
        let has_endpoints =
            policy.queueing.is_none() || self.saturation(&policy, now).effective.is_some();
        queue.note_endpoints(has_endpoints, now);
        has_endpoints
    }

    /// For a request whose model is down, the pool is as good as empty.
    fn for_its_model(&self, mut dropped: Dropped, request: &RouteRequest, now: Instant) -> Dropped {
        if let Dropped::Full { has_endpoints } | Dropped::Expired { has_endpoints } = &mut dropped {
            *has_endpoints &= !self.scheduler().is_model_down(&request.features, now);
        }
        dropped
    }

    fn count_release(
        &self,
        queue: &Queue<Waiter>,
        request: &RouteRequest,
        verdict: Verdict,
        waited: Duration,
        now: Instant,
    ) -> Verdict {
        let flow = request.queue_flow();
        request.series.queue.count_outcome(QueueOutcome::Dispatched, waited);
        let mut in_flight = verdict?;
        if let Fairness::ProgramAware(rule) = queue.rules().band(flow.priority).fairness {
            let (id, tokens) = (flow.fairness_id, request.features.prompt_tokens);
            self.flow_control.programs.lock().note_dispatch(&id, rule, tokens, waited, now);
            in_flight.program = Some(id);
        }
        Ok(in_flight)
    }

    /// Asks for fresh gauges, since an engine's queue drains with no event that usher sees.
    fn request_gauges(&self) {
        if self.policy().detector.plugin.needs_live_gauges() {
            self.pool.members().iter().for_each(|endpoint| endpoint.gauges_wanted.notify_one());
        }
    }
}

/// A request's entry in the queue, which resolves to its verdict and is removed on drop.
#[derive(Debug)]
pub struct Ticket {
    router: Arc<Router>,
    key: QueueKey,
    receiver: oneshot::Receiver<Verdict>,
}

impl Ticket {
    pub fn is_held(&self) -> bool {
        self.router.flow_control.queue.lock().get(self.key).is_some_and(|item| item.hold.is_some())
    }
}

impl Future for Ticket {
    type Output = Verdict;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Verdict> {
        let stopped = Rejection::Dropped(Dropped::ShuttingDown);
        self.receiver.poll_unpin(cx).map(|verdict| verdict.unwrap_or(Err(stopped)))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let item = self.router.flow_control.queue.lock().remove(self.key);
        if let Some(Item { payload, bytes, enqueued_at, hold, .. }) = item {
            if hold.is_some() {
                self.router.metrics.holds.count(HoldEnd::ClientLeft, Some(enqueued_at.elapsed()));
            }
            let metrics = &payload.request.series.queue;
            metrics.leave(bytes);
            metrics.count_outcome(QueueOutcome::EvictedContextCancelled, enqueued_at.elapsed());
        }
    }
}
