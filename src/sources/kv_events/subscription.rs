//! Connects to each endpoint's KV-event publisher, or accepts connections from publishers.

use std::{
    collections::{HashMap, hash_map::Entry},
    convert::Infallible,
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::sleep,
};
use tracing::warn;

use super::{
    Settings, address_of,
    decode::rank_of,
    feed::{Feed, Message, Recovery, oldest_frames},
    neighbours::{port_offset, sender, shares_host},
    zmtp::Socket,
};
use crate::core::pool::{Endpoint, EndpointId, Pool};
use crate::router::Router;
use crate::support::{log::Throttle, process::vital};
use crate::telemetry::Publisher;

const RETRY_INTERVAL: Duration = Duration::from_millis(500);
const MAX_PUBLISHERS: usize = 16_384;
const MAX_FEEDS_PER_CONNECTION: usize = 1024;
const DOWN: &str = "no KV events, so the approximate index stands in";

fn feed_for(
    router: &Arc<Router>,
    endpoint: &Arc<Endpoint>,
    settings: &Settings,
    rank: u16,
    publisher: Arc<Publisher>,
) -> Feed {
    let [replayer, snapshots] = [settings.replay_port, settings.snapshot_port]
        .map(|port| Some(address_of(endpoint.target.address, port?, rank)));
    let recovery = Recovery { replayer, snapshots };
    Feed::new(router.clone(), endpoint.clone(), settings.index.clone(), recovery, publisher)
}

pub async fn follow_pods(router: Arc<Router>, settings: Arc<Settings>, port: u16) {
    let follow = |endpoint: &Arc<Endpoint>| {
        let identifier = format!("{}/{}", endpoint.target.namespace, endpoint.target.name);
        let counts = router.metrics.kv_events.add_publisher(identifier);
        let (router, settings, endpoint) = (router.clone(), settings.clone(), endpoint.clone());
        Subscriber { router, settings, endpoint, port, counts }.follow()
    };
    crate::sources::run_for_each(&router.pool, follow).await;
}

/// Calls the port on which one endpoint should publish.
struct Subscriber {
    router: Arc<Router>,
    settings: Arc<Settings>,
    endpoint: Arc<Endpoint>,
    port: u16,
    counts: Arc<Publisher>,
}

impl Subscriber {
    /// Starts again whenever a neighbour's coming or going moves the endpoint's port.
    async fn follow(self) {
        let (pool, changes) = (&self.router.pool, self.router.pool.changes());
        loop {
            let offset = port_offset(pool, &self.endpoint);
            let moved = async {
                while port_offset(pool, &self.endpoint) == offset {
                    changes.notified().await;
                }
            };
            tokio::select! {
                () = self.follow_at(offset) => {}
                () = moved => {}
            }
        }
    }

    async fn follow_at(&self, offset: u16) {
        let publisher = address_of(self.endpoint.target.address, self.port, offset);
        let (mut feed, mut is_first) = (self.feed_to(&self.endpoint, offset), true);
        loop {
            let Err(error) = self.subscribe(publisher, offset, &mut feed).await;
            let was_connected = feed.disconnect();
            self.counts.count_error(if was_connected { "recv" } else { "connect" });
            if was_connected | std::mem::take(&mut is_first) {
                warn!(endpoint = feed.endpoint.target.name, %publisher, %error, "{DOWN}");
            }
            sleep(RETRY_INTERVAL).await;
            self.counts.reconnections.fetch_add(1, Relaxed);
        }
    }

    async fn subscribe(
        &self,
        publisher: SocketAddr,
        offset: u16,
        feed: &mut Feed,
    ) -> io::Result<Infallible> {
        let mut socket = Socket::connect(publisher, "SUB").await?;
        socket.subscribe(&self.settings.topic_prefix).await?;
        let oldest = match self.settings.replay_port {
            Some(port) if shares_host(&self.router.pool, &self.endpoint) => {
                oldest_frames(address_of(publisher, port, offset)).await
            }
            _ => None,
        };
        match oldest {
            Some(frames) => self.direct(feed, offset, &frames).await,
            None => feed.connect().await,
        }
        loop {
            let frames = socket.receive().await?;
            self.direct(feed, offset, &frames).await;
            if feed.is_connected {
                feed.receive(Message::of(frames)?).await;
            }
        }
    }

    /// Connects `feed` to the endpoint that sent a message, or to none.
    async fn direct(&self, feed: &mut Feed, offset: u16, frames: &[Vec<u8>]) {
        static STRANGER: Throttle = Throttle::new();
        let Some(sender) = sender(&self.router.pool, &self.endpoint, frames) else {
            feed.disconnect();
            if STRANGER.allows(Instant::now()) {
                let endpoint = &self.endpoint.target.name;
                warn!(endpoint, "the topic of its KV events names a port that is not in the pool");
            }
            return;
        };
        if sender.id != feed.endpoint.id {
            *feed = self.feed_to(&sender, offset);
        }
        if !feed.is_connected {
            feed.connect().await;
        }
    }

