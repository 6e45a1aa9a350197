//! The pool's merged list of models, which answers `GET /v1/models`.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::{Map, Value, json};

use super::{Refusal, Router, headers::Headers};
use crate::core::{plugins::MODELS_RESPONDER, pool::ModelList};

const PATH: &str = "/v1/models";
/// All that `models-responder` shows of a model.
const PUBLIC_FIELDS: [&str; 5] = ["id", "object", "created", "owned_by", "shutdown_date"];

type Card = Map<String, Value>;

impl Router {
    /// The reply to a request for the list or for one of its entries. `None` if it is any other
    /// request, or one that the servers must answer.
    pub fn describe_models(&self, headers: &Headers) -> Option<Result<String, Refusal>> {
        let path =
            headers.get(":path").filter(|_| headers.get(":method").as_deref() == Some("GET"))?;
        let (_, rest) = path.split('?').next()?.split_once(PATH)?;
        let wanted = if rest.is_empty() { "" } else { rest.strip_prefix('/')? };
        let has_responder = self.policy().plugins.iter().any(|p| p.info.kind == MODELS_RESPONDER);
        let lists = self.model_lists();
        if has_responder && lists.is_empty() && wanted.is_empty() {
            return Some(Err(Refusal::NoModelList));
        }
        // What metrics show of one model is less than its servers would tell the client.
        let adds_nothing = lists.iter().all(|list| !list.is_whole && list == &lists[0]);
        if !has_responder && (adds_nothing || !self.routes_by_model()) {
            return None;
        }
        let mut cards = self.cards(&lists);
        if has_responder {
            let is_public = |key: &String, _: &mut Value| PUBLIC_FIELDS.contains(&key.as_str());
            cards.values_mut().for_each(|card| card.retain(is_public));
        }
        if !wanted.is_empty() {
            let name = percent_encoding::percent_decode_str(wanted).decode_utf8_lossy();
            return match cards.remove(&*name) {
                Some(card) => Some(Ok(Value::from(card).to_string())),
                None => {
                    let rejects = self.scheduler().settings.rejects_unknown_models;
                    rejects.then(|| Err(self.unknown_model(&name)))
                }
            };
        }
        let mut reply = json!({"object": "list", "data": Vec::from_iter(cards.into_values())});
        let ollama_cards = lists.iter().flat_map(|list| &list.ollama_cards);
        let ollama_cards = BTreeMap::from_iter(ollama_cards.map(|c| (c["name"].as_str(), c)));
        if !has_responder && !ollama_cards.is_empty() {
            reply["models"] = ollama_cards.into_values().cloned().collect();
        }
        Some(Ok(reply.to_string()))
    }

    /// Every name that a request may give, in order.
    pub fn model_names(&self) -> Vec<String> {
        self.cards(&self.model_lists()).into_keys().collect()
    }

    pub fn unknown_model(&self, name: &str) -> Refusal {
        const MOST_NAMED: usize = 100;
        let names = self.model_names();
        let mut known = Vec::from_iter(names.iter().take(MOST_NAMED).map(|n| format!("`{n}`")));
        known.extend((names.len() > MOST_NAMED).then(|| "and others in /v1/models".into()));
        Refusal::UnknownModel { name: name.into(), known: known.join(", ") }
    }

    fn model_lists(&self) -> Vec<Arc<ModelList>> {
        self.pool.members().iter().filter_map(|endpoint| endpoint.models()).collect()
    }

    /// An entry for each model, and for each name that a rewrite takes.
    fn cards(&self, lists: &[Arc<ModelList>]) -> BTreeMap<String, Card> {
        let mut cards = BTreeMap::<&str, Option<&Card>>::new();
        for model in lists.iter().flat_map(|list| list.models()) {
            let card = cards.entry(&model.name).or_default();
            *card = card.or(Some(&model.card).filter(|card| !card.is_empty()));
        }
        let rules = self.pool.rules.load();
        let aliases = Vec::from_iter(rules.exact.iter().map(|(alias, rewrite)| {
            (&**alias, rewrite.targets.iter().find_map(|(target, _)| *cards.get(&**target)?))
        }));
        cards.extend(aliases);
        let complete = |(name, card): (&str, Option<&Card>)| {
            let mut card = card.cloned().unwrap_or_default();
            card.insert("id".into(), name.into());
            for (key, usual) in
                [("object", json!("model")), ("created", json!(0)), ("owned_by", json!("usher"))]
            {
                card.entry(key).or_insert(usual);
            }
            (name.to_owned(), card)
        };
        cards.into_iter().map(complete).collect()
    }
}
