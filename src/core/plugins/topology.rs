//! Where an endpoint is, and how near it is to the endpoint that runs the request's other stage.

use std::array;

use super::prelude::*;
use crate::core::pool::{Endpoint, Labels};
use crate::support::yaml::{Severity, suggestion};

pub const TOPOLOGY_EXTRACTOR: &str = "topology-extractor";

/// llm-d's coordinator copies this from a prefill's reply to the decode request.
pub(super) const PEER_HEADER: &str = "x-peer-topology";

/// The levels, nearest first. Other code names one by its position here.
pub(super) const LEVELS: [&str; 4] = ["host", "rack", "zone", "region"];

/// The label that gives each level.
#[derive(Clone, Debug)]
pub struct TopologyLabels(pub [String; 4]);

/// An endpoint's value at each level, which is empty if unknown.
type Location<'a> = [&'a str; 4];

impl TopologyLabels {
    /// The labels of the extractor that a plugin names, or `None` with a warning.
    pub(super) fn named_by(parameters: &mut Fields, inputs: &dyn Inputs) -> Option<Self> {
        let name = parameters.text("topologyProducerName").unwrap_or(TOPOLOGY_EXTRACTOR.into());
        let declared = &inputs.attributes().topologies;
        match declared.get(&name) {
            Some(labels) => parameters.derive("labels", labels.0.join(" ").escape_debug()),
            None => {
                let hint = suggestion(&name, declared.keys().map(String::as_str));
                let message = format!(
                    "no endpoint will have a topology: no {TOPOLOGY_EXTRACTOR} is named {name:?}{hint}"
                );
                parameters.report.add(Severity::Warning, parameters.line, message);
            }
        }
        declared.get(&name).cloned()
    }

    fn locate<'a>(&self, endpoint: &'a Endpoint, labels: &'a Labels) -> Location<'a> {
        let mut location = self.0.each_ref().map(|key| labels.get(key).map_or("", String::as_str));
        if location[0].is_empty() {
            location[0] = endpoint.target.node.name.as_deref().unwrap_or_default();
        }
        location
    }

    /// The endpoint's location as [`PEER_HEADER`] has it, without the values that it cannot carry.
    pub(super) fn encode(&self, endpoint: &Endpoint) -> String {
        let labels = endpoint.labels.load();
        let is_fit = |value: &str| {
            !value.is_empty() && !value.contains(|c: char| c == ',' || c == '=' || c.is_control())
        };
        let known = LEVELS.iter().zip(self.locate(endpoint, &labels)).filter(|(_, v)| is_fit(v));
        Vec::from_iter(known.map(|(level, value)| format!("{level}={value}"))).join(",")
    }
}

fn decode(header: &str) -> Location<'_> {
    let pairs = || header.rsplit(',').filter_map(|pair| pair.split_once('='));
    array::from_fn(|level| pairs().find(|(key, _)| *key == LEVELS[level]).map_or("", |(_, v)| v))
}

/// Whether the parameter `key` names the header, which the coordinator knows by only one name.
pub(super) fn names_peer_header(parameters: &mut Fields, key: &'static str) -> bool {
    let parse = |text: &str| match text {
        "" => Some(false),
        name => name.eq_ignore_ascii_case(PEER_HEADER).then_some(true),
    };
    parameters.parsed(key, PEER_HEADER, parse).unwrap_or(false)
}

#[derive(Debug)]
pub(super) struct Proximity {
    labels: Option<TopologyLabels>,
    reads_header: bool,
}

impl Proximity {
    pub fn read(parameters: &mut Fields, inputs: &dyn Inputs) -> Self {
        let labels = TopologyLabels::named_by(parameters, inputs);
        Self { labels, reads_header: names_peer_header(parameters, "peerTopologyHeader") }
    }

    /// The nearest level that each candidate shares with the peer. Empty if there is no peer.
    pub fn levels(&self, ctx: PluginContext, candidates: &[Candidate]) -> Vec<Option<usize>> {
        let Some(topology) = &self.labels else { return Vec::new() };
        let picked = ctx.peer.map(|peer| (peer, peer.labels.load()));
        let picked = picked.as_ref().map(|(peer, labels)| topology.locate(peer, labels));
        let header = self.reads_header.then(|| ctx.headers.header(PEER_HEADER)).flatten();
        let peer = picked.filter(|location| *location != [""; 4]);
        let Some(peer) = peer.or(header.as_deref().map(decode)) else { return Vec::new() };
        let nearest = |candidate: &Candidate| {
            let labels = candidate.endpoint().labels.load();
            let own = topology.locate(candidate.endpoint(), &labels);
            own.iter().zip(peer).position(|(own, peer)| !own.is_empty() && *own == peer)
        };
        candidates.iter().map(nearest).collect()
    }
}

#[cfg(test)]
pub(super) mod tests;
