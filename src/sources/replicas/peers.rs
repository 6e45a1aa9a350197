//! Applies the other replicas' events to the scheduler. There is no I/O and no clock here.

use std::{
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet};
use prost::Message as _;

use super::{
    prefix_history::PrefixHistory,
    store::EntryId,
    wire::{self, Batch, Dispatch, Prefix, STAGES, VERSION, event::Kind},
};
use crate::core::{
    index::{Chain, MAX_BLOCK_TOKENS, MIN_BLOCK_TOKENS},
    pool::Endpoint,
    scheduler::{Assignment, Outcome, Page, RequestFeatures},
};
use crate::router::Router;
use crate::telemetry::Skipped;

/// The silence after which a replica is taken for dead. A busy one writes every second.
const SILENCE: Duration = Duration::from_secs(3);
/// How long its requests are remembered, in case it was the store or the network that paused.
const MEMORY: Duration = Duration::from_secs(15 * 60);
const MAX_OPEN_REQUESTS: usize = 100_000;

#[derive(Debug)]
struct Peer {
    heard_at: Instant,
    open: HashMap<u64, Open>,
    /// Those of its open requests that are counted on an endpoint now.
    counted: HashMap<u64, Assignment>,
}

/// What is needed to count a request again. The dispatch has no prefixes.
#[derive(Debug)]
struct Open {
    dispatch: Dispatch,
    has_first_token: bool,
}

/// A batch's version field alone, which can be decoded in every version of the format.
#[derive(prost::Message)]
struct Versioned {
    #[prost(uint32, tag = "1")]
    version: u32,
}

#[derive(Debug)]
pub struct Peers {
    router: Arc<Router>,
    own_id: u64,
    pub(super) prefix_history: PrefixHistory,
    all: HashMap<u64, Peer>,
    /// The last entry that was read.
    pub(super) cursor: EntryId,
    /// Lengthens [`SILENCE`].
    pub(super) state_ttl: Duration,
}

/// When an entry was written.
#[derive(Clone, Copy)]
pub struct Moment {
    pub at: Instant,
    /// It was written or read late, so the engines' counters have long since shown its effect.
    pub is_past: bool,
}

impl Peers {
    pub fn new(router: Arc<Router>, own_id: u64, stream_bytes: u64) -> Self {
        let prefix_history = PrefixHistory::new(stream_bytes);
        Self {
            router,
            own_id,
            prefix_history,
            all: HashMap::default(),
            cursor: EntryId::default(),
            state_ttl: Duration::ZERO,
        }
    }

    pub fn encode(&self, page: Page, is_late: bool) -> Vec<Vec<u8>> {
        wire::encode(page, self.own_id, is_late, &self.prefix_history)
    }

    pub fn apply(&mut self, id: EntryId, entry: &[u8], moment: Moment) {
        self.cursor = id;
        self.prefix_history.note_entry(id, entry.len());
        let batch = match Versioned::decode(entry).map_or(0, |found| found.version) {
            0 => Err(Skipped::Malformed),
            VERSION => Batch::decode(entry).map_err(|_| Skipped::Malformed),
            _ => Err(Skipped::Newer),
        };
        let Batch { replica, events, late, ids, .. } = match batch {
            Ok(batch) => batch,
            Err(reason) => return self.router.metrics.sharing.skip(reason),
        };
        for issued in ids.into_iter().filter(|_| replica != self.own_id) {
            self.router.ids.hear_from_peer(issued.into());
        }
        let moment = Moment { is_past: moment.is_past || late, ..moment };
        let fresh =
            || Peer { heard_at: moment.at, open: HashMap::default(), counted: HashMap::default() };
        let mut peer = self.all.remove(&replica).unwrap_or_else(fresh);
        peer.heard_at = moment.at;
        for kind in events.into_iter().map(|event| event.kind) {
            if let Some(Kind::Dispatch(dispatch)) = &kind {
                dispatch.prefixes.iter().for_each(|prefix| self.prefix_history.learn(prefix));
            }
            if replica == self.own_id {
                continue;
            }
            let kind = kind.ok_or(Skipped::Newer);
            match kind.and_then(|kind| self.apply_event(&mut peer, kind, moment)) {
                Ok(()) => _ = self.router.metrics.sharing.applied.fetch_add(1, Relaxed),
                Err(reason) => self.router.metrics.sharing.skip(reason),
            }
        }
        if !peer.open.is_empty() {
            self.all.insert(replica, peer);
        }
        self.note_change();
    }

    /// Stops counting the requests of the replicas that have fallen silent.
    pub fn expire(&mut self, now: Instant) {
        let silence = |peer: &Peer| now.saturating_duration_since(peer.heard_at);
        let silent = self
            .all
            .values_mut()
            .filter(|peer| silence(peer) > self.state_ttl.clamp(SILENCE, MEMORY));
        let ended: Vec<_> =
            silent.flat_map(|peer| mem::take(&mut peer.counted).into_values()).collect();
        self.all.retain(|_, peer| silence(peer) <= MEMORY);
        if !ended.is_empty() {
            self.finish(ended, Outcome::ran(0), now);
            self.note_change();
        }
    }

