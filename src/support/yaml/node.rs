//! A document as a tree whose nodes know their lines.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_saphyr::{Spanned, UserMessageFormatter};

use super::Report;

#[derive(Debug)]
pub struct Node {
    pub line: u64,
    pub(super) value: Value,
}

#[derive(Debug)]
pub(super) enum Value {
    Null,
    /// A scalar as it is written. The reader gives it a type, so `"8000"` and `8000` read alike,
    /// and the label `1.10` keeps its zero.
    Scalar(String),
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Debug)]
pub(super) struct Entry {
    pub key: String,
    pub line: u64,
    pub node: Node,
}

impl Node {
    pub fn parse(text: &str, report: &Report) -> Option<Self> {
        let documents = serde_saphyr::from_multiple::<Spanned<Raw>>(text).map_err(|error| {
            let line = error.location().map_or(1, |location| location.line());
            let cause = error.without_snippet().render_with_formatter(&UserMessageFormatter);
            report.error(line, format!("not valid YAML: {cause}"));
        });
        let nodes = documents.ok()?.into_iter().map(|raw| Self::from_raw(raw, text));
        let mut nodes = nodes.filter(|node| !matches!(node.value, Value::Null));
        let (first, second) = (nodes.next(), nodes.next());
        match (&first, second) {
            (None, _) => report.error(1, "the document is empty"),
            (_, Some(second)) => report.error(second.line, "only one document is allowed"),
            _ => return first,
        }
        None
    }

    fn from_raw(raw: Spanned<Raw>, source: &str) -> Self {
        let value = match raw.value {
            Raw::Null => Value::Null,
            Raw::Text(text) => Value::Scalar(text),
            Raw::Typed(text) => {
                let span = raw.defined.span();
                let range = span.byte_offset().zip(span.byte_len());
                let written = range.and_then(|(at, n)| source.get(at as usize..(at + n) as usize));
                Value::Scalar(written.map_or(text, str::to_owned))
            }
            Raw::List(items) => {
                Value::List(items.into_iter().map(|item| Self::from_raw(item, source)).collect())
            }
            Raw::Map(entries) => {
                let entry = |(key, raw): (Spanned<String>, _)| Entry {
                    line: key.referenced.line(),
                    key: key.value,
                    node: Self::from_raw(raw, source),
                };
                Value::Map(entries.into_iter().map(entry).collect())
            }
        };
        Self { line: raw.referenced.line(), value }
    }
}

enum Raw {
    Null,
    Text(String),
    /// A number or a boolean.
    Typed(String),
    List(Vec<Spanned<Raw>>),
    Map(Vec<(Spanned<String>, Spanned<Raw>)>),
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RawVisitor)
    }
}

struct RawVisitor;

impl<'de> Visitor<'de> for RawVisitor {
    type Value = Raw;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<Raw, E> {
        Ok(Raw::Null)
    }

    fn visit_none<E>(self) -> Result<Raw, E> {
        Ok(Raw::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Raw, E> {
        Ok(Raw::Typed(value.to_string()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Raw, E> {
        Ok(Raw::Typed(value.to_string()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Raw, E> {
        Ok(Raw::Typed(value.to_string()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Raw, E> {
        Ok(Raw::Typed(value.to_string()))
    }

    fn visit_str<E>(self, value: &str) -> Result<Raw, E> {
        Ok(Raw::Text(value.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Raw, A::Error> {
        let items = std::iter::from_fn(|| list.next_element().transpose());
        items.collect::<Result<_, _>>().map(Raw::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Raw, A::Error> {
        let entries = std::iter::from_fn(|| map.next_entry().transpose());
        entries.collect::<Result<_, _>>().map(Raw::Map)
    }
}
