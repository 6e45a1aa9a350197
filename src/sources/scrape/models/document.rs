//! The document at `/v1/models`.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::core::pool::{Model, ModelList};

pub const MAX_MODELS: usize = 4096;
const MAX_NAME_BYTES: usize = 1024;
const MAX_DOCUMENT_BYTES: usize = 4 << 20;
/// A list keeps whole entries up to this size, and past it only the names.
const CARD_BYTES: usize = 64 << 10;
/// vLLM and llama.cpp make these up anew for each reply.
const PASSING_FIELDS: [&str; 2] = ["created", "permission"];

#[derive(Deserialize)]
struct Document {
    data: Vec<Map<String, Value>>,
    #[serde(default)]
    models: Value,
}

/// `None` unless it lists a model, and is within the limits: part of a list would hide the rest.
pub fn read_model_list(page: &[u8]) -> Option<ModelList> {
    if page.len() > MAX_DOCUMENT_BYTES {
        return None;
    }
    let (text, _) = encoding_rs::UTF_8.decode_with_bom_removal(page);
    let Document { data, models: ollama_cards } = serde_json::from_str(&text).ok()?;
    let (keeps_cards, mut models) = (page.len() <= CARD_BYTES, Vec::new());
    for card in data {
        let aliases = card.get("aliases").and_then(Value::as_array).into_iter().flatten();
        for name in card.get("id").into_iter().chain(aliases).filter_map(name_in) {
            let parent = card.get("parent").and_then(name_in).filter(|&parent| parent != name);
            let context_tokens = card.get("max_model_len").and_then(Value::as_u64);
            let card = if keeps_cards { card.clone() } else { Map::new() };
            models.push(Model {
                name: name.into(),
                parent: parent.map(Into::into),
                context_tokens,
                card,
            });
            if models.len() > MAX_MODELS {
                return None;
            }
        }
    }
    let mut list = ModelList::new(models, true);
    if let (Value::Array(cards), true) = (ollama_cards, keeps_cards) {
        list.ollama_cards = cards;
    }
    (!list.models().is_empty()).then_some(list)
}

fn name_in(value: &Value) -> Option<&str> {
    value.as_str().filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len()))
}

pub fn is_same(old: &ModelList, new: &ModelList) -> bool {
    fn lasting(model: &Model) -> (&str, &Option<String>, Vec<(&String, &Value)>) {
        let fields = model.card.iter().filter(|(key, _)| !PASSING_FIELDS.contains(&key.as_str()));
        (&model.name, &model.parent, fields.collect())
    }
    old.is_whole == new.is_whole
        && old.models().iter().map(lasting).eq(new.models().iter().map(lasting))
}
