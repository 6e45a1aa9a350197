//! What must hold for any input to each of our parsers. A target panics if it does not.

use std::{
    iter,
    sync::Arc,
    time::{Duration, Instant},
};

use serde::de::IgnoredAny;
use serde_json::Value;
use tokio::io::ReadBuf;

use crate::cmd::lab::Trace;
use crate::config::{self, Config, PolicyChoice};
use crate::core::{
    index::{ExactIndex, ExactSpec, hash_blocks},
    payload::{
        Api, Coding, Format, Framing, IdKind, IdScanner, ModelSearch, NamedIds, Rename,
        ReplyReader, Request, UsageRemoval,
    },
    pool::{Measure, Pool},
    scheduler::Subset,
};
use crate::extproc;
use crate::router::Router;
use crate::sources::{
    discovery, kv_events,
    replicas::{Moment, Peers},
    scrape::{self, MetricSpec, Renames},
};
use crate::support::{
    address::HostPort,
    http2::{AuthorityFilter, Inbound, ResetWatcher},
    yaml::Report,
};
use crate::telemetry::Metrics;

pub type Target = fn(&[u8]);

pub const TARGETS: [(&str, Target); 11] = [
    ("request", request),
    ("upload", upload),
    ("reply", reply),
    ("scrape", scrape),
    ("config", config),
    ("text", text),
    ("exchange", exchange),
    ("replica", replica),
    ("events", events),
    ("http2", http2),
    ("hpack", hpack),
];

/// The scanner accepts what serde_json does, and a splice changes the model alone.
fn request(body: &[u8]) {
    let unmarked = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let is_json =
        str::from_utf8(unmarked).is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok());
    for api in [Api::Chat, Api::Completions, Api::Responses, Api::Messages] {
        let request = match Request::scan(api, body) {
            Ok(request) => request,
            Err(error) => {
                let message = error.locate(body).to_string();
                return assert!(!is_json || message.starts_with("more than 256"), "{message}");
            }
        };
        let has = |text: &[u8]| memchr::memmem::find(body, text).is_some();
        let is_for_python = has(b"NaN") || has(b"Infinity") || has(b"\xED");
        assert!(is_json || is_for_python, "serde_json refuses it");
        let blocks = hash_blocks(&request.prompt, &request.model, &request.cache_salt, 64, 100);
        assert!(blocks.len() <= request.prompt.tokens().div_ceil(64) as usize);

        let Ok(Value::Object(mut expected)) = serde_json::from_slice(unmarked) else { continue };
        let model = expected.insert("model".into(), "a \"new\" é".into());
        assert_eq!(request.model, model.as_ref().and_then(Value::as_str).unwrap_or(""));
        let mut spliced = body.to_vec();
        request.set_model(&mut spliced, "a \"new\" é");
        let spliced = serde_json::from_slice(&spliced[body.len() - unmarked.len()..]);
        assert_eq!(spliced.ok(), Some(Value::Object(expected)));
    }
}

/// The first byte is a chunk size. A search ends alike for any size, a rewritten form has its new
/// model, and unpacking keeps to its limit.
fn upload(input: &[u8]) {
    let Some((&size, body)) = input.split_first() else { return };
    for format in [Format::Text, Format::Multipart { boundary: "b".into() }, Format::UrlEncoded] {
        let scan = |body: &[u8], is_whole| {
            let form = Request::scan_form(Api::OtherPrompt, &format, body, is_whole);
            form.unwrap_or_else(|| Request::scan_start(Api::OtherPrompt, body))
        };
        let search = || ModelSearch::new(format.clone(), false);
        let mut in_steps = search();
        for end in (0..=body.len()).step_by(usize::from(size) + 1) {
            assert_eq!(in_steps.is_over(&body[..end]), search().is_over(&body[..end]));
            scan(&body[..end], false);
        }
        let (request, mut edited) = (scan(body, true), body.to_vec());
        request.set_model(&mut edited, "new é");
        match request.takes_model() {
            true => assert_eq!(scan(&edited, true).model, "new é"),
            false => assert_eq!(edited, body),
        }
    }
    let mut named = NamedIds::default();
    named.read_body(body);
    named.read_path(&String::from_utf8_lossy(body));
    assert!(named.iter().count() <= 512);
    let compressions = [Coding::Gzip, Coding::Deflate, Coding::Zstd, Coding::Brotli];
    for coding in compressions.into_iter().chain(Coding::of_text(body)) {
        assert!(coding.unpack(body, |bytes| bytes <= 1 << 16).bytes.len() <= 1 << 16);
    }
}

