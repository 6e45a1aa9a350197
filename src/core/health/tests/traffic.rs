//! Four endpoints under steady traffic, on a virtual clock, with the first broken in some way.

use std::{collections::BTreeMap, sync::atomic::Ordering::Relaxed, time::Duration};

use super::*;
use crate::core::scheduler::Assignment;

const REQUESTS: u64 = 300;
const SPACING_MS: u64 = 25;
const TOKEN_MS: u64 = 50;
const REPLY_MS: u64 = 1000;
const CLIENT_TIMEOUT_MS: u64 = 3000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Behaviour {
    Sound,
    /// The fault, and the time after which it shows.
    Fails(Fault, u64),
    FailsEveryOther(Fault),
    HangsAfter(u64),
}

const BROKEN: [Behaviour; 11] = {
    use {Behaviour::*, Fault::*};
    [
        Fails(Status(500), 0),
        Fails(ErrorInReply, 0),
        Fails(ErrorInReply, 100),
        Fails(Status(404), 0),
        Fails(Status(429), 0),
        Fails(Empty, 0),
        Fails(Cut, 100),
        FailsEveryOther(Status(500)),
        HangsAfter(0),
        HangsAfter(TOKEN_MS),
        HangsAfter(3 * TOKEN_MS),
    ]
};

/// Each way to be broken, with whether the replies are streamed.
fn every_way() -> impl Iterator<Item = (Behaviour, bool)> {
    let whole = [BROKEN[0], BROKEN[3], Behaviour::HangsAfter(0)];
    BROKEN.map(|broken| (broken, true)).into_iter().chain(whole.map(|broken| (broken, false)))
}

struct Traffic {
    fixture: Fixture,
    /// The blocks that all prompts share.
    shared: u64,
    /// If not 0, each prompt has this many blocks of its own instead.
    own_blocks: u64,
    behaviours: [Behaviour; 4],
    open: BTreeMap<u64, (Assignment, Behaviour)>,
    sent: [u64; 4],
    lost: u64,
    elapsed_ms: u64,
}

impl Traffic {
    fn new(plugins: &str, shared: u64, streams: bool) -> Self {
        let mut fixture = Fixture::new(plugins, 4);
        fixture.streams = streams;
        let (open, sent, lost, elapsed_ms) = Default::default();
        Self {
            fixture,
            shared,
            own_blocks: 0,
            behaviours: [Behaviour::Sound; 4],
            open,
            sent,
            lost,
            elapsed_ms,
        }
    }

    /// Sends `requests` more, and returns how many each endpoint got.
    fn run(&mut self, requests: u64) -> [u64; 4] {
        self.sent = [0; 4];
        for _ in 0..requests {
            self.step();
            let assignment = self.fixture.send(match self.own_blocks {
                0 => prompt(1, self.shared, self.elapsed_ms),
                blocks => prompt(self.elapsed_ms, blocks, 0),
            });
            let index = index_of(&assignment);
            self.sent[index] += 1;
            let behaviour = match self.behaviours[index] {
                Behaviour::FailsEveryOther(_) if self.sent[index].is_multiple_of(2) => {
                    Behaviour::Sound
                }
                Behaviour::FailsEveryOther(fault) => Behaviour::Fails(fault, 0),
                behaviour => behaviour,
            };
            self.lost += u64::from(behaviour != Behaviour::Sound);
            self.open.insert(self.elapsed_ms, (assignment, behaviour));
        }
        self.sent
    }

    /// Sends a few requests, lets all end, and waits.
    fn skip_seconds(&mut self, seconds: u64) {
        self.run(10);
        while !self.open.is_empty() {
            self.step();
        }
        self.fixture.now += Duration::from_secs(seconds);
    }

    fn step(&mut self) {
        self.elapsed_ms += SPACING_MS;
        self.fixture.now += Duration::from_millis(SPACING_MS);
        (0..4).for_each(|index| self.fixture.report(index, waiting(0)));
        let Fixture { scheduler, now, streams, .. } = &mut self.fixture;
        for (sent_at, (mut assignment, behaviour)) in std::mem::take(&mut self.open) {
            let age = self.elapsed_ms - sent_at;
            let has_token = *streams
                && age.is_multiple_of(TOKEN_MS)
                && !matches!(behaviour, Behaviour::HangsAfter(time) if age > time);
            if has_token {
                assignment.attempt.as_ref().unwrap().note_tokens(false, *now);
                (age == TOKEN_MS).then(|| scheduler.first_token(&mut assignment, *now));
            }
            let fault = match behaviour {
                Behaviour::Sound if age >= REPLY_MS => None,
                Behaviour::Fails(fault, time) if age >= time => Some(fault),
                _ if age >= CLIENT_TIMEOUT_MS => Some(Fault::Left),
                _ => {
                    self.open.insert(sent_at, (assignment, behaviour));
                    continue;
                }
            };
            end(scheduler, assignment, fault, *now);
        }
    }

    fn states(&mut self) -> Vec<&'static str> {
        states(&mut self.fixture)
    }
}

