//! The limits in a request's `kv_transfer_params`, which vLLM's offloading connector obeys.

use std::ops::Range;

use super::{
    json::{Cursor, Kind},
    members::with_members,
};

const KEY: &str = "kv_transfer_params";
/// Larger parameters stay as they are, since editing them would delay other streams.
const MAX_EDITED_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TransferLimits {
    /// Whether the engine may load blocks from outside its GPU. `None` leaves it to the client.
    pub may_load: Option<bool>,
    pub forbids_offload: bool,
}

/// Where a body has its parameters, or could take them.
#[derive(Debug)]
pub enum TransferParams {
    Value(Range<usize>),
    Missing { after_last_member: usize },
}

impl TransferParams {
    pub fn find(body: &[u8]) -> Option<Self> {
        let (mut value, mut end) = (None, None);
        let read = Cursor::document(body, |cursor| {
            cursor.object(|cursor, key| {
                let is_object = cursor.peek()? == Kind::Object;
                let (span, ()) = cursor.spanned(Cursor::skip)?;
                end = Some(span.end);
                if key == KEY.as_bytes() {
                    value = Some((span, is_object));
                }
                Ok(())
            })
        });
        read.ok()?;
        match value {
            None => Some(Self::Missing { after_last_member: end? }),
            // Any other value is the client's mistake, which the engine will name.
            Some((span, is_object)) => {
                let is_editable = is_object || body[span.clone()] == *b"null";
                (is_editable && span.len() <= MAX_EDITED_BYTES).then_some(Self::Value(span))
            }
        }
    }

    /// Writes the limits into the `body` that was searched, and tells by how much that grew.
    pub fn limit(self, body: &mut Vec<u8>, limits: TransferLimits) -> isize {
        let zero = &b"0"[..];
        let load = limits.may_load.map(|may| ("max_load_tokens", (!may).then_some(zero)));
        let offload = limits.forbids_offload.then_some(("max_offload_tokens", Some(zero)));
        let changes = Vec::from_iter(load.into_iter().chain(offload));
        let (span, key) = match self {
            Self::Value(span) => (span, String::new()),
            Self::Missing { after_last_member: end } => (end..end, format!(",\"{KEY}\":")),
        };
        let old = Some(&body[span.clone()]).filter(|old| old.starts_with(b"{")).unwrap_or(b"{}");
        let new = with_members(old, &changes).filter(|new| !changes.is_empty() && new != old);
        let Some(new) = new else { return 0 };
        let growth = (key.len() + new.len()) as isize - span.len() as isize;
        body.reserve_exact(growth.max(0) as usize);
        body.splice(span, key.bytes().chain(new));
        growth
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limited(body: &str, may_load: Option<bool>, forbids_offload: bool) -> Option<String> {
        let mut bytes = body.replace("KEY", KEY).into_bytes();
        let limits = TransferLimits { may_load, forbids_offload };
        let before = bytes.clone();
        let growth = TransferParams::find(&bytes)?.limit(&mut bytes, limits);
        assert_eq!(before.len() as isize + growth, bytes.len() as isize);
        (bytes != before).then(|| String::from_utf8(bytes).unwrap().replace(KEY, "KEY"))
    }

    #[test]
    fn only_the_limits_change() {
        let (bare, capped) = (r#"{"a": 1 }"#, r#"{"KEY":{"max_load_tokens":9,"b":[]}, "a":1}"#);
        for (body, may_load, forbids_offload, expected) in [
            (bare, Some(false), false, Some(r#"{"a": 1,"KEY":{"max_load_tokens":0} }"#)),
            (bare, Some(true), false, None),
            (capped, None, false, None),
            (capped, Some(true), false, Some(r#"{"KEY":{"b":[]}, "a":1}"#)),
            (capped, Some(false), false, Some(r#"{"KEY":{"b":[],"max_load_tokens":0}, "a":1}"#)),
            (r#"{"KEY":null}"#, None, true, Some(r#"{"KEY":{"max_offload_tokens":0}}"#)),
            (r#"{"KEY":"text"}"#, None, true, None),
            ("[1]", None, true, None),
        ] {
            assert_eq!(limited(body, may_load, forbids_offload).as_deref(), expected, "{body}");
        }
    }

    #[test]
    fn parameters_past_the_limit_stay_as_they_are() {
        let body = |bytes| format!(r#"{{"KEY":{{"a":"{}"}}}}"#, "a".repeat(bytes));
        assert!(limited(&body(MAX_EDITED_BYTES - 8), None, true).is_some());
        assert!(limited(&body(MAX_EDITED_BYTES), None, true).is_none());
    }
}
