//! The mock's KV-cache events, in vLLM's forms.

use std::{collections::VecDeque, io, sync::Arc, time::SystemTime};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::broadcast};

use super::BLOCK_TOKENS;
use crate::sources::kv_events::zmtp::Socket;

const KEPT_BATCHES: usize = 10_000;

type Batch = Arc<(u64, Vec<u8>)>;

/// The parts of a prompt that its `BlockStored` event needs.
pub struct Blocks {
    pub tokens: Vec<u32>,
    pub hashes: Vec<u64>,
    pub salt: String,
}

impl Blocks {
    pub fn stored_after(&self, cached_tokens: u32) -> Option<Value> {
        let (size, first) = (BLOCK_TOKENS as usize, (cached_tokens / BLOCK_TOKENS) as usize);
        (first < self.hashes.len()).then(|| {
            json!({
                "type": "BlockStored",
                "block_hashes": self.hashes[first..],
                "parent_block_hash": first.checked_sub(1).map(|parent| self.hashes[parent]),
                "token_ids": self.tokens[first * size..self.hashes.len() * size],
                "block_size": size,
                "medium": "GPU",
                "extra_keys": (first == 0 && !self.salt.is_empty()).then_some([[&self.salt]]),
            })
        })
    }
}

pub struct Publisher {
    topic: String,
    rank: u16,
    live: broadcast::Sender<Batch>,
    kept: Mutex<VecDeque<Batch>>,
}

impl Publisher {
    pub fn start(
        topic: String,
        rank: u16,
        live: TcpListener,
        replay: Option<TcpListener>,
    ) -> Arc<Self> {
        let publisher = Arc::new(Self {
            topic,
            rank,
            live: broadcast::Sender::new(KEPT_BATCHES),
            kept: Mutex::default(),
        });
        for (listener, is_live) in [(Some(live), true), (replay, false)] {
            let Some(listener) = listener else { continue };
            let publisher = Arc::clone(&publisher);
            tokio::spawn(async move {
                while let Ok((stream, _)) = listener.accept().await {
                    let publisher = Arc::clone(&publisher);
                    tokio::spawn(async move {
                        let kind = if is_live { "PUB" } else { "ROUTER" };
                        let socket = Socket::open(stream, kind).await?;
                        if is_live {
                            publisher.feed(socket).await
                        } else {
                            publisher.replay(socket).await
                        }
                    });
                }
            });
        }
        publisher
    }

    pub fn publish(&self, stored: Vec<Value>, evicted: Vec<u64>) {
        let removal =
            |hash| json!({"type": "BlockRemoved", "block_hashes": [hash], "medium": "GPU"});
        let events: Vec<_> = evicted.into_iter().map(removal).chain(stored).collect();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let Some(Ok(payload)) =
            (!events.is_empty()).then(|| rmp_serde::to_vec(&(now, events, self.rank)))
        else {
            return;
        };
        let mut kept = self.kept.lock();
        let batch = Arc::new((kept.back().map_or(0, |last| last.0 + 1), payload));
        if kept.len() == KEPT_BATCHES {
            kept.pop_front();
        }
        kept.push_back(Arc::clone(&batch));
        let _ = self.live.send(batch);
    }

    async fn feed(&self, mut socket: Socket) -> io::Result<()> {
        let (mut batches, subscription) = (self.live.subscribe(), socket.receive().await?);
        let is_wanted =
            self.topic.as_bytes().starts_with(subscription[0].get(1..).unwrap_or_default());
        // A subscriber that is too slow misses some, as it does in ZeroMQ.
        loop {
            if let Some(batch) = batches.recv().await.ok().filter(|_| is_wanted) {
                socket.send(&[self.topic.as_bytes(), &batch.0.to_be_bytes(), &batch.1]).await?;
            }
        }
    }

    async fn replay(&self, mut socket: Socket) -> io::Result<()> {
        loop {
            let from = socket.receive().await?.pop().and_then(|frame| frame.try_into().ok());
            let from = from.map_or(0, u64::from_be_bytes);
            let batches: Vec<_> =
                self.kept.lock().iter().filter(|batch| batch.0 >= from).cloned().collect();
            for batch in batches.into_iter().chain([Arc::new((u64::MAX, Vec::new()))]) {
                socket
                    .send(&[b"", self.topic.as_bytes(), &batch.0.to_be_bytes(), &batch.1])
                    .await?;
            }
        }
    }
}
