//! Finds requests by their id: those that wait, those that run and those that have ended.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Deserializer, de::Error as _};
use serde_json::{Value, json};

use super::{roster::Losses, rounded};
use crate::core::scheduler::{Contender, Reasoning};
use crate::router::{Router, headers::REQUEST_ID};
use crate::telemetry::{Decision, ErrorKind};

const USUAL_PICKS: usize = 500;
const MOST_PICKS: usize = 2000;
const MOST_WAITING: usize = 100;

/// The query parameters that choose the requests.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Selection {
    /// A substring of the request id.
    request_id: String,
    /// The maximum number of picks to show.
    picks: Option<usize>,
    only: Option<Only>,
    /// Leaves out the picks from this `number` on.
    before: Option<u64>,
    /// The numbers of picks that the page still shows, whatever else is chosen.
    #[serde(deserialize_with = "numbers")]
    follow: HashSet<u64>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Only {
    Running,
    Wrong,
}

fn numbers<'de, D: Deserializer<'de>>(from: D) -> Result<HashSet<u64>, D::Error> {
    let text = String::deserialize(from)?;
    let parsed = text.split_terminator(',').take(MOST_PICKS).map(str::parse);
    parsed.collect::<Result<_, _>>().map_err(|_| D::Error::custom("expected numbers, as in 1,2"))
}

impl Selection {
    fn id(&self) -> &str {
        Decision::truncate_id(self.request_id.trim())
    }

    fn is_exactly(&self, id: &str) -> bool {
        !id.is_empty() && id == self.id()
    }

    fn takes(&self, decision: &Decision) -> bool {
        decision.request_id.contains(self.id())
            && self.before.is_none_or(|before| decision.number < before)
            && self.only.is_none_or(|only| match only {
                Only::Running => decision.ending.get().is_none(),
                Only::Wrong => decision.went_wrong(),
            })
    }
}

/// The requests in the queue, by priority and then by arrival, but with an exact id first.
pub fn waiting(router: &Router, selection: &Selection, now: Instant) -> Value {
    let milliseconds = |time: Duration| time.as_millis() as u64;
    let (mut listed, mut position, mut matches) = (Vec::new(), 0, 0);
    router.flow_control.for_each_waiting(|request, hold| {
        position += 1;
        let id = request.headers.get(REQUEST_ID).unwrap_or_default();
        let id = Decision::truncate_id(&id);
        if !id.contains(selection.id()) {
            return;
        }
        matches += 1;
        let is_exact = selection.is_exactly(id);
        if listed.len() < MOST_WAITING || is_exact && !listed.iter().any(|(exact, _)| *exact) {
            let row = json!({
                "request_id": id,
                "position": position,
                "model": &*request.series.labels.model,
                "fairness_id": &*request.tenant,
                "priority": request.priority,
                "prompt_tokens": request.features.prompt_tokens,
                "wait_ms": request.queued_at.map(|at| milliseconds(now.duration_since(at))),
                "held": hold.is_some(),
                "time_left_ms": hold.map(|hold| milliseconds(hold.until.duration_since(now))),
            });
            listed.push((is_exact, row));
        }
    });
    listed.sort_by_key(|(is_exact, _)| !is_exact);
    json!({"matches": matches, "requests": Value::from_iter(listed.into_iter().map(|(_, row)| row))})
}

/// Adds the chosen ones of `recent`, newest first, but with an exact id before any other.
pub fn add_picks(
    data: &mut Value,
    recent: &[Arc<Decision>],
    selection: &Selection,
    losses: &Losses,
    time: SystemTime,
) {
    let mut attempts = HashMap::<&str, Vec<u64>>::default();
    for decision in recent.iter().rev().filter(|decision| !decision.request_id.is_empty()) {
        attempts.entry(&decision.request_id).or_default().push(decision.number);
    }
    let describe = |decision: &Arc<Decision>| {
        let alike = attempts.get(&*decision.request_id).map_or(&[][..], Vec::as_slice);
        let mut pick = decision.to_json();
        pick["number"] = decision.number.into();
        pick["attempt"] = (alike.partition_point(|&other| other < decision.number) + 1).into();
        pick["attempts"] = alike.len().max(1).into();
        let age = time.duration_since(decision.arrived_at).unwrap_or_default();
        pick["age_ms"] = (age.as_millis() as u64).into();
        pick["endpoint_lost"] = has_lost_endpoint(decision, losses).into();
        pick["profiles"] = decision.picks.iter().map(profile).collect();
        pick
    };
    let mut chosen = Vec::from_iter(recent.iter().filter(|decision| selection.takes(decision)));
    chosen.sort_by_key(|decision| !selection.is_exactly(&decision.request_id));
    data["pick_matches"] = chosen.len().into();
    let most = selection.picks.unwrap_or(USUAL_PICKS).min(MOST_PICKS);
    data["picks"] = chosen.into_iter().take(most).map(describe).collect();
    let followed = recent.iter().filter(|decision| selection.follow.contains(&decision.number));
    data["followed"] = followed.map(describe).collect();
}

/// The gateway closes a stream in the same way whether its client left or its server died.
fn has_lost_endpoint(decision: &Decision, losses: &Losses) -> bool {
    let Some((ending, pick)) = decision.ending.get().zip(decision.picks.first()) else {
        return false;
    };
    let server = ending.served_by.as_ref().unwrap_or(&pick.chosen().endpoint.target.name);
    matches!(ending.error, Some(ErrorKind::Left | ErrorKind::CutReply | ErrorKind::ServerError))
        && losses.explains(server, decision.arrived_at + ending.duration)
}

fn profile(Reasoning { profile, reason, ranked, contenders, term_names }: &Reasoning) -> Value {
    let candidate = |Contender { endpoint, score, matched_tokens, terms }: &Contender| {
        let terms = term_names.iter().zip(terms).map(|(name, &n)| (name, rounded(n.into())));
        json!({
            "endpoint": endpoint.target.name, "score": rounded(*score),
            "matched_tokens": matched_tokens, "terms": Vec::from_iter(terms),
        })
    };
    let candidates = Vec::from_iter(contenders.iter().map(candidate));
    json!({"profile": &**profile, "reason": reason, "ranked": ranked, "candidates": candidates})
}
