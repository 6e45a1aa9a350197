//! The work on one engine, as it shows in dispatches, first tokens and finishes.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// Prefills that are this many seconds old count for 1/e in the recent rate.
const RECENT_SECONDS: f64 = 5.0;

/// The size of a prefill.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    pub tokens: f64,
    /// Each of its tokens attends to every one before it, cached or not.
    pub pairs: f64,
}

impl Work {
    pub const NONE: Self = Self { tokens: 0.0, pairs: 0.0 };

    pub fn of(prompt_tokens: u32, uncached_tokens: u32) -> Self {
        let tokens = f64::from(uncached_tokens.max(1));
        Self { tokens, pairs: tokens * (f64::from(prompt_tokens) - tokens / 2.0).max(0.0) }
    }

    pub fn times(self, factor: f64) -> Self {
        Self { tokens: self.tokens * factor, pairs: self.pairs * factor }
    }

    pub fn plus(self, other: Self) -> Self {
        let [tokens, pairs] = [self.tokens + other.tokens, self.pairs + other.pairs];
        Self { tokens: tokens.max(0.0), pairs: pairs.max(0.0) }
    }

    fn less(self, other: Self) -> Self {
        self.plus(other.times(-1.0))
    }
}

/// A request, as its lane counts it.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub id: u64,
    pub prompt_tokens: u32,
    /// `None` if another engine prefills it.
    pub prefill: Option<Work>,
    pub shows_first_token: bool,
}

/// What a new request would find.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub requests: f64,
    pub context_tokens: f64,
    /// The prefills that have not ended, and the seconds for which the engine has been at them.
    pub queued: Work,
    pub queued_seconds: f64,
    /// What has lately been sent each second.
    pub rate: Work,
    /// The most requests that the engine has been seen to run at once.
    pub widest_batch: f64,
}

/// A lane's running sums. Two of them, a request's life apart, give its [`Company`].
#[derive(Clone, Copy, Debug)]
pub struct Totals {
    at: Instant,
    request_seconds: f64,
    context_token_seconds: f64,
    prefills: Work,
}

/// What shared the engine with a request, which is known only once that has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Company {
    /// Means over its life, itself included.
    pub requests: f64,
    pub context_tokens: f64,
    /// The later prefills that held up its tokens.
    pub prefills: Work,
}

#[derive(Debug)]
pub struct Lane {
    totals: Totals,
    requests: u32,
    context_tokens: u64,
    queue: VecDeque<(Job, Work)>,
    queued: Work,
    /// When the engine turned to the front of the queue.
    began_at: Instant,
    rate: Work,
    rate_at: Instant,
    widest_batch: u32,
}

impl Lane {
    pub fn new(now: Instant) -> Self {
        let (requests, context_tokens, queue, queued, rate, widest_batch) = Default::default();
        let (began_at, rate_at) = (now, now);
        let totals = Totals {
            at: now,
            request_seconds: 0.0,
            context_token_seconds: 0.0,
            prefills: Work::NONE,
        };
        Self {
            totals,
            requests,
            context_tokens,
            queue,
            queued,
            began_at,
            rate,
            rate_at,
            widest_batch,
        }
    }

    pub fn traffic(&self, now: Instant) -> Traffic {
        Traffic {
            requests: self.requests.into(),
            context_tokens: self.context_tokens as f64,
            queued: self.queued,
            queued_seconds: if self.queue.is_empty() { 0.0 } else { seconds(self.began_at, now) },
            rate: self.rate_by(now),
            widest_batch: self.widest_batch.into(),
        }
    }

    /// Ends the prefills whose first tokens are not shown, once they have had their time.
    pub fn presume_prefills(&mut self, now: Instant, seconds_for: impl Fn(Work) -> f64) {
        while let Some(&(job, work)) = self.queue.front()
            && !job.shows_first_token
            && seconds_for(work) <= seconds(self.began_at, now)
        {
            self.dequeue(0, self.began_at + Duration::from_secs_f64(seconds_for(work)));
        }
    }

    /// Returns the totals from which the job's [`company`](Self::company) is counted.
    pub fn start(&mut self, job: Job, now: Instant) -> Totals {
        self.totals = self.totals_by(now);
        self.requests += 1;
        self.context_tokens += u64::from(job.prompt_tokens);
        let Some(work) = job.prefill else { return self.totals };
        self.totals.prefills = self.totals.prefills.plus(work);
        if self.queue.is_empty() {
            self.began_at = now;
        }
        self.queue.push_back((job, work));
        self.queued = self.queued.plus(work);
        (self.rate, self.rate_at) = (self.rate_by(now).plus(work.times(1.0 / RECENT_SECONDS)), now);
        self.totals
    }

    /// `None` if no time has passed.
    pub fn company(&self, since: Totals, now: Instant) -> Option<Company> {
        let (totals, seconds) = (self.totals_by(now), seconds(since.at, now));
        (seconds > 0.0).then(|| Company {
            requests: (totals.request_seconds - since.request_seconds) / seconds,
            context_tokens: (totals.context_token_seconds - since.context_token_seconds) / seconds,
            prefills: totals.prefills.less(since.prefills).less(self.queued),
        })
    }

    /// Engines prefill in order of arrival, so the unseen prefills before this one have ended too.
    pub fn first_token(&mut self, job: Job, now: Instant) {
        let Some(at) = self.position_of(job) else { return };
        self.dequeue(at, now);
        for earlier in (0..at).rev() {
            if !self.queue[earlier].0.shows_first_token {
                self.dequeue(earlier, now);
            }
        }
        self.began_at = now;
        self.widest_batch = self.widest_batch.max(self.requests - self.queue.len() as u32);
    }

    pub fn finish(&mut self, job: Job, now: Instant) {
        self.totals = self.totals_by(now);
        self.requests -= 1;
        self.context_tokens -= u64::from(job.prompt_tokens);
        if let Some(at) = self.position_of(job) {
            let work = self.dequeue(at, now);
            if job.shows_first_token {
                // It never ran. A prompt that is refused for its length would distort the rate.
                self.rate = self.rate.less(work.times(1.0 / RECENT_SECONDS));
                self.totals.prefills = self.totals.prefills.less(work);
            }
        }
    }

    fn position_of(&self, job: Job) -> Option<usize> {
        self.queue.binary_search_by_key(&job.id, |(queued, _)| queued.id).ok()
    }

    fn dequeue(&mut self, at: usize, now: Instant) -> Work {
        let (_, work) = self.queue.remove(at).expect("a position in the queue");
        self.queued = if self.queue.is_empty() { Work::default() } else { self.queued.less(work) };
        if at == 0 {
            self.began_at = now;
        }
        work
    }

    fn totals_by(&self, now: Instant) -> Totals {
        let (old, seconds) = (self.totals, seconds(self.totals.at, now));
        Totals {
            at: now.max(old.at),
            request_seconds: old.request_seconds + f64::from(self.requests) * seconds,
            context_token_seconds: old.context_token_seconds + self.context_tokens as f64 * seconds,
            prefills: old.prefills,
        }
    }

    fn rate_by(&self, now: Instant) -> Work {
        self.rate.times((-seconds(self.rate_at, now) / RECENT_SECONDS).exp())
    }
}

fn seconds(from: Instant, to: Instant) -> f64 {
    to.saturating_duration_since(from).as_secs_f64()
}