    fn feed_to(&self, endpoint: &Arc<Endpoint>, offset: u16) -> Feed {
        feed_for(&self.router, endpoint, &self.settings, offset, Arc::clone(&self.counts))
    }
}

pub async fn serve_publishers(
    router: Arc<Router>,
    settings: Arc<Settings>,
    listener: std::net::TcpListener,
) {
    let Ok(listener) = TcpListener::from_std(listener) else { return };
    let mut connections = JoinSet::new();
    let counts = router.metrics.kv_events.add_publisher("local-subscriber".into());
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(RETRY_INTERVAL).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        let (router, settings, counts) = (router.clone(), settings.clone(), counts.clone());
        if connections.len() < MAX_PUBLISHERS {
            connections.spawn(vital::finite("a connection for KV events", async move {
                let mut feeds = Feeds::new();
                let ip = peer.ip().to_canonical();
                let Err(error) = receive(stream, ip, &router, &settings, &counts, &mut feeds).await;
                counts.count_error("recv");
                feeds.values().for_each(|(e, _)| warn!(endpoint = e.target.name, %error, "{DOWN}"));
            }));
        }
    }
}

/// One connection's feeds, by endpoint and rank.
type Feeds = HashMap<(EndpointId, u16), (Arc<Endpoint>, Feed)>;

async fn receive(
    stream: TcpStream,
    peer: IpAddr,
    router: &Arc<Router>,
    settings: &Settings,
    counts: &Arc<Publisher>,
    feeds: &mut Feeds,
) -> io::Result<Infallible> {
    static UNKNOWN_PUBLISHER: Throttle = Throttle::new();
    let mut socket = Socket::open(stream, "SUB").await?;
    socket.subscribe(&settings.topic_prefix).await?;
    loop {
        let frames = socket.receive().await?;
        let topic = String::from_utf8_lossy(&frames[0]).into_owned();
        let message = Message::of(frames)?;
        let known_rank = feeds.keys().next().map(|&(_, rank)| rank);
        let rank = rank_of(&message.payload).or(known_rank).unwrap_or(0);
        let Some(endpoint) = identify(&router.pool, &topic, peer, rank) else {
            if UNKNOWN_PUBLISHER.allows(Instant::now()) {
                warn!(%peer, "KV events name no endpoint; their topic should be kv@IP:PORT@MODEL");
            }
            continue;
        };
        // A pod that leaves the pool and returns is a new endpoint.
        feeds.retain(|_, (old, _)| {
            old.id == endpoint.id || old.target.address != endpoint.target.address
        });
        if feeds.len() >= MAX_FEEDS_PER_CONNECTION {
            return Err(io::Error::other("one connection speaks for too many publishers"));
        }
        let (_, feed) = match feeds.entry((endpoint.id, rank)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let mut feed = feed_for(router, &endpoint, settings, rank, Arc::clone(counts));
                feed.connect().await;
                entry.insert((endpoint, feed))
            }
        };
        feed.receive(message).await;
    }
}

/// Finds a message's endpoint by the address or name in its topic `kv@POD@MODEL`, or by `peer`.
fn identify(pool: &Pool, topic: &str, peer: IpAddr, rank: u16) -> Option<Arc<Endpoint>> {
    let pod = topic.split('@').nth(1).unwrap_or_default();
    let exact = pod.parse().ok().and_then(|address| pool.find(address));
    if rank == 0 && exact.is_some() {
        return exact;
    }
    let members = pool.members();
    let ip = pod.parse().ok().or(pod.is_empty().then_some(peer));
    // An endpoints file gives each rank a name of its own.
    let host = exact.as_ref().map(|endpoint| endpoint.target.address.ip()).or(ip);
    let is_listed = |e: &&Arc<Endpoint>| {
        Some(e.target.address.ip()) == host && e.target.rank_index == Some(rank)
    };
    if let Some(listed) = members.iter().find(is_listed) {
        return Some(Arc::clone(listed));
    }
    let pod = exact.as_ref().map_or(pod, |endpoint| endpoint.target.pod());
    let is_in_pod = |e: &Endpoint| e.target.pod() == pod || Some(e.target.address.ip()) == ip;
    let ranks: Vec<_> = members.iter().filter(|endpoint| is_in_pod(endpoint)).collect();
    let is_one_pod = ranks.iter().all(|other| other.target.pod() == ranks[0].target.pod());
    // Ranks that share a port are one endpoint.
    let own = ranks.iter().find(|endpoint| endpoint.target.rank() == rank).or(ranks.first());
    own.filter(|_| is_one_pod).map(|&endpoint| Arc::clone(endpoint))
}
