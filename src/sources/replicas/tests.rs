use prost::Message as _;

use super::{store::EntryId, *};
use crate::app::flags::ServeFlags;
use crate::core::{
    payload::{Api, Id, IdKind, Request},
    pool::Issuer,
    scheduler::{Journal, Outcome, RequestFeatures},
};
use crate::router::{
    InFlightGuard, RequestSummary, RouteRequest, headers::Headers, read_headers_alone,
};
use crate::telemetry::Metrics;
use crate::testing::{found, policy, pool_of};

const SIZE: u64 = 64 << 10;

/// One request's three events and a heartbeat, as the first release wrote them. Every later
/// release must read this, and find the same blocks in the same prompt.
const GOLDEN: &[u8] = include_bytes!("../../../tests/fuzz/replica/v1.bin");

struct Replica {
    router: Arc<Router>,
    journal: Arc<Journal>,
    peers: Peers,
    read: usize,
    now: Instant,
}

type Stream = Vec<Vec<u8>>;

impl Replica {
    fn new(id: u64, endpoints: usize) -> Self {
        let router =
            Router::new(pool_of(endpoints), policy(""), Metrics::new(9), Default::default());
        let router = Arc::new(router);
        let journal = router.open_journal();
        router.metrics.sharing.is_on.store(true, Relaxed);
        let peers = Peers::new(Arc::clone(&router), id, SIZE);
        Self { router, journal, peers, read: 0, now: Instant::now() }
    }

