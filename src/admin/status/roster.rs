//! Remembers each endpoint from one look to the next, to tell what has changed and when.

use std::{
    collections::{BTreeMap, VecDeque},
    num::NonZeroUsize,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant, SystemTime},
};

use foldhash::HashMap;
use lru::LruCache;

use super::{
    Level, endpoints,
    events::{Events, Kind},
    listed,
    tally::Ratio,
};
use crate::core::{
    pool::{Endpoint, EndpointId},
    scheduler::Overview,
};

const KEPT_LOSSES: usize = 256;
const KEPT_MODELS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub struct Roster {
    members: HashMap<EndpointId, Member>,
    looks: u64,
    pub losses: Losses,
    /// The models that endpoints had when they left the pool.
    pub departed_models: LruCache<String, ()>,
}

pub struct Member {
    pub endpoint: Arc<Endpoint>,
    pub state: &'static str,
    pub reason: String,
    /// When it ceased to be healthy. One fault often passes through several states.
    pub unwell_since: Option<SystemTime>,
    restarts: u32,
    hits: Option<Ratio>,
    last_look: u64,
}

/// When endpoints stopped, restarted or left. Their streams end as if the clients had left.
#[derive(Clone, Default)]
pub struct Losses(VecDeque<(Arc<str>, SystemTime)>);

impl Losses {
    /// Whether the endpoint was found to be lost just as a stream from it ended.
    pub fn explains(&self, endpoint: &str, ended: SystemTime) -> bool {
        let span = ended - Duration::from_secs(1)..ended + Duration::from_secs(2);
        self.0.iter().any(|(name, time)| **name == *endpoint && span.contains(time))
    }

    fn add(&mut self, endpoint: &Endpoint, time: SystemTime) {
        self.0.truncate(KEPT_LOSSES - 1);
        self.0.push_front((endpoint.target.name.as_str().into(), time));
    }
}

/// The names of the endpoints that each change befell, so that many at once are one event.
#[derive(Default)]
struct News(BTreeMap<(Kind, Level, String), Vec<String>>);

impl News {
    fn add(&mut self, kind: Kind, level: Level, what: impl Into<String>, endpoint: &Endpoint) {
        self.0.entry((kind, level, what.into())).or_default().push(endpoint.target.name.clone());
    }
}

impl Default for Roster {
    fn default() -> Self {
        let (members, looks, losses) = Default::default();
        Self { members, looks, losses, departed_models: LruCache::sparse(KEPT_MODELS) }
    }
}

impl Roster {
    /// Records what has changed, and returns what the engines' prefix counters have added.
    pub fn update(
        &mut self,
        pool: &[Overview],
        events: &mut Events,
        now: Instant,
        time: SystemTime,
    ) -> Ratio {
        self.looks += 1;
        let (mut news, mut hits) = (News::default(), Ratio::default());
        for overview in pool {
            let endpoint = &overview.endpoint;
            let member = self.members.entry(endpoint.id).or_insert_with(|| {
                news.add(Kind::Membership, Level::Note, "Joined the pool", endpoint);
                Member::new(endpoint)
            });
            member.last_look = self.looks;
            hits += member.read_hits();
            if member.update(overview, &mut news, now, time) {
                self.losses.add(endpoint, time);
            }
        }
        for (_, gone) in self.members.extract_if(|_, member| member.last_look != self.looks) {
            if gone.state != "draining" {
                news.add(Kind::Membership, Level::Note, "Left the pool", &gone.endpoint);
                self.losses.add(&gone.endpoint, time);
            }
            for name in gone.endpoint.models().iter().flat_map(|list| list.names()) {
                self.departed_models.put(name.into(), ());
            }
        }
        for ((kind, level, what), mut names) in news.0 {
            names.sort();
            events.add(kind, level, format!("{what}: {}", listed(&names)), time);
        }
        hits
    }

    pub fn unwell_since(&self, endpoint: &Endpoint) -> Option<SystemTime> {
        self.members.get(&endpoint.id)?.unwell_since
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.members.values()
    }
}

impl Member {
    fn new(endpoint: &Arc<Endpoint>) -> Self {
        Self {
            endpoint: Arc::clone(endpoint),
            state: "healthy",
            reason: String::new(),
            unwell_since: None,
            restarts: endpoint.restarts.load(Relaxed),
            hits: None,
            last_look: 0,
        }
    }

    /// How much its state matters.
    pub fn level(&self) -> Level {
        match self.state {
            "healthy" | "returning" | "draining" => Level::Note,
            // A server that has no metrics serves well enough. One that has lost them may have hung.
            "unmeasured" if self.endpoint.scraping.lock().engine.is_none() => {
                if self.endpoint.is_silent.load(Relaxed) { Level::Warning } else { Level::Note }
            }
            _ => Level::Warning,
        }
    }

    fn read_hits(&mut self) -> Ratio {
        let reading = &self.endpoint.snapshot().reading;
        let counters = reading.prefix_hits.zip(reading.prefix_queries);
        let total = counters.map(|(part, whole)| Ratio { part, whole });
        let earlier = std::mem::replace(&mut self.hits, total);
        total.zip(earlier).map(|(total, earlier)| total.since(earlier)).unwrap_or_default()
    }

    fn has_restarted(&mut self) -> bool {
        let restarts = self.endpoint.restarts.load(Relaxed);
        std::mem::replace(&mut self.restarts, restarts) != restarts
    }

    /// Returns whether the streams that it had open may just have been lost.
    fn update(
        &mut self,
        overview: &Overview,
        news: &mut News,
        now: Instant,
        time: SystemTime,
    ) -> bool {
        let (state, reason) = match endpoints::health(overview, now) {
            // No scrape has failed: the first is under way, or the config wants none.
            ("unmeasured", _) if self.endpoint.scraping.lock().fault.is_none() => {
                ("healthy", String::new())
            }
            // Its port has opened, and the scrape that failed is from before that.
            ("unmeasured", _) if self.state == "unreachable" && self.endpoint.awaits_scrape() => {
                return false;
            }
            health => health,
        };
        let (before, has_restarted) = (self.state, self.has_restarted());
        (self.state, self.reason) = (state, reason);
        self.unwell_since = (state != "healthy").then(|| self.unwell_since.unwrap_or(time));

        if has_restarted {
            news.add(
                Kind::Restart,
                Level::Warning,
                "Restarted, with an empty cache",
                &self.endpoint,
            );
        }
        match state {
            _ if state == before => {}
            "draining" => news.add(Kind::Membership, Level::Note, "Left the pool", &self.endpoint),
            "healthy" => news.add(Kind::Health, Level::Note, "Healthy again", &self.endpoint),
            _ => {
                let what = format!("Now {state} ({})", self.reason);
                news.add(Kind::Health, self.level(), what, &self.endpoint);
            }
        }
        let is_away = |state| matches!(state, "unreachable" | "loading" | "draining");
        !is_away(before) && (is_away(state) || has_restarted)
    }
}
