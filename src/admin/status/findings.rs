//! The rules by which something is wrong with the pool, or worth knowing.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::Ordering::Relaxed,
    time::{Instant, SystemTime},
};

use super::{
    Level::{self, Critical, Note, Warning},
    counted,
    history::{Errors, Gauges},
    listed,
    monitor::Memory,
    roster::Member,
};
use crate::admin::catalogue::Catalogue;
use crate::core::scheduler::Overview;
use crate::router::Router;
use crate::sources::kubernetes::lease::Leadership;
use crate::telemetry::ErrorKind;

/// The share of failed requests that is a problem. It remains one until it has halved.
const ERROR_SHARE: f64 = 0.05;
const CRITICAL_ERROR_SHARE: f64 = 0.5;
const FEWEST_ERRORS: u64 = 3;

#[derive(Debug)]
pub struct Finding {
    /// What it is about. A finding is the same from one look to the next while this is.
    pub key: String,
    pub level: Level,
    pub text: String,
    /// The event for its end. Without one, neither its start nor its end is an event.
    pub ending: Option<&'static str>,
    /// When it began, if that was before it was first found.
    pub since: Option<SystemTime>,
    pub endpoints: Vec<String>,
    pub models: Vec<String>,
}

impl Finding {
    fn new(key: impl Into<String>, level: Level, text: impl Into<String>) -> Self {
        let (ending, since, endpoints, models) = Default::default();
        Self { key: key.into(), level, text: text.into(), ending, since, endpoints, models }
    }

    fn ending_with(self, text: &'static str) -> Self {
        Self { ending: Some(text), ..self }
    }
}

pub struct Evidence<'a> {
    pub router: &'a Router,
    pub pool: &'a [Overview],
    pub memory: &'a Memory,
    pub gauges: Gauges,
    pub now: Instant,
}

/// The number of errors that are not the clients' own doing.
pub fn failures(errors: &Errors) -> u64 {
    failures_by_kind(errors).map(|(count, _)| count).sum()
}

fn failures_by_kind(errors: &Errors) -> impl Iterator<Item = (u64, &'static str)> {
    let labelled = errors.iter().zip(ErrorKind::LABELS);
    labelled.filter(|(_, (source, _))| *source != "client").map(|(&count, (_, kind))| (count, kind))
}

