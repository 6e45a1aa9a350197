//! A batch of events in msgpack, as arrays or maps, with whatever fields its release has.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use twox_hash::XxHash3_64;

const MAX_DEPTH: usize = 16;
const MAX_EVENTS: usize = 1 << 18;

/// The order of an array's fields after its tag.
const STORED_FIELDS: &[&str] = &[
    "block_hashes",
    "parent_block_hash",
    "token_ids",
    "block_size",
    "lora_id",
    "medium",
    "lora_name_or_metadata",
    "extra_keys",
    "group_idx",
    "kv_cache_spec_kind",
];
const REMOVED_FIELDS: &[&str] = &["block_hashes", "medium", "group_idx"];

#[derive(Clone, Copy, Default, Deserialize, PartialEq, Eq)]
#[serde(field_identifier)]
pub enum Kind {
    BlockStored,
    BlockRemoved,
    AllBlocksCleared,
    #[default]
    #[serde(other)]
    Unknown,
}

/// A salt, an adapter's name, or a media item, which newer releases give with its offset.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum ExtraKey {
    Text(String),
    AtOffset(String, i64),
    Other(IgnoredAny),
}

/// Where vLLM's arrays have the adapter's name, SGLang's have a map.
#[derive(Deserialize)]
#[serde(untagged)]
enum NameOrMetadata {
    Name(String),
    Metadata { cache_salt: String },
}

/// Reads a field that an event can do without. Engines give one name or place to different things,
/// so a value of another type is skipped.
fn optional<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    value: D,
) -> Result<Option<T>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Value<T> {
        Expected(Option<T>),
        Other(IgnoredAny),
    }
    Ok(if let Value::Expected(value) = Value::deserialize(value)? { value } else { None })
}

#[derive(Default)]
pub struct Event {
    pub kind: Kind,
    pub hashes: Vec<Hash>,
    pub parent: Option<Hash>,
    pub tokens: Vec<u32>,
    pub block_tokens: usize,
    pub adapter_id: Option<i64>,
    pub adapter: Option<String>,
    pub medium: Option<String>,
    /// Which of the stores that share the medium has the block.
    pub owner: Option<String>,
    pub salt: Option<String>,
    /// The extra hash inputs of each block.
    pub extra_keys: Vec<Option<Vec<ExtraKey>>>,
    pub group: Option<u32>,
    pub group_kind: Option<String>,
}

#[derive(Default)]
pub struct Batch {
    pub events: Vec<Event>,
    pub rank: u16,
    skips_events: bool,
}

/// Decodes a batch. The error is dropped, since it could quote a prompt.
pub fn decode(payload: &[u8]) -> Option<Batch> {
    read_into(Batch::default(), payload)
}

pub fn rank_of(payload: &[u8]) -> Option<u16> {
    Some(read_into(Batch { skips_events: true, ..Batch::default() }, payload)?.rank)
}

fn read_into(batch: Batch, payload: &[u8]) -> Option<Batch> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(payload);
    decoder.set_max_depth(MAX_DEPTH);
    decoder.deserialize_seq(batch).ok()
}

/// An engine's own name for a block: unsigned in vLLM, or bytes, and signed in SGLang.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Hash(u64);

impl<'de> Deserialize<'de> for Hash {
    fn deserialize<D: Deserializer<'de>>(decoder: D) -> Result<Self, D::Error> {
        decoder.deserialize_any(Self(0))
    }
}

impl Visitor<'_> for Hash {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a hash")
    }

    fn visit_u64<E>(self, hash: u64) -> Result<Self, E> {
        Ok(Self(hash))
    }

    fn visit_i64<E>(self, hash: i64) -> Result<Self, E> {
        Ok(Self(hash as u64))
    }

    fn visit_bytes<E>(self, hash: &[u8]) -> Result<Self, E> {
        Ok(Self(XxHash3_64::oneshot(hash)))
    }
}

/// With EAGLE, SGLang gives each token paired with the next.
struct Token(u32);

impl<'de> Deserialize<'de> for Token {
    fn deserialize<D: Deserializer<'de>>(decoder: D) -> Result<Self, D::Error> {
        decoder.deserialize_any(Self(0))
    }
}

