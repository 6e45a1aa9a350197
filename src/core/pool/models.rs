//! What an endpoint serves.

use serde_json::{Map, Value};

/// One name that an endpoint answers to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Model {
    pub name: String,
    /// The base model, if this is a LoRA adapter.
    pub parent: Option<String>,
    /// The longest prompt and reply together, if the list says.
    pub context_tokens: Option<u64>,
    /// The server's own entry in `/v1/models`. It is empty for a name that metrics gave.
    pub card: Map<String, Value>,
}

impl Model {
    pub fn base(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    pub fn adapter(name: &str, parent: &str) -> Self {
        Self { parent: Some(parent.into()), ..Self::base(name) }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ModelList {
    /// Sorted by name.
    models: Vec<Model>,
    /// False if it comes from metrics, which show one name of a model, and only adapters in use.
    pub is_whole: bool,
    /// llama.cpp's second list, in Ollama's format.
    pub ollama_cards: Vec<Value>,
}

impl ModelList {
    pub fn new(mut models: Vec<Model>, is_whole: bool) -> Self {
        models.sort_by(|a, b| a.name.cmp(&b.name));
        models.dedup_by(|a, b| a.name == b.name);
        Self { models, is_whole, ollama_cards: Vec::new() }
    }

    pub fn models(&self) -> &[Model] {
        &self.models
    }

    pub fn find(&self, name: &str) -> Option<&Model> {
        Some(&self.models[self.models.binary_search_by(|model| (*model.name).cmp(name)).ok()?])
    }

    /// The model that a request names.
    pub fn resolve(&self, name: &str) -> Option<&Model> {
        let base_of = |adapter: &str| self.find(adapter)?.parent.as_deref();
        self.find(name).or_else(|| self.find(adapter_after_base(name, base_of)?))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.models.iter().map(|model| &*model.name)
    }

    /// The names of its base models.
    pub fn bases(&self) -> impl Iterator<Item = &str> {
        self.models.iter().map(|model| model.parent.as_deref().unwrap_or(&model.name))
    }
}

/// The adapter in a name of the form `base:adapter`, which SGLang takes too.
pub fn adapter_after_base<'a>(
    name: &str,
    base_of: impl Fn(&str) -> Option<&'a str>,
) -> Option<&str> {
    name.match_indices(':').find_map(|(colon, _)| {
        let adapter = name[colon + 1..].trim();
        (base_of(adapter)? == name[..colon].trim()).then_some(adapter)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_adapter_is_named_alone_or_after_its_base() {
        let models = vec![Model::base("s3://base"), Model::adapter("sql:v2", "s3://base")];
        let list = ModelList::new(models, true);
        let resolved = |name| list.resolve(name).map(|model| &*model.name);
        for name in ["sql:v2", "s3://base:sql:v2", "s3://base: sql:v2"] {
            assert_eq!(resolved(name), Some("sql:v2"), "{name}");
        }
        for name in ["other:sql:v2", "s3://base:sql", "x:s3://base", ""] {
            assert_eq!(resolved(name), None, "{name}");
        }
    }
}
