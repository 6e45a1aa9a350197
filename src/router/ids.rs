//! Follows ids: learns from replies which server issued each, and finds that server for a request.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout};

use super::{Router, headers::Headers};
use crate::core::{
    payload::{Api, IdKind, IdScanner, NamedIds},
    pool::{IssuedId, Issuer, Issuers},
    scheduler::Journal,
};

/// How long a request waits for another replica to tell of the id that it names.
const SHARING_DELAY: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub struct IdMemory {
    is_on: bool,
    issuers: Mutex<Issuers>,
    /// Until a server keeps something, no chat can name it, so chats are not searched.
    has_objects: AtomicBool,
    pub(super) journal: OnceLock<Arc<Journal>>,
    heard_from_peer: Notify,
}

/// The ids that a request names, and the kind that its reply will issue.
#[derive(Debug, Default)]
pub struct RequestIds {
    named: NamedIds,
    issues: Option<IdKind>,
    is_generation: bool,
}

impl RequestIds {
    pub fn has_reference(&self) -> bool {
        self.named.has_reference
    }

    pub(super) fn into_scanner(self) -> Option<IdScanner> {
        Some(IdScanner::new(self.issues?, self.named))
    }
}

impl IdMemory {
    pub(super) fn new(is_on: bool) -> Self {
        Self { is_on, ..Self::default() }
    }

    /// Reads a request. `body` is its text, or as much of that as was held.
    pub(super) fn read(&self, headers: &Headers, body: Option<&[u8]>) -> RequestIds {
        if !self.is_on {
            return RequestIds::default();
        }
        let path = headers.path().unwrap_or_default();
        let is_generation = !Api::of_path(&path).may_store();
        let mut named = NamedIds::default();
        if !is_generation || self.has_objects.load(Relaxed) {
            named.read_path(&path);
            headers.0.iter().for_each(|(name, value)| named.read_header(name, value));
            body.into_iter().for_each(|body| named.read_body(body));
        }
        // What a GET shows was not made by it, and may be on every server, as a model is.
        let creates = body.is_some() || headers.get(":method").as_deref() == Some("POST");
        let kind = if is_generation { IdKind::Generation } else { IdKind::Object };
        RequestIds { named, issues: creates.then_some(kind), is_generation }
    }

    pub fn issuer_of(&self, ids: &RequestIds) -> Option<Issuer> {
        if ids.named.is_empty() {
            return None;
        }
        // A chat that quotes an earlier one needs nothing from its server.
        let kinds = [IdKind::Object, IdKind::Part, IdKind::Generation];
        let kinds = if ids.is_generation { &kinds[..2] } else { &kinds };
        self.issuers.lock().find(ids.named.iter(), kinds)
    }

    pub(super) fn issue(&self, issued: IssuedId) {
        self.remember(issued);
        self.journal.get().into_iter().for_each(|journal| journal.note_id(issued));
    }

    pub fn hear_from_peer(&self, issued: IssuedId) {
        self.remember(issued);
        if issued.kind != IdKind::Generation {
            self.heard_from_peer.notify_waiters();
        }
    }

    fn remember(&self, issued: IssuedId) {
        self.issuers.lock().remember(issued);
        self.has_objects.fetch_or(issued.kind == IdKind::Object, Relaxed);
    }
}

impl Router {
    /// Whether the request names an id that another replica may have seen a moment ago.
    pub fn may_hear_of(&self, ids: &RequestIds) -> bool {
        ids.has_reference()
            && self.metrics.sharing.is_connected.load(Relaxed)
            && self.ids.issuer_of(ids).is_none()
    }

    /// Waits briefly for another replica to tell of one of the ids.
    pub async fn await_issuer(&self, ids: &RequestIds) {
        let hear = async {
            loop {
                let news = self.ids.heard_from_peer.notified();
                if self.ids.issuer_of(ids).is_some() {
                    return;
                }
                news.await;
            }
        };
        let _ = timeout(SHARING_DELAY, hear).await;
    }
}