impl Evidence<'_> {
    pub fn findings(&self) -> Vec<Finding> {
        let of_pool = [self.outage(), self.errors()].into_iter().flatten();
        of_pool.chain(self.endpoints()).chain(self.helpers()).chain(self.process()).collect()
    }

    /// Whether the pool, or some of its models, can serve nobody.
    fn outage(&self) -> Option<Finding> {
        let is_failing = |o: &Overview| o.problem.as_ref().is_some_and(|p| p.state == "failing");
        let (level, text) = match self.pool {
            pool if pool.iter().any(Overview::can_serve) => match self.lacks_a_stage() {
                true => (Critical, "No request can be served, because no endpoint can decode it."),
                false => return self.models_out(),
            },
            [] if self.memory.history.last_minute().0 + self.gauges.queued == 0 => {
                (Warning, "The pool has no endpoints, and no requests.")
            }
            [] => (Critical, "The pool has requests, and no endpoints."),
            pool if pool.iter().all(is_failing) => {
                (Critical, "Every endpoint answers with errors.")
            }
            _ => (Critical, "No endpoint can serve."),
        };
        Some(Finding::new("outage", level, text).ending_with("The pool can serve again."))
    }

    fn lacks_a_stage(&self) -> bool {
        let policy = self.router.policy();
        !policy.handler.helper_stages.is_empty()
            && self.router.saturation(&policy, self.now).effective.is_none()
    }

    fn models_out(&self) -> Option<Finding> {
        let departed = &self.memory.roster.departed_models;
        // A model that has left may have been retired, so it counts only while it is asked for.
        let mut wanted = BTreeSet::new();
        if !departed.is_empty() {
            wanted.extend(self.memory.ledger.unserved_models().filter(|&m| departed.contains(m)));
        }
        let may_serve_any = |o: &Overview| o.can_serve() && o.endpoint.models().is_none();
        if wanted.is_empty() && self.pool.iter().all(Overview::can_serve)
            || self.pool.iter().any(may_serve_any)
        {
            return None;
        }
        let Catalogue(listings) = Catalogue::of(self.pool, self.now);
        let stays = |o: &&Overview| o.problem.as_ref().is_none_or(|p| p.state != "draining");
        let is_expected = |name: &str| {
            let mut lists = self.pool.iter().filter(stays).filter_map(|o| o.endpoint.models());
            lists.any(|list| list.find(name).is_some())
        };
        wanted.retain(|name| listings.get(*name).is_none_or(|listing| listing.serving == 0));
        let idle = listings.iter().filter(|(_, listing)| listing.serving == 0);
        wanted.extend(idle.map(|(name, _)| &**name).filter(|name| is_expected(name)));
        let models = Vec::from_iter(wanted.into_iter().map(String::from));
        let noun = if models.len() == 1 { "model" } else { "models" };
        let text = format!("No endpoint can serve the {noun} {}.", listed(&models));
        let finding =
            Finding::new("models", Critical, text).ending_with("Every model is served again.");
        (!models.is_empty()).then_some(Finding { models, ..finding })
    }

    fn errors(&self) -> Option<Finding> {
        let (requests, errors) = self.memory.history.last_minute();
        let failed = failures(&errors);
        // A request counts when it begins, and its error when it ends.
        let requests = requests.max(failed);
        let share = failed as f64 / requests.max(1) as f64;
        let limit = if self.memory.is_open("errors") { ERROR_SHARE / 2.0 } else { ERROR_SHARE };
        if failed < FEWEST_ERRORS || share < limit {
            return None;
        }
        let (_, kind) = failures_by_kind(&errors).max()?;
        let cause = match kind {
            "server_error" => "got a server error",
            "error_in_reply" => "had an error inside the reply",
            "refused" => "were refused by an engine",
            "stalled" => "stalled",
            "empty_reply" => "got a reply with no tokens",
            "cut_reply" => "had their reply cut short",
            "saturated" => "were refused because the pool was full",
            "unavailable" => "found no endpoint",
            _ => "failed inside usher",
        };
        let text = format!("{failed} of {requests} requests failed within a minute. Most {cause}.");
        let level = if share >= CRITICAL_ERROR_SHARE { Critical } else { Warning };
        Some(Finding::new("errors", level, text).ending_with("Requests have stopped failing."))
    }

    /// One finding for each state and reason, however many endpoints share them.
    fn endpoints(&self) -> impl Iterator<Item = Finding> {
        let mut groups = BTreeMap::<_, Vec<&Member>>::new();
        for member in self.memory.roster.members().filter(|member| member.state != "healthy") {
            groups.entry((member.level(), member.state, &member.reason)).or_default().push(member);
        }
        groups.into_iter().map(|((level, state, reason), members)| {
            let mut endpoints =
                Vec::from_iter(members.iter().map(|m| m.endpoint.target.name.clone()));
            endpoints.sort();
            let text = match &endpoints[..] {
                [name] => format!("{name} is {state}: {reason}."),
                all => format!("{} endpoints are {state} ({reason}): {}.", all.len(), listed(all)),
            };
            let since = members.iter().filter_map(|member| member.unwell_since).min();
            let key = format!("endpoints/{state}/{level:?}/{reason}").to_lowercase();
            Finding { since, endpoints, ..Finding::new(key, level, text) }
        })
    }

    /// The services that routing leans on.
    fn helpers(&self) -> Vec<Finding> {
        let (mut found, sharing) = (Vec::new(), &self.router.metrics.sharing);
        if sharing.is_on.load(Relaxed) && !sharing.is_connected.load(Relaxed) {
            let text =
                "This replica is cut off from the shared store, so it routes on its own counts.";
            let finding = Finding::new("shared_state", Warning, text);
            found.push(finding.ending_with("The shared store is connected."));
        }
        if self.router.tokenizer.load().as_ref().is_some_and(|tokenizer| tokenizer.is_down()) {
            let text = "The tokenizer is down, so the approximate index places every request.";
            found.push(
                Finding::new("tokenizer", Warning, text).ending_with("The tokenizer answers."),
            );
        }
        if self.router.policy().exact_index().is_some() {
            let deaf = self.pool.iter().filter(|o| o.can_serve() && o.exact_index[0] == 0);
            let endpoints = Vec::from_iter(deaf.map(|o| o.endpoint.target.name.clone()));
            let text = format!("No KV-cache events come from {}.", listed(&endpoints));
            let finding = Finding::new("kv_events", Warning, text);
            let finding = finding.ending_with("KV-cache events come from every endpoint.");
            found.extend((!endpoints.is_empty()).then_some(Finding { endpoints, ..finding }));
        }
        found
    }

    fn process(&self) -> impl Iterator<Item = Finding> {
        let (Gauges { queued, held, .. }, leadership) = (self.gauges, self.memory.leadership);
        let requests = |count| counted(count as usize, "request");
        let bad_config = "The config file has changed but does not load, so the last good one is \
                          in force. usher's log names the mistake.";
        [
            (self.router.metrics.reloads.is_failing.load(Relaxed), "config", Warning, bad_config),
            (
                leadership == Some(Leadership::Unknown) && !self.memory.is_draining,
                "lease",
                Warning,
                "This replica cannot read the Lease, so it takes no requests.",
            ),
            (
                leadership == Some(Leadership::Theirs),
                "standby",
                Note,
                "This replica stands by. Another leads, and sees the requests.",
            ),
            (self.memory.is_draining, "stopping", Warning, "This replica is shutting down."),
            (queued > 0, "queue", Note, &format!("The queue has {}.", requests(queued))),
            (
                held > 0,
                "hold",
                Note,
                &format!("Live sessions fill the caches, so usher holds {}.", requests(held)),
            ),
        ]
        .map(|(applies, key, level, text)| applies.then(|| Finding::new(key, level, text)))
        .into_iter()
        .flatten()
    }
}