    fn apply_event(&self, peer: &mut Peer, kind: Kind, moment: Moment) -> Result<(), Skipped> {
        match kind {
            Kind::Dispatch(_) if peer.open.len() >= MAX_OPEN_REQUESTS => {
                return Err(Skipped::Malformed);
            }
            // It is said again after a loss, which this reader may not have shared.
            Kind::Dispatch(dispatch) if peer.counted.contains_key(&dispatch.request) => {}
            Kind::Dispatch(dispatch) => {
                let (request, assignment) = (dispatch.request, self.assign(&dispatch, moment));
                let dispatch = Dispatch { prefixes: Vec::new(), ..dispatch };
                peer.open.insert(request, Open { dispatch, has_first_token: false });
                peer.counted.insert(request, assignment?);
            }
            Kind::FirstToken(event) => {
                peer.open.entry(event.request).and_modify(|open| open.has_first_token = true);
                if let Some(assignment) = peer.counted.get_mut(&event.request) {
                    if moment.is_past {
                        assignment.mark_late();
                    }
                    self.router.peer_first_token(assignment, moment.at);
                }
            }
            Kind::Finish(wire::Finish {
                request,
                refused,
                input_tokens,
                output_tokens,
                cached_tokens,
            }) => {
                let cached_tokens = cached_tokens.filter(|_| !moment.is_past);
                let ran = Outcome::Ran { input_tokens, output_tokens, cached_tokens };
                let outcome = if refused { Outcome::Refused } else { ran };
                peer.open.remove(&request);
                self.finish(peer.counted.remove(&request), outcome, moment.at);
            }
            Kind::Heartbeat(heartbeat) => {
                let open = HashSet::from_iter(heartbeat.open_requests);
                peer.open.retain(|request, _| open.contains(request));
                let ended = peer.counted.extract_if(|request, _| !open.contains(request));
                self.finish(ended.map(|(_, assignment)| assignment), Outcome::ran(0), moment.at);
                self.count_the_rest(peer, moment);
            }
        }
        Ok(())
    }

    /// Counts the open requests that a silence ended, or whose endpoint was not yet known.
    fn count_the_rest(&self, Peer { open, counted, .. }: &mut Peer, moment: Moment) {
        for (&request, Open { dispatch, has_first_token }) in open {
            if !counted.contains_key(&request)
                && let Ok(mut assignment) = self.assign(dispatch, moment)
            {
                assignment.mark_late();
                if *has_first_token {
                    self.router.peer_first_token(&mut assignment, moment.at);
                }
                counted.insert(request, assignment);
            }
        }
    }

    fn assign(&self, dispatch: &Dispatch, moment: Moment) -> Result<Assignment, Skipped> {
        let stage = STAGES.iter().find(|&&(sent, _)| i32::from(sent) == dispatch.stage);
        let &(_, stage) = stage.ok_or(Skipped::Newer)?;
        let address = dispatch.endpoint_address.parse().map_err(|_| Skipped::Malformed)?;
        // A new pod may have an old one's address, and a restarted engine has lost its cache.
        let is_same = |endpoint: &Arc<Endpoint>| {
            let started_at = endpoint.snapshot().reading.started_at.filter(|_| moment.is_past);
            endpoint.target.name == dispatch.endpoint_name
                && started_at.is_none_or(|seconds| seconds <= self.cursor.milliseconds / 1000)
        };
        let endpoint =
            self.router.pool.find(address).filter(is_same).ok_or(Skipped::UnknownEndpoint)?;

        let mut features = RequestFeatures::empty(self.router.policy(), true);
        features.prompt_tokens = dispatch.prompt_tokens;
        features.target_model.clone_from(&dispatch.target_model);
        features.max_tokens = dispatch.max_tokens;
        features.output_length = dispatch.output_length().into();
        features.token_ratio = dispatch.token_ratio.map_or(1.0, f64::from);
        for (index, chain) in features.policy.indexes.iter().zip(&mut features.chains) {
            if let Some(prefix) =
                dispatch.prefixes.iter().find(|prefix| *prefix.index == *index.name)
            {
                *chain = self.chain_of(prefix)?;
            }
        }

        let rank = dispatch.rank.and_then(|rank| rank.try_into().ok());
        let assignment = self.router.peer_dispatch(&endpoint, rank, stage, features, moment.at);
        let mut assignment = assignment.ok_or(Skipped::UnknownEndpoint)?;
        if moment.is_past {
            assignment.mark_late();
        }
        Ok(assignment)
    }

    /// Rebuilds a prefix's hash chain. An unknown one is empty, so its request still adds load.
    fn chain_of(&self, prefix: &Prefix) -> Result<Chain, Skipped> {
        let block_tokens = prefix.block_tokens;
        let blocks = prefix.hashes.len() as u64 + u64::from(prefix.known_blocks);
        if !(MIN_BLOCK_TOKENS..=MAX_BLOCK_TOKENS).contains(&block_tokens)
            || blocks * u64::from(block_tokens) > u32::MAX.into()
        {
            return Err(Skipped::Malformed);
        }
        let hashes = self.prefix_history.expand(prefix).unwrap_or_else(|| {
            self.router.metrics.sharing.skip(Skipped::UnknownPrefix);
            Vec::new()
        });
        Ok(Chain::new(block_tokens, hashes))
    }

    fn finish(
        &self,
        assignments: impl IntoIterator<Item = Assignment>,
        outcome: Outcome,
        at: Instant,
    ) {
        assignments
            .into_iter()
            .for_each(|assignment| self.router.peer_finish(assignment, outcome, at));
    }

    fn note_change(&self) {
        let open = self.all.values().map(|peer| peer.counted.len() as u64).sum();
        self.router.metrics.sharing.peer_requests.store(open, Relaxed);
        self.router.flow_control.wake();
    }
}
