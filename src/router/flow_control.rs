//! Flow control: holds requests while the pool is saturated, and lets them go as events free room.
//!
//! The queue's lock is held from the look at saturation until the pick is counted. It is taken
//! before the scheduler's, never after.

use std::{
    future::pending,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll},
    time::Instant,
};

use futures_util::FutureExt as _;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::sleep_until,
};

use super::{Application, InFlight, Picker};
use crate::core::{
    flow_control::{Dropped, Fairness, Item, Load, Programs, Queue, Rules, Spot},
    scheduler::{Policy, Unplaced},
};
use crate::telemetry::QueueOutcome;

#[derive(Debug)]
pub struct Gate {
    queue: Mutex<Queue<Waiter>>,
    pub programs: Mutex<Programs>,
    has_waiters: AtomicBool,
    is_closed: AtomicBool,
    has_news: Notify,
}

#[derive(Debug)]
struct Waiter {
    application: Application,
    verdict: oneshot::Sender<Verdict>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    Unplaced(Unplaced),
    Dropped(Dropped),
}

pub type Verdict = Result<InFlight, Denial>;

#[expect(clippy::large_enum_variant, reason = "it is matched at once")]
pub enum Admission {
    Decided(Verdict),
    Waiting(Ticket),
}

impl Gate {
    pub fn new(policy: &Policy) -> Self {
        Self {
            queue: Mutex::new(Queue::new(policy.queueing.clone().unwrap_or_default())),
            programs: Mutex::default(),
            has_waiters: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            has_news: Notify::new(),
        }
    }

    /// Something happened that may have made room.
    pub fn wake(&self) {
        if self.has_waiters.load(SeqCst) {
            self.has_news.notify_one();
        }
    }

    /// What waits in all, and at each priority.
    pub fn loads(&self) -> (Load, Vec<(i32, Load)>) {
        let queue = self.queue.lock();
        (queue.load(), queue.band_loads())
    }

    pub fn set_rules(&self, rules: Option<Arc<Rules>>) {
        self.queue.lock().set_rules(rules.unwrap_or_default());
        self.wake();
    }

    /// From now on, a request that would have to wait is refused.
    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        self.has_news.notify_one();
    }
}

impl Picker {
    /// `claim_buffer` is asked, if the request must wait, whether its body may stay in memory.
    pub fn admit(
        self: &Arc<Self>,
        application: Application,
        claim_buffer: impl FnOnce() -> bool,
        now: Instant,
    ) -> Admission {
        if application.demand.policy.queueing.is_none() || !application.demand.has_body {
            return Admission::Decided(self.dispatch(&application, now).map_err(Denial::Unplaced));
        }
        let (started, series) = (Instant::now(), Arc::clone(&application.series));
        let mut queue = self.gate.queue.lock();
        let has_room = self.has_room(&mut queue, now);
        let (flow, bytes) = (application.queue_flow(), application.bytes);
        let dropped = if has_room == Some(true) && queue.load().requests == 0 {
            series.queue.count_enqueue(QueueOutcome::NotYetFinalized, started.elapsed());
            let verdict = self.release(&queue, &application, now, now);
            self.metrics.dispatch_cycle.observe_time(started.elapsed());
            return Admission::Decided(verdict);
        } else if self.gate.is_closed.load(SeqCst) {
            Some(Dropped::ShuttingDown)
        } else {
            let is_full = !queue.has_room(&flow, bytes) || !claim_buffer();
            is_full.then_some(Dropped::Full { has_endpoints: has_room.is_some() })
        };
        if let Some(dropped) = dropped {
            series.queue.count_enqueue(dropped.into(), started.elapsed());
            series.queue.count_outcome(dropped.into(), Default::default());
            return Admission::Decided(Err(Denial::Dropped(dropped)));
        }

        let (verdict, receiver) = oneshot::channel();
        let Application { due_at, queue_ttl: ttl, .. } = application;
        let payload = Waiter { application, verdict };
        let spot = queue.push(Item { flow, bytes, enqueued_at: now, due_at, ttl, payload });
        series.queue.join(bytes);
        series.queue.count_enqueue(QueueOutcome::NotYetFinalized, started.elapsed());
        self.gate.has_waiters.store(true, SeqCst);
        self.gate.wake();
        Admission::Waiting(Ticket { picker: Arc::clone(self), spot, receiver })
    }

