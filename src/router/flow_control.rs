//! Flow control: holds requests whose endpoints are full, and lets them go as events free room.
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

use super::{InFlightGuard, RouteRequest, Router};
use crate::core::{
    flow_control::{
        Dropped, Fairness, FullReaches, Item, Load, Programs, Queue, QueueKey, Reach, Rules,
    },
    scheduler::{Policy, Unassigned},
};
use crate::telemetry::QueueOutcome;

#[derive(Debug)]
pub struct FlowController {
    queue: Mutex<Queue<Waiter>>,
    pub programs: Mutex<Programs>,
    has_waiters: AtomicBool,
    is_closed: AtomicBool,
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
            is_closed: AtomicBool::new(false),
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

    /// Closes the queue: a request that would have to wait is refused.
    pub fn close(&self) {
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
        if request.features.policy.queueing.is_none() || !request.features.has_body {
            return Admission::Decided(self.dispatch(&request, now).map_err(Rejection::Unassigned));
        }
        let started = Instant::now();
        let series = Arc::clone(&request.series);
        let mut queue = self.flow_control.queue.lock();
        // Those that wait go first. Any room that they leave is room that they cannot use.
        let mut full = FullReaches::default();
        while self.settle_next(&mut queue, &mut full, now) {}
        if let Ok(verdict) = self.offer(&mut request, now) {
            series.queue.count_enqueue(QueueOutcome::NotYetFinalized, started.elapsed());
            let verdict = self.count_release(&queue, &request, verdict, Duration::ZERO, now);
            self.metrics.dispatch_cycle.observe_time(started.elapsed());
            return Admission::Decided(verdict);
        }
        let has_endpoints = self.note_endpoints(&mut queue, now);
        let (flow, bytes) = (request.queue_flow(), request.bytes);
        let dropped = if self.flow_control.is_closed.load(SeqCst) {
            Some(Dropped::ShuttingDown)
        } else {
            let is_full = !queue.has_room(&flow, bytes) || !claim_buffer();
            is_full.then_some(Dropped::Full { has_endpoints })
        };
        if let Some(dropped) = dropped {
            series.queue.count_enqueue(dropped.into(), started.elapsed());
            series.queue.count_outcome(dropped.into(), Default::default());
            return Admission::Decided(Err(Rejection::Dropped(dropped)));
        }

        let (verdict, receiver) = oneshot::channel();
        let (due_at, ttl) = (request.due_at, request.headers.queue_ttl());
        let payload = Waiter { request, verdict };
        let key = queue.push(Item { flow, bytes, enqueued_at: now, due_at, ttl, payload });
        series.queue.join(bytes);
        series.queue.count_enqueue(QueueOutcome::NotYetFinalized, started.elapsed());
        self.flow_control.has_waiters.store(true, SeqCst);
        self.has_requests.notify_one();
        self.flow_control.wake();
        Admission::Waiting(Ticket { router: Arc::clone(self), key, receiver })
    }

    pub async fn run_queue(self: Arc<Self>) {
        loop {
            while self.settle_one(Instant::now()) {
                tokio::task::coop::consume_budget().await;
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
        let has_endpoints = self.note_endpoints(queue, now);
        let programs = self.flow_control.programs.lock();
        let offer = |item: &mut Item<Waiter>| self.offer(&mut item.payload.request, now);
        let settled = if let Some(item) = queue.pop_expired(now) {
            Some((item, Err(Dropped::Expired { has_endpoints })))
        } else if let Some((item, verdict)) = queue.release(full, &programs, now, offer) {
            Some((item, Ok(verdict)))
        } else if self.flow_control.is_closed.load(SeqCst) {
            queue.pop(&programs, now).map(|item| (item, Err(Dropped::ShuttingDown)))
        } else {
            None
        };
        drop(programs);
        let Some((Item { payload: Waiter { request, verdict }, bytes, enqueued_at, .. }, outcome)) =
            settled
        else {
            self.request_gauges();
            return false;
        };
        request.series.queue.leave(bytes);
        let waited = now.saturating_duration_since(enqueued_at);
        let outcome = match outcome {
            Ok(verdict) => self.count_release(queue, &request, verdict, waited, now),
            Err(dropped) => {
                request.series.queue.count_outcome(dropped.into(), waited);
                Err(Rejection::Dropped(dropped))
            }
        };
        self.metrics.dispatch_cycle.observe_time(started.elapsed());
        // If its client has just left, the pick is withdrawn as this drops.
        let _ = verdict.send(outcome);
        true
    }

    /// Asks the scheduler for a verdict, under the policy in force. An error means "wait".
    fn offer(
        self: &Arc<Self>,
        request: &mut RouteRequest,
        now: Instant,
    ) -> Result<Verdict, Option<Reach>> {
        if !Arc::ptr_eq(&request.features.policy, &self.policy.load()) {
            request.features = Arc::new(request.features.under(self.policy()));
        }
        match self.dispatch(request, now) {
            Err(Unassigned::NoRoom(reach)) => Err(reach),
            verdict => Ok(verdict.map_err(Rejection::Unassigned)),
        }
    }

    /// Tells the queue whether any endpoint can serve, since its expiries depend on that.
    fn note_endpoints(&self, queue: &mut Queue<Waiter>, now: Instant) -> bool {
        let has_endpoints = self.saturation(&self.policy(), now).effective.is_some();
        queue.note_endpoints(has_endpoints, now);
        has_endpoints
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
        if let Some(Item { payload, bytes, enqueued_at, .. }) = item {
            let metrics = &payload.request.series.queue;
            metrics.leave(bytes);
            metrics.count_outcome(QueueOutcome::EvictedContextCancelled, enqueued_at.elapsed());
        }
    }
}