/// The first byte is a chunk size. Any size gives the same bytes and findings as no cut at all.
fn reply(input: &[u8]) {
    let Some((&size, body)) = input.split_first() else { return };
    let read = |framing, target: Option<&str>, removes_usage: bool, size: usize| {
        let mut reader =
            ReplyReader::new(framing, target.map(|name| Rename::new("original", name)));
        if removes_usage {
            reader.remove_usage(UsageRemoval::default());
        }
        let mut sent = Vec::new();
        for (chunk, is_last) in body.chunks(size).map(|c| (c, false)).chain([(&[][..], true)]) {
            sent.extend(reader.feed(chunk, is_last).unwrap_or_else(|| chunk.into()));
        }
        (sent, reader.usage(), reader.has_output(), reader.has_last_event())
    };
    let mut scanner = IdScanner::new(IdKind::Object, NamedIds::default());
    let mut issued = 0;
    body.chunks(usize::from(size) + 1).for_each(|chunk| scanner.feed(chunk, |_, _| issued += 1));
    assert!(issued <= 64);
    for framing in [Framing::Events, Framing::Document] {
        for (target, removes_usage) in [(None, false), (Some("m"), false), (Some("m"), true)] {
            assert_eq!(
                read(framing, target, removes_usage, usize::from(size) + 1),
                read(framing, target, removes_usage, usize::MAX)
            );
        }
        let absent = "a name that is too long for any fuzzer to come upon by chance 4f9d27c1";
        assert_eq!(read(framing, Some(&absent.repeat(100)), false, usize::from(size) + 1).0, body);
    }
}

fn scrape(page: &[u8]) {
    if let Some(list) = scrape::read_model_list(page) {
        assert!(list.names().all(|name| list.resolve(name).is_some()));
    }
    let page = String::from_utf8_lossy(page);
    let spec = MetricSpec::parse("jobs{state=queued}");
    let renames = Renames { waiting: spec.clone(), cache_info: spec, ..Renames::default() };
    let spec = MetricSpec::parse("jobs{state=queued}").flatten().expect("it is valid");
    let custom_metrics =
        vec![scrape::CustomMetric { key: "jobs".into(), spec, is_optional: false }];
    let engines =
        vec![("vllm".into(), scrape::CustomEngine { custom_metrics, ..Default::default() })];
    let extraction = scrape::Extraction { engines, reads_gpu: true, ..Default::default() };
    let (pool, before) = (Pool::numbered(1), Instant::now());
    extraction.measure(&page, &pool.members()[0], Duration::ZERO);
    let measured = |measure| pool.members()[0].measures.get(&measure, before);
    assert!(measured(Measure::Custom("jobs".into())).is_none_or(f64::is_finite));
    assert!(measured(Measure::GpuUtilization).is_none_or(|share| (0.0..=1.0).contains(&share)));
    for page in [&*page, &scrape::recover_samples(&page)] {
        if let Some((_, reading)) = renames.apply(page, scrape::read_page(page)) {
            assert!(reading.kv_usage.is_none_or(|share| (0.0..=1.0).contains(&share)));
            assert_ne!(reading.capacity_tokens, Some(0));
        }
    }
}

/// A config either loads, and can be described, or has an error to show.
fn config(text: &[u8]) {
    let text = String::from_utf8_lossy(text);
    for choice in [PolicyChoice::Config, PolicyChoice::Usher] {
        let report = Report::default();
        match Config::load(&text, choice, None, &report) {
            Some(config) => assert!(!config.to_string().is_empty()),
            None => assert!(report.has_errors()),
        }
    }
    let report = Report::default();
    assert!(discovery::file::parse(&text, &report).is_some() || report.has_errors());
}

/// The small parsers: addresses, subset hints, metric names and traces.
fn text(text: &[u8]) {
    let text = String::from_utf8_lossy(text);
    if let Ok(server) = text.parse::<HostPort>() {
        assert!(!server.to_string().ends_with(":0"));
        assert_eq!(server.to_string().parse(), Ok(server));
    }
    Subset::default().add(&text);
    MetricSpec::parse(&text);
    if let Ok(trace) = Trace::parse(&text) {
        let requests: Vec<_> = trace.requests(trace.rate(), 1).collect();
        assert!(requests.len() == trace.len() && requests.is_sorted_by_key(|request| request.at));
    }
}

fn is_idle(router: &Router) -> bool {
    router.overview(Instant::now()).iter().all(|endpoint| endpoint.accounts.is_empty())
}

fn idle_router() -> Arc<Router> {
    let config = Config::load(config::EMPTY, PolicyChoice::Config, None, &Report::default());
    let (policy, pool) = (config.expect("the default").policy, Arc::new(Pool::numbered(2)));
    Arc::new(Router::new(pool, policy, Metrics::new(4), Default::default()))
}

/// Whatever a replica has said, even twice, its load ends when it falls silent.
fn replica(entry: &[u8]) {
    let (router, at) = (idle_router(), Instant::now());
    let mut peers = Peers::new(Arc::clone(&router), 0, 64 << 10);
    for is_past in [true, false] {
        peers.apply(Default::default(), entry, Moment { at, is_past });
    }
    peers.expire(at + Duration::from_secs(10));
    assert!(is_idle(&router));
}

