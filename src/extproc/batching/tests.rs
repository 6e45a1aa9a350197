//! The pacer drives a model of a worker thread, in virtual time.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Wake, Waker},
};

use tokio::io::BufWriter;

use super::*;

const WINDOW: Duration = Duration::from_millis(4);
const MICROSECOND: Duration = Duration::from_micros(1);
const SECOND: u32 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Message {
    Request,
    /// A later part of a request's body, or the headers of its reply.
    Continuation,
    FirstToken,
    Token,
}

#[derive(Debug, Default)]
struct Run {
    reads: usize,
    writes: usize,
    /// For each message, the microseconds from its arrival until its answer was written.
    delays: Vec<(Message, u32)>,
}

impl Run {
    fn longest_delay(&self, of: Message) -> u32 {
        let delays = self.delays.iter().filter(|(message, _)| *message == of);
        delays.map(|(_, delay)| *delay).max().expect("no such message")
    }
}

/// Plays `others`, each at its microsecond, among a second of tokens that come `gap` apart.
fn play(window: Duration, streams: usize, gap: usize, others: &[(u32, Message)]) -> Run {
    let mut arrivals = Vec::from_iter((0..SECOND).step_by(gap).map(|at| (at, Message::Token)));
    arrivals.extend(others);
    arrivals.sort();
    let (mut arrivals, mut unsent) = (VecDeque::from(arrivals), Vec::new());
    let (mut pacer, mut run) = (Pacer::default(), Run::default());
    for _ in 0..streams {
        pacer.open_stream();
        pacer.end_wait();
    }
    let (start, mut now) = (Instant::now(), 0);
    while !(arrivals.is_empty() && unsent.is_empty()) {
        run.reads += usize::from(arrivals.front().is_some_and(|&(at, _)| at <= now));
        while let Some((at, message)) = arrivals.pop_front_if(|(at, _)| *at <= now) {
            match message {
                Message::Request => pacer.open_stream(),
                Message::Continuation => pacer.note_urgent_message(),
                Message::FirstToken => {
                    pacer.note_urgent_message();
                    pacer.close_stream(true);
                }
                Message::Token => pacer.note_token(),
            }
            unsent.push((at, message));
        }
        let instant = start + MICROSECOND * now;
        if !unsent.is_empty() && !pacer.holds_write(Waker::noop(), || instant) {
            run.writes += 1;
            run.delays.extend(unsent.drain(..).map(|(at, message)| (message, now - at)));
        }
        now += pacer.next_nap(window, instant).map_or(0, |nap| nap.as_micros() as u32);
        pacer.wake_writers();
        if unsent.is_empty() {
            now = now.max(arrivals.front().map_or(0, |&(at, _)| at));
        }
    }
    run
}

/// Requests at every phase of a batch, each followed by these messages after these times.
fn requests(then: &[(u32, Message)]) -> Vec<(u32, Message)> {
    let steps = [&[(0, Message::Request)], then].concat();
    let request = |start| steps.iter().map(move |&(after, message)| (start + after, message));
    (20_000..SECOND - 20_000).step_by(20_087).flat_map(request).collect()
}

#[test]
fn a_request_and_its_first_token_together_wait_under_3_ms_at_any_rate_of_tokens() {
    let slow_prefills = requests(&[(500, Message::Continuation), (11_000, Message::FirstToken)]);
    for gap in [10, 50, 110, 200, 333, 900, 1900] {
        let run = play(WINDOW, 50, gap, &slow_prefills);
        assert!(run.longest_delay(Message::Request) <= 2000, "{gap}");
        assert!(run.longest_delay(Message::FirstToken) <= 800, "{gap}");
        assert!(run.longest_delay(Message::Token) <= 4000, "{gap}");
    }
}

#[test]
fn an_upload_and_a_prompt_reply_do_not_wait_once_their_request_is_read() {
    let mut steps = Vec::from_iter((2..8).map(|part| (part * 1001, Message::Continuation)));
    steps.push((10_001, Message::FirstToken));
    let run = play(WINDOW, 50, 200, &requests(&steps));
    assert_eq!([Message::Continuation, Message::FirstToken].map(|m| run.longest_delay(m)), [0, 0]);
    assert!(run.longest_delay(Message::Token) > 3000, "tokens no longer gather");
}

#[test]
fn tokens_share_one_write_a_window_even_while_a_request_waits() {
    let Run { reads, writes, .. } = play(WINDOW, 50, 200, &[]);
    assert!(reads < 510 && writes < 260, "{reads} reads and {writes} writes of 5,000 tokens");
    let Run { reads, writes, .. } = play(WINDOW, 50, 200, &[(0, Message::Request)]);
    assert!(reads < 1280 && writes < 280, "{reads} reads and {writes} writes of 5,000 tokens");
}

