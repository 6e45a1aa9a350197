use h2::Reason;
use tokio::io::ReadBuf;

use super::{frame::*, *};

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const DATA: u8 = 0x0;
const END_STREAM: u8 = 0x1;

fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    Head { length: payload.len(), kind, flags, stream: 1 }.write(&mut bytes);
    [&bytes, payload].concat()
}

fn passed_on(frames: &[Vec<u8>]) -> Vec<u8> {
    let input = [PREFACE, &frames.concat()].concat();
    let mut room = vec![0; input.len() + 100];
    let mut output = ReadBuf::new(&mut room);
    assert_eq!(Inbound::default().transfer(&input, &mut output), input.len());
    output.filled().strip_prefix(PREFACE).unwrap().to_vec()
}

#[test]
fn an_authority_is_replaced_however_it_is_named() {
    let mut filter = AuthorityFilter::default();
    for (block, expected) in [
        (&b"\x41\x03a|b"[..], &b"\x41\x01x"[..]),
        (b"\x40\x01k\x03a|b", b"\x40\x01k\x03a|b"),
        // The dynamic table now has k, then :authority.
        (b"\x0f\x2f\x03a|b\x0f\x30\x03a|b", b"\x0f\x2f\x03a|b\x0f\x30\x01x"),
        (b"\x10\x0a:authority\x82\xff\x9f", b"\x10\x0a:authority\x01x"),
        (
            b"\x00\x88\xb8\x3b\x53\x39\xec\x32\x7d\x7f\x00",
            b"\x00\x88\xb8\x3b\x53\x39\xec\x32\x7d\x7f\x01x",
        ),
        (b"\x3f\xe1\x1f\x83\x81\xbf", b"\x3f\xe1\x1f\x83\xbf"),
    ] {
        let mut filtered = Vec::new();
        filter.filter(block, &mut filtered).unwrap();
        assert_eq!(filtered, expected);
    }
}

#[test]
fn a_block_is_joined_and_loses_its_padding_but_not_its_priority() {
    let data = frame(DATA, 0, b"\x41\x03a|b");
    let sent = [
        frame(HEADERS, END_STREAM | PADDED | PRIORITY, b"\x0212345\x41\x03a\0\0"),
        frame(CONTINUATION, END_HEADERS, b"|b\x83"),
        data.clone(),
    ];
    let joined = frame(HEADERS, END_STREAM | PRIORITY | END_HEADERS, b"12345\x41\x01x\x83");
    assert_eq!(passed_on(&sent), [joined, data].concat());
}

#[test]
fn a_long_block_is_cut_into_frames_again() {
    let fields = [0x83; 10_000];
    let sent = [frame(HEADERS, 0, &fields), frame(CONTINUATION, END_HEADERS, &fields)];
    let cut = [frame(HEADERS, 0, &[0x83; 16_384]), frame(CONTINUATION, END_HEADERS, &[0x83; 3616])];
    assert!(passed_on(&sent) == cut.concat());
}

#[test]
fn nonsense_and_endless_blocks_pass_unchanged_for_h2_to_refuse() {
    let open = frame(HEADERS, 0, b"\x41\x03a|b");
    let endless = frame(CONTINUATION, 0, b"").repeat(Inbound::MAX_HELD_BYTES / HEAD_BYTES);
    for sent in [
        vec![frame(HEADERS, END_HEADERS, b"\x41\x09a|b")],
        vec![frame(HEADERS, END_HEADERS | PADDED, b"\x09\x83")],
        vec![frame(HEADERS, END_HEADERS, &[0x81; 16_385])],
        vec![open.clone(), frame(DATA, 0, b"a")],
        vec![open, endless],
    ] {
        assert!(passed_on(&sent) == sent.concat());
    }
}

#[test]
fn refused_streams_are_found_however_the_writes_are_cut() {
    let reset = |reason: Reason| frame(RST_STREAM, 0, &u32::from(reason).to_be_bytes());
    let lookalike = frame(DATA, 0, &reset(Reason::INTERNAL_ERROR));
    let sent = [lookalike, reset(Reason::NO_ERROR), reset(Reason::PROTOCOL_ERROR)].concat();
    for size in 1..=sent.len() {
        let (mut watcher, mut found) = (ResetWatcher::default(), Vec::new());
        sent.chunks(size).for_each(|bytes| watcher.watch(bytes, |reason| found.push(reason)));
        assert_eq!(found, [Reason::PROTOCOL_ERROR]);
    }
}