/// Whatever a publisher has said, even twice, clearing it leaves nothing in the index.
fn events(payload: &[u8]) {
    let Some(batch) = kv_events::decode(payload) else { return };
    let spec = ExactSpec { block_tokens: 24, tiers: vec![("gpu".into(), 1.0)], speculation: None };
    let (mut mirror, mut exact_index) =
        (kv_events::Mirror::new(Arc::new(spec)), ExactIndex::default());
    batch.events.iter().chain(&batch.events).for_each(|event| _ = mirror.apply(event, 100));
    mirror.clear();
    mirror.changes.drain(..).for_each(|change| exact_index.apply(change));
    assert_eq!(exact_index.len(), 0);
}

/// ext_proc messages, each after a byte with its length. Whatever they are, nothing is left over.
fn exchange(input: &[u8]) {
    let (router, messages) = (idle_router(), length_prefixed(input));
    assert_eq!(extproc::replay(&router, messages, Instant::now()), 0, "bytes are still claimed");
    router.settle_unobserved(Duration::ZERO, Instant::now());
    assert!(is_idle(&router));
}

/// The pieces of `input`, each of which comes after a byte with its length.
fn length_prefixed(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    iter::from_fn(move || {
        let length = *input.split_off_first()?;
        input.split_off(..length.into())
    })
}

/// Two bytes give the sizes of reads and writes, and a client's frames follow. Any sizes give the
/// same output as no cut at all, and filtering that output again changes nothing.
fn http2(input: &[u8]) {
    let Some((&sizes, frames)) = input.split_first_chunk::<2>() else { return };
    let filter = |sent: &[u8], [read_size, write_size]: [usize; 2]| {
        let (mut inbound, mut passed, mut room) =
            (Inbound::default(), Vec::new(), vec![0; write_size]);
        for mut read in sent.chunks(read_size) {
            loop {
                let mut output = ReadBuf::new(&mut room);
                read = &read[inbound.transfer(read, &mut output)..];
                passed.extend(output.filled());
                if output.remaining() > 0 {
                    break assert!(read.is_empty(), "it stopped with room left");
                }
            }
        }
        passed
    };
    let (sent, uncut) = ([b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", frames].concat(), [8192; 2]);
    let passed = filter(&sent, uncut);
    assert_eq!(filter(&sent, sizes.map(|size| usize::from(size) + 1)), passed);
    assert_eq!(filter(&passed, uncut), passed);
    ResetWatcher::default().watch(frames, |_| {});
}

/// Header blocks, each after a byte with its length. Another HPACK decoder finds the same fields in
/// them before and after the filter, but for `:authority`.
fn hpack(input: &[u8]) {
    let (mut filter, mut decoders) =
        (AuthorityFilter::default(), [(); 2].map(|()| loona_hpack::Decoder::new()));
    decoders.iter_mut().for_each(|decoder| decoder.set_max_allowed_table_size(4096));
    let is_authority = |(name, _): &(Vec<u8>, Vec<u8>)| name == b":authority";
    for block in length_prefixed(input) {
        let mut filtered = Vec::new();
        let result = filter.filter(block, &mut filtered);
        let Ok(mut fields) = decoders[0].decode(block) else { return };
        assert!(result.is_some(), "a valid block was refused");
        if fields.iter().any(|field| is_authority(field) && field.1.is_empty()) {
            return;
        }
        fields
            .iter_mut()
            .filter(|field| is_authority(field))
            .for_each(|field| field.1 = "x".into());
        assert_eq!(decoders[1].decode(&filtered), Ok(fields));
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn samples(target: &str) -> Vec<Vec<u8>> {
        let mut paths: Vec<_> = fs::read_dir(format!("tests/fuzz/{target}"))
            .unwrap()
            .map(|e| e.unwrap().path())
            .collect();
        paths.sort();
        paths.into_iter().map(|path| fs::read(path).unwrap()).collect()
    }

    #[test]
    fn every_sample_and_past_finding_passes() {
        for (name, target) in TARGETS {
            samples(name).iter().for_each(|sample| target(sample));
        }
    }

    proptest! {
        #![proptest_config(seeded(600))]

        #[test]
        fn samples_pass_with_stretches_repeated_or_cut(
            (name, target) in prop::sample::select(TARGETS.to_vec()),
            sample: prop::sample::Index,
            edits in prop::collection::vec((any::<[prop::sample::Index; 2]>(), 0..12usize, 0..12usize), 1..4),
        ) {
            let mut input = sample.get(&samples(name)).clone();
            for ([from, to], copied, cut) in edits {
                let (from, to) = (from.index(input.len() + 1), to.index(input.len() + 1));
                let stretch: Vec<_> = input[from..].iter().take(copied).copied().collect();
                input.splice(to..input.len().min(to + cut), stretch);
            }
            target(&input);
        }
    }
}
