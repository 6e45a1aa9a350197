//! The latest changes, for someone who asks what happened.

use std::{collections::VecDeque, time::SystemTime};

use serde::Serialize;
use serde_json::{Value, json};

use super::{Level, timestamp};

/// The limit is on each kind, so that an endpoint that flaps does not push out a reload.
const KEPT_OF_A_KIND: usize = 100;

/// Events of one moment are recorded in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Membership,
    Restart,
    Health,
    /// A problem of the whole pool has begun or ended.
    Pool,
    Config,
    Leader,
    Process,
}

struct Event {
    number: u64,
    time: SystemTime,
    kind: Kind,
    level: Level,
    text: String,
}

#[derive(Default)]
pub struct Events(VecDeque<Event>);

impl Events {
    pub fn add(&mut self, kind: Kind, level: Level, text: impl Into<String>, time: SystemTime) {
        let number = self.0.front().map_or(1, |newest| newest.number + 1);
        self.0.push_front(Event { number, time, kind, level, text: text.into() });
        let mut alike = self.0.iter().enumerate().filter(|(_, event)| event.kind == kind);
        if let Some((oldest, _)) = alike.nth(KEPT_OF_A_KIND) {
            self.0.remove(oldest);
        }
    }

    /// Newest first.
    pub fn to_json(&self) -> Value {
        let describe = |Event { number, time, kind, level, text }: &Event| {
            let time = timestamp(*time);
            json!({"number": number, "time": time, "kind": kind, "level": level, "text": text})
        };
        self.0.iter().map(describe).collect()
    }
}
