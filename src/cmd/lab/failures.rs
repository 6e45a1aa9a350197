//! Counts failed requests by their cause.

use std::collections::BTreeMap;

use serde::Serialize;

/// The limit on distinct error messages, since a server may put a unique id in each.
const MAX_CAUSES: usize = 20;

#[derive(Debug, Default, Serialize)]
pub struct Failures(BTreeMap<String, usize>);

impl Failures {
    pub fn add(&mut self, cause: String) {
        self.add_many(cause, 1);
    }

    pub fn add_many(&mut self, cause: String, count: usize) {
        let has_room = self.0.len() < MAX_CAUSES || self.0.contains_key(&cause);
        *self.0.entry(if has_room { cause } else { "other causes".into() }).or_default() += count;
    }

    pub fn total(&self) -> usize {
        self.0.values().sum()
    }

    pub fn by_cause(&self) -> impl Iterator<Item = (&str, usize)> {
        self.0.iter().map(|(cause, &count)| (&**cause, count))
    }
}
