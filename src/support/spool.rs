//! A bounded queue to a thread that writes, so that nothing else waits for a disk or a pipe.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
        mpsc::{self, Receiver, Sender},
    },
    time::Duration,
};

use super::process::vital;

const ITEMS_PER_WRITE: usize = 256;

/// Where a spool's items go. It runs on the spool's thread, and may block.
pub trait Sink<T>: Send + 'static {
    /// Returns how many of the items were lost.
    fn write(&mut self, items: Vec<T>) -> usize;

    fn reopen(&mut self) {}
}

#[derive(Debug)]
pub struct Spool<T> {
    messages: Sender<Message<T>>,
    capacity: usize,
    counts: Arc<Counts>,
}

enum Message<T> {
    Item { item: T, size: usize },
    Reopen,
    Flush(Sender<()>),
}

#[derive(Debug, Default)]
struct Counts {
    /// The total size of the items that are not yet written.
    waiting: AtomicUsize,
    dropped: AtomicU64,
}

impl<T: Send + 'static> Spool<T> {
    /// `capacity` is in the unit of the sizes that are given to [`Self::push`].
    pub fn start(thread: &str, capacity: usize, sink: impl Sink<T>) -> io::Result<Self> {
        let (messages, inbox) = mpsc::channel();
        let counts = Arc::<Counts>::default();
        let shared = Arc::clone(&counts);
        vital::spawn_finite_thread(thread.into(), move || deliver(&inbox, sink, &shared))?;
        Ok(Self { messages, capacity, counts })
    }

    /// Never blocks. An item for which there is no room is dropped, and counted.
    pub fn push(&self, item: T, size: usize) {
        let with_item = |waiting| Some(waiting + size).filter(|&total| total <= self.capacity);
        match self.counts.waiting.fetch_update(Relaxed, Relaxed, with_item) {
            Ok(_) => self.send(Message::Item { item, size }),
            Err(_) => _ = self.counts.dropped.fetch_add(1, Relaxed),
        }
    }

    /// Queues the process's last item, even if the spool is full.
    pub fn push_last(&self, item: T) {
        self.send(Message::Item { item, size: 0 });
    }

    /// Has the sink reopen its file, after the items that wait now.
    pub fn reopen(&self) {
        self.send(Message::Reopen);
    }

    /// Blocks until the items that wait now are written, or for `timeout`.
    pub fn flush(&self, timeout: Duration) {
        let (done, is_done) = mpsc::channel();
        self.send(Message::Flush(done));
        let _ = is_done.recv_timeout(timeout);
    }

    pub fn dropped(&self) -> u64 {
        self.counts.dropped.load(Relaxed)
    }

    fn send(&self, message: Message<T>) {
        // It fails only if the thread has died, which ends the process.
        let _ = self.messages.send(message);
    }
}

fn deliver<T>(inbox: &Receiver<Message<T>>, mut sink: impl Sink<T>, counts: &Counts) {
    while let Ok(first) = inbox.recv() {
        let (mut items, mut total, mut command) = (Vec::new(), 0, None);
        for message in [first].into_iter().chain(inbox.try_iter()).take(ITEMS_PER_WRITE) {
            let Message::Item { item, size } = message else {
                command = Some(message);
                break;
            };
            items.push(item);
            total += size;
        }
        if !items.is_empty() {
            counts.dropped.fetch_add(sink.write(items) as u64, Relaxed);
            counts.waiting.fetch_sub(total, Relaxed);
        }
        match command {
            Some(Message::Reopen) => sink.reopen(),
            Some(Message::Flush(done)) => _ = done.send(()),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::last_words;

    const LONG: Duration = Duration::from_secs(60);

    /// Blocks until `gate` is closed, and then passes on what it is given.
    struct Gated {
        gate: Receiver<()>,
        seen: Sender<&'static str>,
    }

    impl Sink<&'static str> for Gated {
        fn write(&mut self, items: Vec<&'static str>) -> usize {
            let _ = self.gate.recv();
            assert!(!items.contains(&"bug"), "a planted bug");
            items.iter().for_each(|item| self.seen.send(item).unwrap());
            items.iter().filter(|&&item| item == "lost").count()
        }

        fn reopen(&mut self) {
            self.seen.send("reopened").unwrap();
        }
    }

    fn gated() -> (Spool<&'static str>, Sender<()>, Receiver<&'static str>) {
        let ((closed, gate), (seen, written)) = (mpsc::channel(), mpsc::channel());
        (Spool::start("spool", 10, Gated { gate, seen }).unwrap(), closed, written)
    }

    #[test]
    fn a_blocked_sink_costs_only_the_items_past_the_capacity() {
        let (spool, gate, written) = gated();
        for (item, size) in [("a", 6), ("too large", 5), ("lost", 4), ("too late", 1)] {
            spool.push(item, size);
        }
        spool.reopen();
        spool.push_last("last");
        spool.flush(Duration::ZERO);
        assert_eq!(spool.dropped(), 2);

        drop(gate);
        spool.flush(LONG);
        spool.push("room again", 10);
        spool.flush(LONG);
        let expected = ["a", "lost", "reopened", "last", "room again"];
        assert_eq!((Vec::from_iter(written.try_iter()), spool.dropped()), (expected.into(), 3));
    }

    #[test]
    fn a_sink_that_panics_ends_the_process() {
        let words = last_words(async || gated().0.push("bug", 1));
        assert_eq!(words, "error: the thread spool panicked: a planted bug");
    }
}
