//! Records what a reader asks of a document, so that a test can list the fields that it takes.

use std::cell::RefCell;

#[derive(Clone, Debug, PartialEq)]
pub enum Fact {
    Asked,
    Required,
    /// The kind of value, in words that complete "must be …".
    Takes(String),
    OneOf(Vec<&'static str>),
    ListOfMappings,
    Default(String),
    NoEffect(String),
}

thread_local! {
    static FACTS: RefCell<Option<Vec<(String, Fact)>>> = const { RefCell::new(None) };
}

/// The facts that `read` reveals, each with its field's path, such as `plugins[].type`.
pub fn record(read: impl FnOnce()) -> Vec<(String, Fact)> {
    FACTS.set(Some(Vec::new()));
    read();
    FACTS.take().unwrap()
}

/// The path to one mapping of a document.
#[derive(Default)]
pub(super) struct Trail(RefCell<String>);

impl Trail {
    /// Leads from `parent` through `key`. `joint` is `.` for a mapping, and `[].` for a list's item.
    pub fn follow(&self, parent: &Self, key: &str, joint: &str) {
        self.0.replace(format!("{}{key}{joint}", parent.0.borrow()));
    }

    pub fn note(&self, key: &str, fact: Fact) {
        FACTS.with_borrow_mut(|facts| {
            if let Some(facts) = facts {
                facts.push((format!("{}{key}", self.0.borrow()), fact));
            }
        });
    }
}