#[test]
fn only_many_streams_of_dense_tokens_wait_and_denser_ones_for_less() {
    let delay =
        |window, streams, gap| play(window, streams, gap, &[]).longest_delay(Message::Token);
    let (few_streams, sparse) = (delay(WINDOW, 7, 200), delay(WINDOW, 8, 2000));
    assert_eq!([few_streams, sparse, delay(Duration::ZERO, 8, 200)], [0; 3]);
    assert_eq!([200, 50].map(|gap| delay(WINDOW, 8, gap)), [3800, 950]);
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// A connection with a token that waits, on a thread whose batch lasts for an hour.
struct Batch {
    streams: Vec<StreamActivity>,
    connection: BatchedWrites<BufWriter<Vec<u8>>>,
    is_woken: Arc<Flag>,
}

impl Batch {
    const LENGTH: Duration = Duration::from_secs(3600);

    fn begin() -> Self {
        let mut streams = Vec::from_iter((0..8).map(|_| StreamActivity::new()));
        streams.iter_mut().for_each(|stream| stream.note_received(true));
        for now in [Instant::now(), Instant::now() + Self::LENGTH] {
            (0..20).for_each(|_| streams[0].note_received(true));
            PACER.with_borrow_mut(|pacer| pacer.next_nap(Self::LENGTH, now));
        }
        let connection = BatchedWrites::new(BufWriter::new(Vec::new()));
        let mut batch = Self { streams, connection, is_woken: Arc::default() };
        assert_eq!(batch.send(b"token"), b"");
        batch
    }

    /// Writes and flushes, and returns all that has reached the socket.
    fn send(&mut self, bytes: &[u8]) -> &[u8] {
        let waker = Waker::from(Arc::clone(&self.is_woken));
        let cx = &mut Context::from_waker(&waker);
        assert!(Pin::new(&mut self.connection).poll_write(cx, bytes).is_ready());
        assert!(Pin::new(&mut self.connection).poll_flush(cx).is_ready());
        self.connection.io.get_ref()
    }

    fn has_ended(&mut self) -> bool {
        self.is_woken.0.load(Relaxed) && self.send(b"") == b"token"
    }
}

#[test]
fn a_later_token_leaves_the_writes_waiting() {
    let mut batch = Batch::begin();
    batch.streams[0].note_received(true);
    batch.streams[0].note_sent();
    assert_eq!(batch.send(b""), b"");
}

#[test]
fn a_new_request_sends_the_waiting_writes() {
    let mut batch = Batch::begin();
    let _request = StreamActivity::new();
    assert!(batch.has_ended());
}

#[test]
fn a_first_token_sends_the_waiting_writes() {
    let mut request = StreamActivity::new();
    let mut batch = Batch::begin();
    request.note_received(true);
    assert!(batch.has_ended());
}

#[test]
fn a_pick_that_was_queued_sends_the_waiting_writes() {
    let request = StreamActivity::new();
    let mut batch = Batch::begin();
    request.note_sent();
    assert!(batch.has_ended());
}

#[test]
fn a_thread_that_never_gets_idle_still_ends_its_batch_on_every_connection() {
    let mut batch = Batch::begin();
    let late = || Instant::now() + 3 * Batch::LENGTH;
    assert!(!PACER.with_borrow_mut(|pacer| pacer.holds_write(Waker::noop(), late)));
    assert!(batch.has_ended());
}

#[test]
fn a_thread_wakes_its_waiting_writers_before_it_blocks() {
    let batch = Batch::begin();
    gather_tokens(MICROSECOND);
    assert!(batch.is_woken.0.load(Relaxed));
}

#[test]
fn the_frames_of_a_large_body_leave_together_once_no_more_come() {
    let connection = BatchedWrites::new(BufWriter::with_capacity(4 * BULK_BYTES, Vec::new()));
    let mut batch = Batch { streams: Vec::new(), connection, is_woken: Arc::default() };
    for _ in 0..3 {
        assert_eq!(batch.send(&[0; BULK_BYTES]).len(), 0);
        assert!(batch.is_woken.0.swap(false, Relaxed));
    }
    assert_eq!(batch.send(b"").len(), 3 * BULK_BYTES);
    assert_eq!(batch.send(b"token").len(), 3 * BULK_BYTES + 5);
    assert!(!batch.is_woken.0.load(Relaxed));
}
