//! Applies one publisher's numbered messages to the exact index, handling gaps and restarts.

use std::{
    collections::VecDeque,
    io, mem,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use tokio::time::timeout;
use tracing::{info, warn};
use twox_hash::XxHash3_64;

use super::{
    decode::{Batch, Kind, decode},
    groups::Groups,
    mirror::Mirror,
    snapshot::Snapshot,
    zmtp::Socket,
};
use crate::core::{
    index::{ExactIndex, ExactSpec},
    pool::Endpoint,
};
use crate::router::Router;
use crate::support::log::Throttle;
use crate::telemetry::{Break, Publisher};

const REPLAY_TIMEOUT: Duration = Duration::from_secs(2);
/// A replayer drops what its reader is too slow for, so one pass may not be enough.
const REPLAY_PASSES: usize = 20;
const REPLAY_END: u64 = u64::MAX;
/// As many as vLLM keeps for replay.
const REMEMBERED_REPLAYS: usize = 10_000;
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(30);
/// A snapshot is costly for the engine, so one that did not help is not asked for again at once.
const SNAPSHOT_PAUSE: Duration = Duration::from_secs(30);
/// The most changes applied under one lock, so that a large batch does not hold up the picks.
const CHANGES_PER_LOCK: usize = 1024;
const BLIND: &str = "KV events are only of sliding-window or Mamba layers, so the approximate \
                     index stands in";

pub struct Message {
    pub number: u64,
    pub payload: Vec<u8>,
}

impl Message {
    /// Live and replayed messages, old and new, all end in these two frames.
    pub fn of(mut frames: Vec<Vec<u8>>) -> io::Result<Self> {
        let (payload, number) = (frames.pop(), frames.pop().and_then(|n| n.try_into().ok()));
        let message =
            payload.zip(number).map(|(payload, n)| Self { number: u64::from_be_bytes(n), payload });
        message.ok_or_else(|| io::Error::other("a message has no sequence number"))
    }

    fn fingerprint(&self) -> (u64, u64) {
        (self.number, XxHash3_64::oneshot(&self.payload))
    }
}

/// Where a publisher gives what a subscriber has missed.
#[derive(Clone, Copy, Default)]
pub struct Recovery {
    pub replayer: Option<SocketAddr>,
    pub snapshots: Option<SocketAddr>,
}

pub struct Feed {
    router: Arc<Router>,
    pub endpoint: Arc<Endpoint>,
    recovery: Recovery,
    pub publisher: Arc<Publisher>,
    mirror: Mirror,
    /// The number and digest of the last message that was applied.
    last: Option<(u64, u64)>,
    /// The fingerprints of replayed messages, which may still arrive live as duplicates.
    replayed: VecDeque<(u64, u64)>,
    /// The last number that a snapshot covered, while live messages up to it may still arrive.
    covered: Option<u64>,
    next_snapshot_at: Instant,
    pub is_connected: bool,
    /// Whether the blocks are in the index. After a disconnect they are hidden until confirmed.
    is_visible: bool,
    has_lost_events: bool,
    /// Whether this feed is counted in `partial_feeds` and in `blind_feeds`, which an endpoint's
    /// ranks share.
    counted_as: [bool; 2],
    log_throttle: Throttle,
}

impl Feed {
    pub fn new(
        router: Arc<Router>,
        endpoint: Arc<Endpoint>,
        spec: Arc<ExactSpec>,
        recovery: Recovery,
        publisher: Arc<Publisher>,
    ) -> Self {
        Self {
            router,
            endpoint,
            recovery,
            publisher,
            mirror: Mirror::new(spec),
            last: None,
            replayed: VecDeque::new(),
            covered: None,
            next_snapshot_at: Instant::now(),
            is_connected: false,
            is_visible: false,
            has_lost_events: false,
            counted_as: [false; 2],
            log_throttle: Throttle::new(),
        }
    }

    /// Marks the subscription as live, and catches up on what was missed.
    pub async fn connect(&mut self) {
        info!(endpoint = self.endpoint.target.name, "following KV events");
        self.next_snapshot_at = Instant::now();
        if !self.load_snapshot().await {
            self.resume().await;
        }
        self.is_connected = true;
        self.with_exact_index(|exact_index| exact_index.feeds += 1);
    }

    /// Keeps the blocks from before a disconnect if a replay shows that the engine did not restart.
    async fn resume(&mut self) {
        if let (Some(last), Some(replayer)) = (self.last, self.recovery.replayer) {
            let first = async { next_replayed(&mut ask_replayer(replayer, last.0).await?).await };
            match first.await.map(|first| first.map(|first| first.fingerprint())) {
                Ok(Some(first)) if first == last || first.0 > last.0 => self.set_visible(true),
                Ok(_) => self.handle_restart(),
                Err(_) => {}
            }
        }
        if self.last.is_none() || self.is_visible {
            self.set_visible(true);
            self.replay().await;
        }
    }

    /// Hides the feed's blocks, and returns whether it was connected.
    pub fn disconnect(&mut self) -> bool {
        let was_connected = mem::take(&mut self.is_connected);
        if was_connected {
            self.with_exact_index(|index| index.feeds = index.feeds.saturating_sub(1));
        }
        self.set_visible(false);
        self.count_as([false; 2]);
        self.replayed.clear();
        self.covered = None;
        was_connected
    }

    pub async fn receive(&mut self, message: Message) {
        self.publisher.messages.fetch_add(1, Relaxed);
        self.covered.take_if(|covered| *covered < message.number);
        if self.covered.is_some() {
            return;
        }
        while self.replayed.pop_front_if(|&mut (number, _)| number < message.number).is_some() {}
        // A backlog of live messages may be older than all that the replay had.
        let is_overtaken = message.number > 0
            && self.replayed.front().is_some_and(|first| first.0 > message.number);
        if is_overtaken
            || self.replayed.pop_front_if(|seen| *seen == message.fingerprint()).is_some()
        {
            return;
        }
        if message.number < self.next() {
            self.handle_restart();
        }
        if message.number > self.next() {
            let had_lost_events = mem::take(&mut self.has_lost_events);
            // What was hidden may be from before a restart, which a replay would not show.
            if !self.is_visible {
                self.reset();
            }
            self.replay().await;
            if message.number <= self.next() && !self.has_lost_events {
                self.note(Break::Replayed, "KV events were missed, and have been replayed");
            }
            self.has_lost_events |= had_lost_events;
        }
        if message.number > self.next() || self.has_lost_events {
            self.load_snapshot().await;
        }
        if message.number >= self.next() {
            self.accept(&message);
        }
        self.set_visible(true);
    }

    fn next(&self) -> u64 {
        self.last.map_or(0, |(number, _)| number.saturating_add(1))
    }

    /// Replaces the blocks with those of a snapshot, and tells whether it could.
    async fn load_snapshot(&mut self) -> bool {
        let is_due = Instant::now() >= self.next_snapshot_at;
        let Some(address) = self.recovery.snapshots.filter(|_| is_due) else { return false };
        let mut has_begun = false;
        let load = async {
            let mut snapshot = Snapshot::ask(address).await?;
            has_begun = true;
            self.reset();
            self.set_visible(true);
            while let Some(payload) = snapshot.next_frame().await? {
                self.apply(&decode(&payload).ok_or(io::Error::other("an event is unreadable"))?);
            }
            // Its message's digest is unknown, so a replay can never confirm it.
            self.last = snapshot.last_number.map(|number| (number, 0));
            self.covered = snapshot.last_number;
            io::Result::Ok(())
        };
        let result = timeout(SNAPSHOT_TIMEOUT, load).await.unwrap_or_else(|late| Err(late.into()));
        let Err(error) = result else { return true };
        warn!(endpoint = self.endpoint.target.name, %address, %error, "no snapshot of its KV cache");
        self.publisher.count_error("snapshot");
        self.next_snapshot_at = Instant::now() + SNAPSHOT_PAUSE;
        if has_begun {
            self.reset();
        }
        false
    }

    async fn replay(&mut self) {
        let Some(replayer) = self.recovery.replayer else { return };
        for _ in 0..REPLAY_PASSES {
            let before = self.next();
            match self.replay_once(replayer).await {
                Ok(true) => return,
                _ if self.next() > before => {}
                Ok(false) => return self.publisher.count_error("replay-no-progress"),
                Err(error) => {
                    self.publisher.count_error("replay-connect");
                    if self.log_throttle.allows(Instant::now()) {
                        warn!(endpoint = self.endpoint.target.name, %replayer, %error, "no replay of KV events");
                    }
                    return;
                }
            }
        }
    }

    /// Runs one replay pass, and returns whether it reached the end.
    async fn replay_once(&mut self, replayer: SocketAddr) -> io::Result<bool> {
        let (mut socket, mut is_first) = (ask_replayer(replayer, self.next()).await?, true);
        while let Some(message) = next_replayed(&mut socket).await? {
            if message.number < self.next() || message.number > self.next() && !is_first {
                return Ok(false);
            }
            is_first = false;
            self.accept(&message);
            if self.replayed.len() == REMEMBERED_REPLAYS {
                self.replayed.pop_front();
            }
            self.replayed.extend(self.last);
        }
        Ok(true)
    }

    fn accept(&mut self, message: &Message) {
        if message.number > self.next() {
            self.lose(Break::Lost, "KV events were lost, so its blocks are forgotten");
        }
        self.last = Some(message.fingerprint());
        let Some(batch) = decode(&message.payload) else {
            self.next_snapshot_at = Instant::now() + SNAPSHOT_PAUSE;
            return self
                .lose(Break::Unreadable, "a KV event is unreadable, so its blocks are forgotten");
        };
        self.apply(&batch);
    }

    fn apply(&mut self, batch: &Batch) {
        let metrics = &Arc::clone(&self.router).metrics.kv_events;
        // Ranks behind one port share their endpoint's room.
        let mut feeds = u32::from(!self.is_connected);
        self.with_exact_index(|index| feeds += index.feeds);
        let room = self.router.exact_index_limit() / feeds.max(1) as usize;
        let had_overflowed = self.mirror.has_overflowed;
        for event in &batch.events {
            event.adapter.iter().for_each(|name| self.router.adapters.note(name));
            self.has_lost_events &= event.kind != Kind::AllBlocksCleared;
            let result = self.mirror.apply(event, room);
            let is_removal = event.kind == Kind::BlockRemoved;
            if is_removal && result.is_ok() {
                let suppressed = mem::take(&mut self.mirror.suppressed);
                metrics.removals_suppressed.fetch_add(suppressed, Relaxed);
                let forwarded = event.hashes.len() as u64 - suppressed;
                metrics.removals_forwarded.fetch_add(forwarded, Relaxed);
            }
            if let Err(reason) = result {
                metrics.skip(reason, event.group_kind.as_deref(), is_removal);
            }
        }
        if self.mirror.has_overflowed && !had_overflowed && self.log_throttle.allows(Instant::now())
        {
            let endpoint = &self.endpoint.target.name;
            warn!(
                endpoint,
                "the exact index is full, so its oldest blocks go; raise --prefix-index-memory"
            );
        }
        metrics.events.fetch_add(batch.events.len() as u64, Relaxed);
        self.publish();
    }

    fn handle_restart(&mut self) {
        self.note(Break::Restarted, "KV events start again, so its blocks are forgotten");
        self.reset();
    }

    fn reset(&mut self) {
        (self.last, self.has_lost_events) = (None, false);
        self.replayed.clear();
        self.mirror.clear();
        self.mirror.groups = Groups::default();
        self.publish();
    }

    fn lose(&mut self, cause: Break, text: &str) {
        self.note(cause, text);
        self.has_lost_events = true;
        self.mirror.clear();
        self.publish();
    }

    fn note(&self, cause: Break, text: &str) {
        self.router.metrics.kv_events.count_break(cause);
        if cause != Break::Unreadable || self.log_throttle.allows(Instant::now()) {
            warn!(endpoint = self.endpoint.target.name, "{text}");
        }
    }

    fn set_visible(&mut self, is_visible: bool) {
        if self.is_visible != is_visible {
            self.is_visible = true;
            self.mirror.list_all(is_visible);
            self.publish();
            self.is_visible = is_visible;
        }
    }

    fn publish(&mut self) {
        let changes = mem::take(&mut self.mirror.changes);
        if !self.is_visible {
            return;
        }
        self.router.metrics.kv_events.count_changes(&changes);
        let is_partial = self.has_lost_events || self.mirror.is_partial();
        self.count_as([is_partial, self.mirror.groups.are_all_windowed()]);
        for some in changes.chunks(CHANGES_PER_LOCK) {
            self.with_exact_index(|exact_index| {
                exact_index.keys_per_block = self.mirror.keys_per_block;
                some.iter().for_each(|&change| exact_index.apply(change));
            });
        }
    }

    fn count_as(&mut self, now: [bool; 2]) {
        let before = mem::replace(&mut self.counted_as, now);
        let [partial, blind] = [0, 1].map(|kind| i32::from(now[kind]) - i32::from(before[kind]));
        if now != before {
            self.with_exact_index(|index| {
                index.partial_feeds = index.partial_feeds.saturating_add_signed(partial);
                index.blind_feeds = index.blind_feeds.saturating_add_signed(blind);
            });
        }
        if blind > 0 {
            warn!(endpoint = self.endpoint.target.name, "{BLIND}");
        }
    }

    fn with_exact_index(&self, change: impl FnOnce(&mut ExactIndex)) {
        self.router.change_exact_index(&self.endpoint, change);
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.disconnect();
    }
}

async fn ask_replayer(address: SocketAddr, from: u64) -> io::Result<Socket> {
    let mut socket = Socket::connect(address, "DEALER").await?;
    socket.send(&[b"", &from.to_be_bytes()]).await?;
    Ok(socket)
}

/// The frames of the oldest message that a replayer keeps, if they include its topic.
pub async fn oldest_frames(replayer: SocketAddr) -> Option<Vec<Vec<u8>>> {
    let mut socket = ask_replayer(replayer, 0).await.ok()?;
    let mut frames = timeout(REPLAY_TIMEOUT, socket.receive()).await.ok()?.ok()?;
    (frames.len() == 4).then(|| frames.split_off(1))
}

/// The next replayed message, or `None` at the end of the replay.
async fn next_replayed(socket: &mut Socket) -> io::Result<Option<Message>> {
    let message = Message::of(timeout(REPLAY_TIMEOUT, socket.receive()).await??)?;
    Ok(Some(message).filter(|message| message.number != REPLAY_END))
}
