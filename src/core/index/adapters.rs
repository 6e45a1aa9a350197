//! Which model names are LoRA adapters.

use foldhash::HashSet;
use parking_lot::RwLock;
use twox_hash::XxHash3_64;

const MAX_ADAPTERS: usize = 10_000;

/// The adapter names seen in KV events. Any other name means the base model.
#[derive(Debug, Default)]
pub struct Adapters(RwLock<HashSet<u64>>);

impl Adapters {
    pub fn note(&self, name: &str) {
        let mut known = self.0.write();
        if known.len() < MAX_ADAPTERS {
            known.insert(XxHash3_64::oneshot(name.as_bytes()));
        }
    }

    /// The adapter that a request's model names, or "". SGLang takes `base:adapter`, where either
    /// part may have colons of its own.
    pub fn named_by<'a>(&self, model: &'a str) -> &'a str {
        let suffixes = [model.split_once(':'), model.rsplit_once(':')].into_iter().flatten();
        let mut names = [model].into_iter().chain(suffixes.map(|(_, adapter)| adapter.trim()));
        let known = self.0.read();
        names.find(|name| known.contains(&XxHash3_64::oneshot(name.as_bytes()))).unwrap_or("")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_adapter_is_named_alone_or_after_its_base() {
        let adapters = Adapters::default();
        ["sql", "sql:v2"].into_iter().for_each(|name| adapters.note(name));
        let models = ["sql", "base: sql", "s3://base:sql", "base:sql:v2", "sql:v2", "base:8b"];
        let expected = ["sql", "sql", "sql", "sql:v2", "sql:v2", ""];
        assert_eq!(models.map(|model| adapters.named_by(model)), expected);
    }
}
