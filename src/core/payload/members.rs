//! Reads and replaces the members of a JSON object, whose other values keep their bytes.

use super::json::{Cursor, Kind};

/// A member's key, and its new value as JSON. `None` removes it.
pub type Change<'a> = (&'a str, Option<&'a [u8]>);

/// The last value of each key, as it is written. All are `None` unless `object` is one.
pub fn values_of<'a, const N: usize>(object: &'a [u8], keys: [&str; N]) -> [Option<&'a [u8]>; N] {
    let mut values = [None; N];
    let read = Cursor::document(object, |cursor| {
        cursor.object(|cursor, key| {
            let value = cursor.raw()?;
            let wanted = keys.iter().position(|wanted| wanted.as_bytes() == key);
            wanted.into_iter().for_each(|at| values[at] = Some(value));
            Ok(())
        })
    });
    if read.is_ok() { values } else { [None; N] }
}

/// A copy of `object` in which the changed members come last. `None` unless it is an object.
pub fn with_members(object: &[u8], changes: &[Change]) -> Option<Vec<u8>> {
    let added = changes.iter().map(|(key, value)| key.len() + value.map_or(0, <[u8]>::len) + 4);
    let mut copy = Vec::with_capacity(object.len() + added.sum::<usize>());
    let mut from = memchr::memchr(b'{', object)? + 1;
    copy.push(b'{');
    let mut append = |parts: &[&[u8]]| {
        copy.extend((copy.len() > 1).then_some(b','));
        parts.iter().for_each(|part| copy.extend_from_slice(part));
    };
    let is_object = Cursor::document(object, |cursor| {
        let is_object = cursor.peek()? == Kind::Object;
        cursor.object(|cursor, key| {
            let (value, ()) = cursor.spanned(Cursor::skip)?;
            let member = object[from..value.end].trim_ascii_start();
            if changes.iter().all(|(changed, _)| changed.as_bytes() != key) {
                append(&[member.strip_prefix(b",").unwrap_or(member)]);
            }
            from = value.end;
            Ok(())
        })?;
        Ok(is_object)
    });
    for (key, value) in changes {
        value.iter().for_each(|value| append(&[b"\"", key.as_bytes(), b"\":", value]));
    }
    copy.push(b'}');
    is_object.ok()?.then_some(copy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_copy_of_a_changed_member_goes_and_the_others_keep_their_bytes() {
        let changes = [("a", Some(&b"0"[..])), ("b", None)];
        for (object, expected) in [
            ("\u{feff} { } ", Some(r#"{"a":0}"#)),
            (r#"{"b":1 ,"c": {"b" :1.0},"\u0061":2,"b":3}"#, Some(r#"{"c": {"b" :1.0},"a":0}"#)),
            (r#"[{"a":1}]"#, None),
            (r#"{"a":1"#, None),
        ] {
            let changed = with_members(object.as_bytes(), &changes);
            assert_eq!(changed.as_deref(), expected.map(str::as_bytes), "{object}");
        }
    }
}
