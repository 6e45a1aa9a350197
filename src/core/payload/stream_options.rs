//! Finds the smallest change to a request that makes its stream carry usage.

use std::ops::Range;

use super::json::{self, Cursor, Kind};

#[derive(Debug, Default)]
pub(super) struct StreamOptions {
    is_present: bool,
    /// The bytes to replace, and their replacement. `None` if the client asks for usage itself, or
    /// has sent something that is the engine's to judge.
    pub usage_edit: Option<(Range<usize>, &'static str)>,
    /// Whether it has `continuous_usage_stats`, which vLLM heeds only once usage is asked for.
    pub is_continuous: bool,
}

impl StreamOptions {
    /// Reads the value of `stream_options`.
    pub fn read(cursor: &mut Cursor) -> json::Result<Self> {
        let mut options = Self { is_present: true, ..Self::default() };
        if cursor.peek()? != Kind::Object {
            let (span, value) = cursor.spanned(Cursor::raw)?;
            options.usage_edit = (value == b"null").then_some((span, r#"{"include_usage":true}"#));
            return Ok(options);
        }
        let (mut include_usage, mut has_members) = (None, false);
        cursor.object(|cursor, key| {
            has_members = true;
            match key {
                b"include_usage" => include_usage = Some(cursor.spanned(Cursor::raw)?),
                b"continuous_usage_stats" => options.is_continuous = cursor.raw()? == b"true",
                _ => cursor.skip()?,
            }
            Ok(())
        })?;
        let brace = cursor.offset() - 1;
        options.usage_edit = match include_usage {
            Some((span, b"false" | b"null")) => Some((span, "true")),
            Some(_) => None,
            None if has_members => Some((brace..brace, r#","include_usage":true"#)),
            None => Some((brace..brace, r#""include_usage":true"#)),
        };
        Ok(options)
    }

    /// Notes the closing brace of the request, before which missing options go.
    pub fn end_request(&mut self, brace: usize) {
        if !self.is_present {
            self.usage_edit = Some((brace..brace, r#","stream_options":{"include_usage":true}"#));
        }
    }
}