    fn send(&self, prompt: &str) -> InFlightGuard {
        let body = format!(r#"{{"cache_salt":"pepper","max_tokens":7,"prompt":"{prompt}"}}"#);
        let request = Request::scan(Api::Completions, body.as_bytes()).unwrap();
        let features = RequestFeatures::of(&request, "m", self.router.policy(), &[]);
        let mut sent = self
            .router
            .dispatch(&RouteRequest::bare(&self.router, features), Default::default(), self.now)
            .unwrap();
        sent.outcome =
            Outcome::Ran { input_tokens: None, output_tokens: 7, cached_tokens: Some(0) };
        sent
    }

    /// Returns the bytes that it published.
    fn sync(&mut self, stream: &mut Stream, lists_open: bool) -> usize {
        let entries = self.peers.encode(self.journal.take(lists_open, false), false);
        let bytes = entries.iter().map(Vec::len).sum();
        stream.extend(entries);
        for (number, entry) in stream.iter().enumerate().skip(self.read) {
            let id = EntryId { milliseconds: 1, number: number as u64 };
            self.peers.apply(id, entry, Moment { at: self.now, is_past: false });
        }
        self.read = stream.len();
        bytes
    }

    fn load(&self) -> u32 {
        self.router.pool.members().iter().map(|endpoint| endpoint.in_flight.load(Relaxed)).sum()
    }

    /// The tokens that wait for prefill.
    fn tokens(&self) -> u64 {
        let accounts = self.router.overview(self.now).into_iter().flat_map(|pod| pod.accounts);
        accounts.map(|account| account.tokens).sum()
    }

    fn page(&self) -> String {
        ServeFlags::default().metrics_view().render(&self.router, self.now)
    }
}

fn document(name: &str) -> String {
    format!("{name:<16}").repeat(16 * 100)
}

#[test]
fn the_first_version_is_written_and_read_as_it_was() {
    let (mut writer, mut reader, mut stream) =
        (Replica::new(7, 1), Replica::new(8, 1), Stream::new());
    let prompt = "The quick brown fox. ".repeat(30);
    writer.send(&prompt).first_token(writer.now);
    writer.sync(&mut stream, true);
    let mut written = wire::Batch::decode(&*stream[0]).unwrap();
    // A reader of the first release skips the fields that were added since.
    if let Some(wire::event::Kind::Dispatch(dispatch)) = &mut written.events[0].kind {
        assert_eq!(std::mem::take(&mut dispatch.target_model), "m");
    }
    assert_eq!(Ok(written), wire::Batch::decode(GOLDEN));
    let text = String::from_utf8_lossy(GOLDEN);
    assert!(!text.contains("pepper") && !text.contains("fox"));

    reader.sync(&mut vec![GOLDEN.to_vec()], false);
    assert_eq!((reader.load(), &*reader.send(&prompt).assignment().matched), (0, &[3][..]));
}

#[test]
fn a_peer_counts_the_load_but_leaves_it_out_of_its_own_gauges() {
    let (mut a, mut b, mut stream) = (Replica::new(1, 8), Replica::new(2, 8), Stream::new());
    let first = a.send(&document("a"));
    let home = first.address();
    a.sync(&mut stream, false);
    assert_eq!((b.sync(&mut stream, false), b.load()), (0, 1));
    let page = b.page();
    assert!(page.contains("usher_shared_state_peer_requests 1"));
    let mut own_gauges = page.lines().filter(|line| line.starts_with("llm_d_epp_inflight"));
    assert!(own_gauges.all(|line| line.ends_with(" 0")));

    drop(first);
    a.sync(&mut stream, false);
    assert_eq!((b.sync(&mut stream, false), b.load()), (0, 0));
    assert_eq!(b.send(&(document("a") + "more")).address(), home);
    assert!(b.sync(&mut stream, false) < 150, "only the new block is sent");
}

#[test]
fn a_lost_finish_is_mended_by_a_heartbeat_and_a_dead_replicas_load_expires() {
    let (mut a, mut b, mut stream) = (Replica::new(1, 2), Replica::new(2, 2), Stream::new());
    let (ends, _lasts) = (a.send("one"), a.send("two"));
    a.sync(&mut stream, false);
    drop(ends);
    a.journal.take(false, false);
    a.sync(&mut stream, true);
    b.sync(&mut stream, false);
    for (seconds, load) in [(2, 1), (4, 0)] {
        b.peers.expire(b.now + Duration::from_secs(seconds));
        assert_eq!(b.load(), load);
    }
}

#[test]
fn a_longer_state_ttl_keeps_a_silent_replicas_load_longer() {
    let (mut a, mut b, mut stream) = (Replica::new(1, 1), Replica::new(2, 1), Stream::new());
    let _lasts = a.send("one");
    a.sync(&mut stream, false);
    b.sync(&mut stream, false);
    for (ttl, seconds, load) in [(1, 2, 1), (10, 9, 1), (10, 11, 0)] {
        b.peers.state_ttl = Duration::from_secs(ttl);
        b.peers.expire(b.now + Duration::from_secs(seconds));
        assert_eq!(b.load(), load);
    }
}

#[test]
fn requests_that_outlast_a_silence_count_again_at_the_next_heartbeat() {
    let (mut a, mut b, mut stream) = (Replica::new(1, 1), Replica::new(2, 1), Stream::new());
    let (ends, mut lasts, _waits) = (a.send("one"), a.send("two"), a.send("three"));
    a.sync(&mut stream, false);
    b.sync(&mut stream, false);
    b.now += Duration::from_secs(5);
    b.peers.expire(b.now);
    assert_eq!(b.load(), 0);

    drop(ends);
    lasts.first_token(a.now);
    a.sync(&mut stream, true);
    b.sync(&mut stream, false);
    assert_eq!((b.load(), b.tokens()), (2, a.tokens()));
    drop(lasts);
    a.sync(&mut stream, false);
    b.sync(&mut stream, false);
    assert_eq!(b.load(), 1);
}

#[test]
fn requests_whose_dispatch_was_lost_or_dropped_are_told_of_again_and_count_once() {
    let (mut a, mut b, mut stream) = (Replica::new(1, 1), Replica::new(2, 1), Stream::new());
    let _heard = a.send("one");
    a.sync(&mut stream, false);
    let mut lost = a.send("two");
    lost.first_token(a.now);
    a.journal.take(false, false);
    let _waited = a.send("three");
    stream.extend(a.peers.encode(a.journal.take(true, true), true));
    b.sync(&mut stream, false);
    assert_eq!((b.load(), b.tokens()), (3, a.tokens()));

    (0..5000).for_each(|_| drop(a.send("a")));
    let _dropped = a.send("four");
    a.sync(&mut stream, false);
    b.sync(&mut stream, false);
    assert_eq!(b.load(), 4);
}

#[test]
fn a_request_counts_once_its_endpoint_is_known() {
    let (mut a, mut b, mut stream) = (Replica::new(1, 1), Replica::new(2, 0), Stream::new());
    let _open = a.send("one");
    a.sync(&mut stream, false);
    b.sync(&mut stream, false);
    b.router.pool.replace([found(0)]);
    a.sync(&mut stream, true);
    b.sync(&mut stream, false);
    assert_eq!(b.load(), 1);
}

#[test]
fn a_long_lived_prefix_is_always_within_what_the_stream_keeps() {
    let (mut old, mut stream, mut whole) = (Replica::new(1, 1), Stream::new(), 0);
    for turn in 0..600 {
        old.send(&format!("{}{turn}", document("kept"))).outcome = Outcome::ran(0);
        whole += usize::from(old.sync(&mut stream, false) > 800);
        if turn % 97 == 96 {
            let mut new = Replica::new(2, 1);
            new.read = old.peers.prefix_history.first_to_keep().unwrap().number as usize;
            new.sync(&mut stream, false);
            assert_eq!(new.send(&document("kept")).assignment().matched, [100], "{turn}");
        }
    }
    assert!((8..=12).contains(&whole), "{whole}");

    old.peers.prefix_history.note_first(EntryId { milliseconds: 2, number: 0 });
    drop(old.send(&document("kept")));
    assert!(old.sync(&mut stream, false) > 800, "the store lost its stream");
}

#[test]
fn what_cannot_be_read_is_counted_and_skipped() {
    let (mut reader, mut newer) = (Replica::new(8, 1), wire::Batch::decode(GOLDEN).unwrap());
    newer.events = vec![wire::Event { kind: None }];
    let cut = GOLDEN[..30].to_vec();
    let mut stream = vec![vec![], cut, vec![8, 2, 0x18, 1], newer.encode_to_vec(), GOLDEN.to_vec()];
    reader.sync(&mut stream, false);
    for line in
        [r#"{reason="malformed"} 2"#, r#"{reason="newer_version"} 2"#, r#"{result="applied"} 4"#]
    {
        assert!(reader.page().contains(line), "{line}");
    }
}

#[test]
fn events_that_nobody_takes_are_bounded() {
    let replica = Replica::new(1, 1);
    (0..5000).for_each(|_| drop(replica.send("a")));
    let page = replica.journal.take(false, false);
    assert_eq!((page.events.len(), page.dropped, page.open), (8192, 10_000 - 8192, Some(vec![])));
}

#[tokio::test(start_paused = true)]
async fn a_request_waits_briefly_for_an_id_that_another_replica_has_seen() {
    let (mut writer, mut reader, mut stream) =
        (Replica::new(7, 2), Replica::new(8, 2), Stream::new());
    let router = Arc::clone(&reader.router);
    router.metrics.sharing.is_connected.store(true, Relaxed);
    let path = Headers(vec![(":path".into(), b"/v1/responses/resp_0123456789ab".into())]);
    let (RequestSummary { ids, .. }, _) = read_headers_alone(&router, &path, false, false);
    let started = tokio::time::Instant::now();
    router.await_issuer(&ids).await;
    assert!(router.may_hear_of(&ids));

    let sent = writer.send("a");
    sent.issue(Id::of(b"resp_0123456789ab").unwrap(), IdKind::Object);
    writer.sync(&mut stream, false);
    tokio::join!(router.await_issuer(&ids), async { reader.sync(&mut stream, false) });
    assert_eq!(started.elapsed(), Duration::from_millis(250));
    assert_eq!(router.ids.issuer_of(&ids), Some(Issuer::of(&sent.assignment().endpoint.target)));
    assert!(!router.may_hear_of(&ids));
}