    pub async fn run_queue(self: Arc<Self>) {
        loop {
            while self.settle_one(Instant::now()) {
                tokio::task::coop::consume_budget().await;
            }
            let expiry = self.gate.queue.lock().next_expiry();
            let expired = async {
                match expiry {
                    Some(at) => sleep_until(at.into()).await,
                    None => pending().await,
                }
            };
            tokio::select! {
                () = self.gate.has_news.notified() => {}
                () = expired => {}
            }
        }
    }

    /// Gives one waiting request its verdict. False if none can have one yet.
    pub fn settle_one(self: &Arc<Self>, now: Instant) -> bool {
        let (started, mut queue) = (Instant::now(), self.gate.queue.lock());
        if queue.load().requests == 0 {
            self.gate.has_waiters.store(false, SeqCst);
            return false;
        }
        let has_room = self.has_room(&mut queue, now);
        let (item, dropped) = if let Some(item) = queue.pop_expired(now) {
            (Some(item), Some(Dropped::Expired { has_endpoints: has_room.is_some() }))
        } else if has_room == Some(true) {
            (queue.pop(&self.gate.programs.lock(), now), None)
        } else if self.gate.is_closed.load(SeqCst) {
            (queue.pop(&self.gate.programs.lock(), now), Some(Dropped::ShuttingDown))
        } else {
            (None, None)
        };
        let Some(Item { payload: Waiter { mut application, verdict }, bytes, enqueued_at, .. }) =
            item
        else {
            self.ask_for_gauges();
            return false;
        };
        application.series.queue.leave(bytes);
        // The policy that found room must be the one that uses it.
        if !Arc::ptr_eq(&application.demand.policy, &self.policy.load()) {
            application.demand = Arc::new(application.demand.under(self.policy()));
        }
        let outcome = match dropped {
            None => self.release(&queue, &application, enqueued_at, now),
            Some(dropped) => {
                application.series.queue.count_outcome(dropped.into(), now - enqueued_at);
                Err(Denial::Dropped(dropped))
            }
        };
        drop(queue);
        self.metrics.dispatch_cycle.observe_time(started.elapsed());
        // If its client has just left, the pick is withdrawn as this drops.
        let _ = verdict.send(outcome);
        true
    }

    /// `None` if there are no endpoints. A reload that ends flow control lets everything go.
    fn has_room(&self, queue: &mut Queue<Waiter>, now: Instant) -> Option<bool> {
        let policy = self.policy();
        let Some(rules) = &policy.queueing else { return Some(true) };
        let saturation = self.scheduler().saturation(&policy, now).effective;
        queue.note_endpoints(saturation.is_some(), now);
        saturation.map(|saturation| saturation < rules.ceiling)
    }

    fn release(
        self: &Arc<Self>,
        queue: &Queue<Waiter>,
        application: &Application,
        enqueued_at: Instant,
        now: Instant,
    ) -> Verdict {
        let (flow, waited) = (application.queue_flow(), now - enqueued_at);
        application.series.queue.count_outcome(QueueOutcome::Dispatched, waited);
        let mut in_flight = self.dispatch(application, now).map_err(Denial::Unplaced)?;
        if let Fairness::ProgramAware(rule) = queue.rules().band(flow.priority).fairness {
            let (id, tokens) = (flow.fairness_id, application.demand.prompt_tokens);
            self.gate.programs.lock().note_dispatch(&id, rule, tokens, waited, now);
            in_flight.program = Some(id);
        }
        Ok(in_flight)
    }

    /// An engine's queue drains with no event that we would see.
    fn ask_for_gauges(&self) {
        if self.policy().detector.plugin.needs_live_gauges() {
            self.pool.members().iter().for_each(|endpoint| endpoint.gauges_wanted.notify_one());
        }
    }
}

/// A request's place in the queue, which it gives up when this is dropped.
#[derive(Debug)]
pub struct Ticket {
    picker: Arc<Picker>,
    spot: Spot,
    receiver: oneshot::Receiver<Verdict>,
}

impl Future for Ticket {
    type Output = Verdict;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Verdict> {
        let stopped = Denial::Dropped(Dropped::ShuttingDown);
        self.receiver.poll_unpin(cx).map(|verdict| verdict.unwrap_or(Err(stopped)))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let item = self.picker.gate.queue.lock().remove(self.spot);
        if let Some(Item { payload, bytes, enqueued_at, .. }) = item {
            let metrics = &payload.application.series.queue;
            metrics.leave(bytes);
            metrics.count_outcome(QueueOutcome::EvictedContextCancelled, enqueued_at.elapsed());
        }
    }
}
