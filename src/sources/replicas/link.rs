//! Keeps a connection to the store: publishes this replica's events, and reads everyone's.

use std::{
    cell::RefCell,
    convert::Infallible,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use tokio::time::{MissedTickBehavior, interval, sleep};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{
    Moment, Peers, Store,
    store::{Connection, EntryId, PAGE_ENTRIES},
};
use crate::core::scheduler::Journal;
use crate::telemetry::Sharing;

const RETRY_INTERVAL: Duration = Duration::from_millis(500);
const HEARTBEAT: Duration = Duration::from_secs(1);

pub struct Link<'a> {
    pub store: &'a Store,
    pub journal: &'a Journal,
    pub peers: &'a RefCell<Peers>,
    pub metrics: &'a Sharing,
    /// Cancelled once the stream's backlog has been read, or the store has failed.
    pub caught_up: &'a CancellationToken,
}

impl Link<'_> {
    pub async fn stay_connected(&self) {
        let mut is_first = true;
        loop {
            let Err(error) = self.run().await;
            if self.metrics.is_connected.swap(false, Relaxed) | std::mem::take(&mut is_first) {
                // The client's errors quote their own causes.
                let error = match error.downcast_ref::<redis::RedisError>() {
                    Some(error) => error.to_string(),
                    None => format!("{error:#}"),
                };
                let store = self.store.address();
                warn!(
                    store,
                    error, "no shared state; routing from this replica's own until it is back"
                );
            }
            self.caught_up.cancel();
            sleep(RETRY_INTERVAL).await;
        }
    }

    async fn run(&self) -> anyhow::Result<Infallible> {
        let (mut reader, mut writer) =
            tokio::try_join!(self.store.connect(), self.store.connect())?;
        self.catch_up(&mut reader).await?;
        self.caught_up.cancel();
        tokio::select! {
            failure = self.follow(&mut reader) => failure,
            failure = self.publish(&mut writer) => failure,
        }
    }

    async fn catch_up(&self, reader: &mut Connection<'_>) -> anyhow::Result<()> {
        let (milliseconds, now) = (reader.milliseconds().await?, Instant::now());
        // A store that took over from another may have an earlier clock, and so give lower ids.
        if self.peers.borrow().cursor.milliseconds > milliseconds {
            self.peers.borrow_mut().cursor = EntryId { milliseconds, number: 0 };
        }
        loop {
            let cursor = self.peers.borrow().cursor;
            let entries = reader.read(cursor, false).await?;
            let mut peers = self.peers.borrow_mut();
            for (id, entry) in &entries {
                let age = Duration::from_millis(milliseconds.saturating_sub(id.milliseconds));
                let at = now.checked_sub(age).unwrap_or(now);
                peers.expire(at);
                peers.apply(*id, entry, Moment { at, is_past: true });
            }
            if entries.len() < PAGE_ENTRIES {
                peers.expire(Instant::now());
                return Ok(());
            }
        }
    }

    async fn follow(&self, reader: &mut Connection<'_>) -> anyhow::Result<Infallible> {
        loop {
            let cursor = self.peers.borrow().cursor;
            for (id, entry) in reader.read(cursor, true).await? {
                let moment = Moment { at: Instant::now(), is_past: false };
                self.peers.borrow_mut().apply(id, &entry, moment);
            }
        }
    }

    /// Events that come during a write go out together in the next.
    async fn publish(&self, writer: &mut Connection<'_>) -> anyhow::Result<Infallible> {
        let mut ticks = interval(HEARTBEAT);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let is_tick = tokio::select! {
                biased;
                _ = ticks.tick() => true,
                () = self.journal.has_news.notified() => false,
            };
            if is_tick {
                let (keep_from, cursor) = {
                    let peers = self.peers.borrow();
                    (peers.prefix_history.first_to_keep(), peers.cursor)
                };
                // An empty stream says nothing of the entries that are read meanwhile.
                let first = writer.trim(keep_from.unwrap_or_default()).await?;
                let first = first.unwrap_or(EntryId { number: cursor.number + 1, ..cursor });
                self.peers.borrow_mut().prefix_history.note_first(first);
            }
            self.write(writer, is_tick).await?;
            if !self.metrics.is_connected.swap(true, Relaxed) {
                info!(store = self.store.address(), stream = self.store.key, "sharing state");
            }
        }
    }

    async fn write(&self, writer: &mut Connection<'_>, is_tick: bool) -> anyhow::Result<()> {
        let is_reconnecting = !self.metrics.is_connected.load(Relaxed);
        let mut page = self.journal.take(is_tick, is_reconnecting);
        // An idle replica must not push the history out of the stream.
        if page.dropped == 0 && !is_reconnecting {
            page.open.take_if(|open| open.is_empty());
        }
        let events = page.events.len() as u64;
        self.metrics.dropped.fetch_add(page.dropped, Relaxed);
        let entries = self.peers.borrow().encode(page, is_reconnecting);
        if entries.is_empty() {
            return Ok(());
        }
        if let Err(error) = writer.append(&entries).await {
            self.metrics.dropped.fetch_add(events, Relaxed);
            let refusals = error.clone().into_server_errors().unwrap_or_default();
            if refusals.iter().any(|(_, refusal)| refusal.code() == "OOM") {
                writer.make_room().await?;
            }
            return Err(error.into());
        }
        self.metrics.published.fetch_add(events, Relaxed);
        let bytes = entries.iter().map(|entry| entry.len() as u64).sum();
        self.metrics.published_bytes.fetch_add(bytes, Relaxed);
        Ok(())
    }
}
