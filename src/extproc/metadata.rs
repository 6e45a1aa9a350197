//! What the gateway and the picker tell each other in metadata, which no client can set.

use std::collections::BTreeMap;

use envoy_types::pb::{
    envoy::{config::core::v3::Metadata, service::ext_proc::v3::ProcessingRequest},
    google::protobuf::{Struct, Value, value::Kind},
};

use crate::core::scheduler::{Reported, Scores, Subset};
use crate::router::headers::{DESTINATION, SERVED, SUBSET};

const LOAD_BALANCER: &str = "envoy.lb";
const SCORES: &str = "x-gateway-destination-endpoint-scores";
const SUBSET_HINT: &str = "envoy.lb.subset_hint";

fn lookup<'a>(metadata: &'a Metadata, namespace: &str, key: &str) -> Option<&'a Kind> {
    metadata.filter_metadata.get(namespace)?.fields.get(key)?.kind.as_ref()
}

fn text(kind: &Kind) -> Option<&str> {
    match kind {
        Kind::StringValue(text) => Some(text),
        _ => None,
    }
}

/// The gateway's subset hint. A malformed hint allows no endpoint, rather than all.
pub fn subset(metadata: &Metadata) -> Option<Subset> {
    let mut subset = Subset::default();
    match lookup(metadata, SUBSET_HINT, SUBSET)? {
        Kind::NullValue(_) => return None,
        Kind::ListValue(list) => {
            let items = list.values.iter().filter_map(|value| text(value.kind.as_ref()?));
            items.for_each(|item| subset.add(item));
        }
        other => subset.add(text(other).unwrap_or_default()),
    }
    Some(subset)
}

/// The endpoint that served. The errors use the words that the conformance suite expects.
pub fn served(metadata: Option<&Metadata>) -> Result<&str, &'static str> {
    let metadata = metadata.filter(|metadata| metadata.filter_metadata.contains_key(LOAD_BALANCER));
    let served = lookup(metadata.ok_or("missing envoy lb metadata")?, LOAD_BALANCER, SERVED);
    served.and_then(text).ok_or("missing destination endpoint served metadata")
}

/// The upstream's address, which Envoy sends if `response_attributes` asks for it.
pub fn upstream_address(message: &ProcessingRequest) -> Option<&str> {
    let mut found =
        message.attributes.values().filter_map(|all| all.fields.get("upstream.address"));
    text(found.next()?.kind.as_ref()?)
}

pub fn destination(address: String, scores: &Scores) -> Struct {
    let mut fields = vec![(DESTINATION.into(), Kind::StringValue(address))];
    if !scores.is_empty() {
        let scores =
            scores.iter().map(|(address, score)| (address.to_string(), Kind::NumberValue(*score)));
        fields.push((SCORES.into(), Kind::StructValue(structure(scores))));
    }
    structure([(LOAD_BALANCER.into(), Kind::StructValue(structure(fields)))])
}

pub fn reported(all: Vec<Reported>) -> Struct {
    let mut namespaces = BTreeMap::<_, Vec<_>>::new();
    for Reported { namespace, name, value } in all {
        namespaces.entry(namespace).or_default().push((name, Kind::NumberValue(value as f64)));
    }
    structure(namespaces.into_iter().map(|(name, all)| (name, Kind::StructValue(structure(all)))))
}

fn structure(fields: impl IntoIterator<Item = (String, Kind)>) -> Struct {
    let fields = fields.into_iter().map(|(key, kind)| (key, Value { kind: Some(kind) }));
    Struct { fields: fields.collect() }
}