impl<'de> Visitor<'de> for Token {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a token")
    }

    fn visit_u64<E>(self, id: u64) -> Result<Self, E> {
        Ok(Self(id as u32))
    }

    fn visit_i64<E>(self, id: i64) -> Result<Self, E> {
        Ok(Self(id as u32))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> Result<Self, A::Error> {
        let first = pair.next_element()?.unwrap_or(self);
        IgnoredAny.visit_seq(pair)?;
        Ok(first)
    }
}

impl<'de> Visitor<'de> for Batch {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a time, events and a rank")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        items.next_element::<IgnoredAny>()?;
        let events = match self.skips_events {
            true => items.next_element::<IgnoredAny>()?.map(drop),
            false => items.next_element_seed(Events(&mut self.events))?,
        };
        events.ok_or(de::Error::missing_field("events"))?;
        self.rank = items.next_element::<Option<u16>>()?.flatten().unwrap_or(0);
        IgnoredAny.visit_seq(items)?;
        Ok(self)
    }
}

struct Events<'a>(&'a mut Vec<Event>);

impl<'de> DeserializeSeed<'de> for Events<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, decoder: D) -> Result<(), D::Error> {
        decoder.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for Events<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "at most {MAX_EVENTS} events")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        if let Some(count) = items.size_hint().filter(|&count| count > MAX_EVENTS) {
            return Err(de::Error::invalid_length(count, &self));
        }
        while let Some(event) = items.next_element()? {
            self.0.push(event);
        }
        Ok(())
    }
}

impl<'de> Deserialize<'de> for Event {
    fn deserialize<D: Deserializer<'de>>(decoder: D) -> Result<Self, D::Error> {
        decoder.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Event {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an event")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        self.kind = items.next_element()?.unwrap_or_default();
        let names = match self.kind {
            Kind::BlockStored => STORED_FIELDS,
            Kind::BlockRemoved => REMOVED_FIELDS,
            Kind::AllBlocksCleared | Kind::Unknown => &[],
        };
        for name in names {
            items.next_element_seed(Field(name, &mut self))?;
        }
        IgnoredAny.visit_seq(items)?;
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        let mut is_tagged = false;
        while let Some(name) = fields.next_key::<&str>()? {
            // An unknown kind may use a known name for something else.
            let is_opaque = is_tagged && self.kind == Kind::Unknown;
            fields.next_value_seed(Field(if is_opaque { "" } else { name }, &mut self))?;
            is_tagged |= name == "type";
        }
        Ok(self)
    }
}

struct Field<'a>(&'a str, &'a mut Event);

impl<'de> DeserializeSeed<'de> for Field<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, value: D) -> Result<(), D::Error> {
        let Self(name, event) = self;
        match name {
            "type" => event.kind = Kind::deserialize(value)?,
            "block_hashes" => event.hashes = Vec::deserialize(value)?,
            "parent_block_hash" => event.parent = Option::deserialize(value)?,
            "token_ids" => {
                let tokens: Vec<Token> = Option::deserialize(value)?.unwrap_or_default();
                event.tokens = tokens.into_iter().map(|token| token.0).collect();
            }
            "block_size" => event.block_tokens = Option::deserialize(value)?.unwrap_or_default(),
            "lora_id" => event.adapter_id = optional(value)?,
            "lora_name" => event.adapter = optional(value)?,
            "medium" => event.medium = optional(value)?,
            "cache_salt" => event.salt = optional(value)?,
            "extra_keys" => event.extra_keys = optional(value)?.unwrap_or_default(),
            "group_idx" => event.group = optional(value)?,
            "kv_cache_spec_kind" => event.group_kind = optional(value)?,
            "ownership" => event.owner = optional(value)?,
            "lora_name_or_metadata" => match optional(value)? {
                Some(NameOrMetadata::Name(name)) => event.adapter = Some(name),
                Some(NameOrMetadata::Metadata { cache_salt }) => event.salt = Some(cache_salt),
                None => {}
            },
            _ => _ = IgnoredAny::deserialize(value)?,
        }
        Ok(())
    }
}
