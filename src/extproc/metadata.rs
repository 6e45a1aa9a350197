//! What the gateway and the picker tell each other in metadata, which no client can set.

use envoy_types::pb::{
    envoy::config::core::v3::Metadata,
    google::protobuf::{Struct, Value, value::Kind},
};

use super::headers::{DESTINATION, SERVED, SUBSET};
use crate::schedule::Subset;

const LOAD_BALANCER: &str = "envoy.lb";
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

/// A hint that cannot be read allows nothing, rather than everything.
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

/// The error says what is missing, in the words that the conformance suite expects.
pub fn served(metadata: Option<&Metadata>) -> Result<&str, &'static str> {
    let metadata = metadata.filter(|metadata| metadata.filter_metadata.contains_key(LOAD_BALANCER));
    let served = lookup(metadata.ok_or("missing envoy lb metadata")?, LOAD_BALANCER, SERVED);
    served.and_then(text).ok_or("missing destination endpoint served metadata")
}

pub fn destination(address: String) -> Struct {
    let single =
        |key: &str, kind| Struct { fields: [(key.into(), Value { kind: Some(kind) })].into() };
    single(LOAD_BALANCER, Kind::StructValue(single(DESTINATION, Kind::StringValue(address))))
}