#[test]
fn however_one_of_four_is_broken_few_requests_are_lost_and_it_gets_its_share_back() {
    let mut too_many = Vec::new();
    for (plugins, warm_up) in [("[]", 0), (STOCK, 0), (STOCK, 80)] {
        for (behaviour, streams) in every_way() {
            let case = format!("{plugins}, {behaviour:?}, {streams}, {warm_up}");
            let mut traffic = Traffic::new(plugins, 0, streams);
            traffic.run(warm_up);
            assert_eq!(traffic.states(), ["healthy"; 4], "{case}");
            traffic.behaviours[0] = behaviour;
            traffic.run(REQUESTS);
            // Nothing shows an unstreamed hang for a whole reply's time, and ties fall at random.
            let most = if plugins == STOCK && !streams && behaviour == Behaviour::HangsAfter(0) {
                18
            } else {
                15
            };
            too_many.extend((traffic.lost > most).then(|| format!("{case}: {}", traffic.lost)));
            let states = traffic.states();
            let is_steady = !matches!(behaviour, Behaviour::FailsEveryOther(_));
            assert!(states[0] == "ejected" || !is_steady, "{case}: {states:?}");
            assert_eq!(states[1..], ["healthy"; 3], "{case}");

            traffic.behaviours[0] = Behaviour::Sound;
            (0..3).for_each(|_| traffic.skip_seconds(5));
            assert!(traffic.run(100)[0] >= 15, "{case}");
            assert_eq!(traffic.states(), ["healthy"; 4], "{case}");
        }
    }
    assert!(too_many.is_empty(), "{too_many:#?}");
}

#[test]
fn a_broken_endpoint_that_holds_every_prefix_loses_few_too() {
    for (behaviour, streams) in every_way() {
        let mut traffic = Traffic::new(STOCK, 8, streams);
        traffic.fixture.warm(0, prompt(1, 8, 0));
        traffic.behaviours[0] = behaviour;
        traffic.run(REQUESTS);
        // It gets all 40 requests a second, and a reply must pause for a while to be stalled.
        let most = if matches!(behaviour, Behaviour::HangsAfter(1..)) { 30 } else { 15 };
        assert!(traffic.lost <= most, "{behaviour:?}, {streams}: {}", traffic.lost);
    }
}

#[test]
fn a_fault_of_the_whole_pool_ejects_nobody() {
    for (behaviour, streams) in every_way() {
        for (plugins, shared) in [("[]", 0), (STOCK, 8)] {
            let mut traffic = Traffic::new(plugins, shared, streams);
            traffic.run(60);
            for behaviours in [[behaviour; 4], [Behaviour::Sound; 4]] {
                traffic.behaviours = behaviours;
                for _ in 0..70 {
                    traffic.run(2);
                    let states = traffic.states();
                    assert!(!states.contains(&"ejected"), "{plugins}, {behaviour:?}, {streams}");
                }
            }
            assert_eq!(traffic.states(), ["healthy"; 4]);
        }
    }
}

#[test]
fn a_long_prefill_and_the_requests_behind_it_are_no_hang() {
    let mut traffic = Traffic::new("[]", 0, true);
    traffic.run(100);
    let prompts = [prompt(2, 1000, 0), prompt(3, 0, 0), prompt(4, 0, 0), prompt(5, 0, 0)];
    let _held = prompts.map(|prompt| traffic.fixture.send_to(0, prompt));
    for _ in 0..10 {
        traffic.skip_seconds(4);
        assert_eq!(traffic.states(), ["healthy"; 4]);
    }
}

#[test]
fn a_slow_reader_is_no_hang_but_a_stream_that_could_flow_and_does_not_is() {
    for (may_wait_for_reader, expected) in [(true, "healthy"), (false, "stalled")] {
        let mut fixture = Fixture::new("[]", 2);
        fixture.streams = true;
        let mut assignment = fixture.send_to(0, prompt(1, 0, 0));
        let attempt = assignment.attempt.clone().unwrap();
        attempt.note_tokens(may_wait_for_reader, fixture.now);
        fixture.scheduler.first_token(&mut assignment, fixture.now);
        fixture.now += Duration::from_secs(6);
        assert_eq!(states(&mut fixture), [expected, "healthy"]);

        fixture.now += Duration::from_secs(1);
        attempt.note_tokens(may_wait_for_reader, fixture.now);
        assert_eq!(states(&mut fixture), ["healthy"; 2]);
    }
}

#[test]
fn an_endpoint_that_stalled_and_restarted_takes_a_share_again() {
    let mut traffic = Traffic::new("[]", 0, true);
    traffic.run(100);
    let mut stalled = traffic.fixture.send_to(0, prompt(2, 300, 0));
    let Fixture { scheduler, now, pool, .. } = &mut traffic.fixture;
    scheduler.first_token(&mut stalled, *now + Duration::from_secs(15));
    scheduler.finish(stalled, RAN, *now);
    pool.members()[0].restarts.fetch_add(1, Relaxed);
    assert!(traffic.run(REQUESTS)[0] > 60);
}

#[test]
fn a_hang_is_noticed_soon_even_if_prompts_are_long() {
    let mut traffic = Traffic::new(STOCK, 0, true);
    traffic.own_blocks = 60;
    traffic.run(40);
    traffic.behaviours[0] = Behaviour::HangsAfter(0);
    traffic.run(120);
    assert!(traffic.lost <= 12, "{}", traffic.lost);
}
