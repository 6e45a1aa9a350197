//! The protobuf messages of `proto/`, and the encoding of this replica's events in them.

use prost::Message as _;

use super::prefix_history::PrefixHistory;
use crate::core::{
    index::{Chain, IndexSpec},
    payload, pool,
    scheduler::{self, Outcome, Page},
};

include!(concat!(env!("OUT_DIR"), "/usher.replica.v1.rs"));

pub const VERSION: u32 = 1;
/// A backlog is cut into entries of about this size, so that readers take it in steps.
const ENTRY_BYTES: usize = 16 << 10;
const MAX_MODEL_BYTES: usize = 256;

pub const STAGES: [(Stage, scheduler::Stage); 4] = [
    (Stage::Whole, scheduler::Stage::Whole),
    (Stage::Encode, scheduler::Stage::Encode),
    (Stage::Prefill, scheduler::Stage::Prefill),
    (Stage::Decode, scheduler::Stage::Decode),
];

impl From<payload::OutputLength> for OutputLength {
    fn from(length: payload::OutputLength) -> Self {
        match length {
            payload::OutputLength::Unknown => Self::Unknown,
            payload::OutputLength::Short => Self::Short,
            payload::OutputLength::Long => Self::Long,
        }
    }
}

impl From<OutputLength> for payload::OutputLength {
    fn from(length: OutputLength) -> Self {
        match length {
            OutputLength::Unknown => Self::Unknown,
            OutputLength::Short => Self::Short,
            OutputLength::Long => Self::Long,
        }
    }
}

impl From<pool::IssuedId> for IssuedId {
    fn from(pool::IssuedId { id, kind, issuer }: pool::IssuedId) -> Self {
        let kind = match kind {
            payload::IdKind::Object => IdKind::Object,
            payload::IdKind::Part => IdKind::Part,
            payload::IdKind::Generation => IdKind::Generation,
        };
        Self { id: id.0, issuer: issuer.0, kind: kind.into() }
    }
}

impl From<IssuedId> for pool::IssuedId {
    fn from(issued: IssuedId) -> Self {
        let kind = match issued.kind() {
            IdKind::Object => payload::IdKind::Object,
            IdKind::Part => payload::IdKind::Part,
            IdKind::Generation => payload::IdKind::Generation,
        };
        Self { id: payload::Id(issued.id), kind, issuer: pool::Issuer(issued.issuer) }
    }
}

/// Encodes a page of the journal as stream entries.
pub fn encode(page: Page, replica: u64, late: bool, history: &PrefixHistory) -> Vec<Vec<u8>> {
    let heartbeat =
        page.open.map(|open_requests| event::Kind::Heartbeat(Heartbeat { open_requests }));
    let late = late || !page.repeats.is_empty();
    let kinds =
        page.events.into_iter().map(|(request, event)| kind_of(request, event, Some(history)));
    let repeats = page.repeats.into_iter().map(|(request, event)| kind_of(request, event, None));
    let ids = page.ids.into_iter().map(|id| Batch { ids: vec![id.into()], ..Batch::default() });
    let of_event = |kind| Batch { events: vec![Event { kind: Some(kind) }], ..Batch::default() };
    let mut entries: Vec<Vec<u8>> = Vec::new();
    for batch in ids.chain(kinds.chain(repeats).chain(heartbeat).map(of_event)) {
        // Concatenated protobuf messages decode as one, with their repeated fields appended.
        match entries.last_mut().filter(|entry| entry.len() < ENTRY_BYTES) {
            Some(entry) => entry.extend(batch.encode_to_vec()),
            None => {
                entries.push(Batch { version: VERSION, replica, late, ..batch }.encode_to_vec())
            }
        }
    }
    entries
}

/// With no `history`, a dispatch tells of its load alone.
fn kind_of(request: u64, event: scheduler::Event, history: Option<&PrefixHistory>) -> event::Kind {
    match event {
        scheduler::Event::Dispatch(endpoint, rank, stage, features) => {
            let chains = features.policy.indexes.iter().zip(&features.chains);
            let chains =
                chains.filter(|(_, c)| !c.hashes.is_empty() && stage != scheduler::Stage::Encode);
            let model = &features.target_model;
            let wire_stage = STAGES.iter().find(|(_, own)| *own == stage);
            event::Kind::Dispatch(Dispatch {
                request,
                endpoint_name: endpoint.target.name.clone(),
                endpoint_address: endpoint.target.address.to_string(),
                stage: wire_stage.map_or(0, |&(sent, _)| sent.into()),
                rank: rank.map(u32::from),
                target_model: model[..model.floor_char_boundary(MAX_MODEL_BYTES)].into(),
                prompt_tokens: features.prompt_tokens,
                max_tokens: features.max_tokens,
                output_length: OutputLength::from(features.output_length).into(),
                token_ratio: (features.token_ratio != 1.0).then_some(features.token_ratio as f32),
                prefixes: chains
                    .filter(|(index, _)| index.burst.is_none())
                    .filter_map(|(index, chain)| Some(prefix_of(index, chain, history?)))
                    .collect(),
            })
        }
        scheduler::Event::FirstToken => event::Kind::FirstToken(FirstToken { request }),
        scheduler::Event::Finish(Outcome::Ran { input_tokens, output_tokens, cached_tokens }) => {
            event::Kind::Finish(Finish {
                request,
                refused: false,
                input_tokens,
                output_tokens,
                cached_tokens,
            })
        }
        scheduler::Event::Finish(Outcome::Refused) => {
            event::Kind::Finish(Finish { request, refused: true, ..Finish::default() })
        }
    }
}

fn prefix_of(index: &IndexSpec, chain: &Chain, history: &PrefixHistory) -> Prefix {
    let (known, rest) = chain.hashes.split_at(history.known_blocks(&chain.hashes));
    Prefix {
        index: index.name.to_string(),
        block_tokens: chain.block_tokens,
        known_blocks: known.len() as u32,
        last_known: known.last().copied().unwrap_or(0),
        hashes: rest.to_vec(),
    }
}
