//! The shipped queue in front of the shipped scheduler, joined as the server joins them.

use std::{
    borrow::Cow,
    sync::Arc,
    time::{Duration, Instant},
};

use super::slo::Slo;
use crate::core::{
    flow_control::{Dropped, Fairness, Flow, FullReaches, HoldTerms, Item, Programs, Queue, Wait},
    scheduler::{
        Assignment, FIRST_TOKEN_SLO, HeaderLookup, Outcome, PER_TOKEN_SLO, PickRequest, Policy,
        RequestFeatures, Scheduler, SessionTurn, Unassigned,
    },
};

type Verdict = Result<Assignment, &'static str>;
type Waiter<T> = (Arc<RequestFeatures>, Headers, T);

/// A turn's session id is in a header that `agent-identity` reads and in that of session affinity.
struct Headers {
    session: Option<String>,
    slo: Option<Slo>,
}

impl HeaderLookup for Headers {
    fn header(&self, name: &str) -> Option<Cow<'_, str>> {
        let in_ms = |time: Duration| (time.as_secs_f64() * 1e3).to_string().into();
        match name {
            "session-id" | "x-session-id" => self.session.as_deref().map(Cow::from),
            _ if name == FIRST_TOKEN_SLO[0] => self.slo.map(|slo| in_ms(slo.first_token)),
            _ if name == PER_TOKEN_SLO[0] => self.slo.map(|slo| in_ms(slo.per_token)),
            _ => None,
        }
    }
}

pub struct Picker<T> {
    pub scheduler: Scheduler,
    /// The objectives that requests state in their headers.
    pub stated_slo: Option<Slo>,
    queue: Queue<Waiter<T>>,
    programs: Programs,
    decided: Vec<(T, Verdict)>,
}

impl<T> Picker<T> {
    pub fn new(scheduler: Scheduler, policy: &Policy) -> Self {
        let queue = Queue::new(policy.queueing.clone().unwrap_or_default());
        Self {
            scheduler,
            stated_slo: None,
            queue,
            programs: Programs::default(),
            decided: Vec::new(),
        }
    }

    pub fn has_waiters(&self) -> bool {
        self.queue.load().requests > 0
    }

    /// Takes a request, whose verdict comes from [`Self::settle`].
    pub fn admit(
        &mut self,
        features: RequestFeatures,
        session: Option<u64>,
        request: T,
        now: Instant,
    ) {
        let full = self.let_waiters_go(now);
        let headers = Headers { session: session.map(|id| id.to_string()), slo: self.stated_slo };
        let tenant = features.policy.identity_headers.iter().find_map(|name| headers.header(name));
        let flow = Flow { fairness_id: tenant.unwrap_or_default().into(), priority: 0 };
        let bytes = u64::from(features.prompt_tokens) * 4;
        let turn = SessionTurn::of(&features.policy, &headers, bytes as usize);
        let features = Arc::new(RequestFeatures { turn, ..features });
        let (due_at, ttl, hold, payload) = (None, None, None, (features, headers, request));
        let mut item = Item { flow, bytes, enqueued_at: now, due_at, ttl, hold, payload };
        let has_space = self.queue.has_room(&item.flow, bytes);
        match offer(&mut self.scheduler, &item, Some(&full).filter(|_| has_space), now) {
            Ok(verdict) => self.decide(item, verdict, now),
            Err(_) if !has_space => self.decide(item, Err("the queue was full"), now),
            Err(wait) => {
                item.hold = wait.hold();
                self.queue.note_endpoints(true, now);
                let key = self.queue.push(item);
                self.queue.note_wait(key, wait);
            }
        }
    }

    /// The verdicts that have been reached since the last call.
    pub fn settle(&mut self, now: Instant) -> Vec<(T, Verdict)> {
        self.let_waiters_go(now);
        std::mem::take(&mut self.decided)
    }

    pub fn finish(&mut self, assignment: Assignment, outcome: Outcome, now: Instant) {
        if let Some(flow) = assignment.flow() {
            self.programs.note_end(&flow.fairness_id, outcome.output_tokens(), now);
        }
        self.scheduler.finish(assignment, outcome, now);
    }

    fn let_waiters_go(&mut self, now: Instant) -> FullReaches {
        let mut full = FullReaches::default();
        while let Some((item, verdict)) =
            self.queue.settle(&mut full, &self.programs, now, |item, behind| {
                offer(&mut self.scheduler, item, behind, now)
            })
        {
            let expired = |_: Dropped| Err("it expired in the queue");
            self.decide(item, verdict.unwrap_or_else(expired), now);
        }
        full
    }

    fn decide(&mut self, item: Item<Waiter<T>>, verdict: Verdict, now: Instant) {
        let Item { flow, enqueued_at, payload: (features, _, request), .. } = item;
        if let Fairness::ProgramAware(rule) = self.queue.rules().band(flow.priority).fairness
            && verdict.is_ok()
        {
            let (id, tokens) = (&flow.fairness_id, features.prompt_tokens);
            self.programs.note_dispatch(id, rule, tokens, now - enqueued_at, now);
        }
        self.decided.push((request, verdict));
    }
}

fn offer<T>(
    scheduler: &mut Scheduler,
    item: &Item<Waiter<T>>,
    behind: Option<&FullReaches>,
    now: Instant,
) -> Result<Verdict, Wait> {
    let request = PickRequest {
        features: Arc::clone(&item.payload.0),
        flow: item.flow.clone(),
        headers: &item.payload.1,
        subset: None,
        hold: HoldTerms {
            behind,
            since: item.hold.map(|hold| hold.since),
            deadline: None,
            queued_at: Some(item.enqueued_at),
        },
    };
    match scheduler.dispatch(request, now, &mut |_, _| {}) {
        Err(Unassigned::MustWait(wait)) => Err(wait),
        verdict => Ok(verdict.map_err(|_| "filters left no pod")),
    }
}
