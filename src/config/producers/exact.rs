//! `precise-prefix-cache-producer`: the exact index, and the events that feed it.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use super::{IndexSettings, Producers};
use crate::config::{
    declarations::{Declaration, Declarations},
    kinds::PRECISE,
};
use crate::core::{
    index::{ExactSpec, MAX_BLOCK_TOKENS, MAX_TIERS},
    plugins::PRECISE_SCORER,
};
use crate::sources::kv_events::Settings;
use crate::support::{text, yaml::Fields};

const OWN_MEMORY: &str = "the index is in usher's memory, within --prefix-index-memory";

impl Producers {
    /// Reads the exact index's declaration. A producer's takes precedence over a scorer's.
    pub(super) fn read_exact(&mut self, declarations: &mut Declarations) {
        for kind in [PRECISE, PRECISE_SCORER] {
            for Declaration { name, line, parameters, .. } in
                declarations.all.iter_mut().filter(|d| d.is(kind))
            {
                let events = Some(read(parameters));
                match self.exact_position() {
                    None => {
                        let position = self.declare(name, *line, IndexSettings::default());
                        self.declared[position].events = events;
                    }
                    Some(_) if kind == PRECISE => {
                        parameters.report.error(*line, "there can be only one exact index")
                    }
                    Some(_) => {
                        let message =
                            format!("{name} reads the exact index that is declared already");
                        parameters.report.note(*line, message);
                    }
                }
            }
        }
    }
}

fn read(parameters: &mut Fields) -> Settings {
    let index = Arc::new(read_index(parameters));
    let mut events = parameters.child("kvEventsConfig");
    events.choice("engineType", &[("vllm", ()), ("sglang", ())]);
    events.no_effect("concurrency", "one thread follows all events");
    events.no_effect("tracing", "only requests are traced");
    let mut pods = events.child("podDiscoveryConfig");
    for key in ["podLabelSelector", "podNamespace"] {
        pods.no_effect(key, "the pool's endpoints are followed");
    }
    let mut port = |key| {
        let port = pods
            .parsed(key, "a port number", |text| text.parse::<i32>().ok().filter(|&p| p <= 65_535));
        port.filter(|&port| port > 0).map(|port| port as u16)
    };
    let (pod_port, replay_port) = (port("socketPort").unwrap_or(5557), port("replaySocketPort"));
    let snapshot_port = port("snapshotSocketPort");
    let listener =
        events.parsed("zmqEndpoint", "an address such as tcp://*:5557", parse_listener).flatten();
    let discovers = events.flag_or("discoverPods", listener.is_none());
    if !discovers && listener.is_none() {
        events.error("zmqEndpoint", "is required if discoverPods is false");
    }
    let topic_prefix = events.parsed("topicFilter", "text", |text| Some(text.to_owned()));
    Settings {
        index,
        topic_prefix: topic_prefix.unwrap_or("kv@".into()),
        pod_port: discovers.then_some(pod_port),
        replay_port,
        snapshot_port,
        listener,
    }
}

fn read_index(parameters: &mut Fields) -> ExactSpec {
    let mut blocks = parameters.child("tokenProcessorConfig");
    for key in ["hashSeed", "hashAlgorithm"] {
        blocks.no_effect(key, "blocks are known by their tokens, not by the engine's hashes");
    }
    let sizes = ["blockSizeTokens", "blockSize"].map(|key| blocks.positive(key));
    let block_tokens =
        sizes.into_iter().flatten().next().unwrap_or(16).min(MAX_BLOCK_TOKENS.into());

    let mut indexer = parameters.child("indexerConfig");
    indexer.no_effect("tokenizersPoolConfig", "token-producer gives the tokens");
    let mut store = indexer.child("kvBlockIndexConfig");
    store.flag("enableMetrics");
    store.no_effect("metricsLoggingInterval", "the index's figures are in /metrics");
    for key in ["inMemoryConfig", "costAwareMemoryConfig", "redisConfig", "valkeyConfig"] {
        store.no_effect(key, OWN_MEMORY);
    }
    let mut tiers = vec![("gpu".to_owned(), 1.0), ("cpu".to_owned(), 0.8)];
    for mut tier in indexer.children("kvCacheBackendConfigs") {
        let name = tier.required_text("name").unwrap_or_default().to_lowercase();
        let worth = tier.number_or("weight", 0.0..=1.0, 1.0);
        match tiers.iter().position(|(known, _)| *known == name) {
            Some(position) => tiers[position].1 = worth,
            None if tiers.len() < MAX_TIERS - 1 => tiers.push((name, worth)),
            None => {
                tier.error("name", format_args!("is past the limit of {} tiers", MAX_TIERS - 1))
            }
        }
    }

    let message = "a cache tier that kvCacheBackendConfigs does not list weighs 1, or 0.8 for cpu; \
                   Router v1.0.0 weighs an unlisted tier 0, so list each that your engines use";
    parameters.report.note(indexer.line_of("kvCacheBackendConfigs"), message);

    let lifetime =
        parameters.parsed("speculativeTTL", "a duration, such as 2s", text::parse_duration);
    let lifetime = lifetime.filter(|time| !time.is_zero()).unwrap_or(Duration::from_secs(2));
    let speculation = parameters.flag_or("speculativeIndexing", false).then_some(lifetime);
    ExactSpec { block_tokens: block_tokens as u32, tiers, speculation }
}

fn parse_listener(text: &str) -> Option<Option<(Option<IpAddr>, u16)>> {
    let Some(address) = text.strip_prefix("tcp://") else { return text.is_empty().then_some(None) };
    Some(Some(match address.strip_prefix("*:") {
        Some(port) => (None, port.parse().ok()?),
        None => address.parse().map(|at: SocketAddr| (Some(at.ip()), at.port())).ok()?,
    }))
}
