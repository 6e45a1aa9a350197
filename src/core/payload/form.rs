//! Finds the model in multipart and URL-encoded forms, and in a query.

use std::ops::Range;

use memchr::memmem;
use url::form_urlencoded;

use super::json;

/// The standard allows 70. Each chunk of an upload is searched from this far back.
const MAX_BOUNDARY_BYTES: usize = 256;

/// What a request's content type says of its body.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Format {
    /// JSON, plain text, or nothing at all. llama.cpp reads each as JSON.
    Text,
    Multipart {
        boundary: String,
    },
    /// This is also what `curl -d` calls JSON.
    UrlEncoded,
    Other,
}

impl Format {
    pub fn of_content_type(content_type: &str) -> Self {
        let kind = content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
        match &*kind {
            "multipart/form-data" => parameter(content_type, "boundary")
                .filter(|boundary| (1..=MAX_BOUNDARY_BYTES).contains(&boundary.len()))
                .map_or(Self::Other, |boundary| Self::Multipart { boundary: boundary.to_owned() }),
            "application/x-www-form-urlencoded" => Self::UrlEncoded,
            "" | "text/plain" => Self::Text,
            // A gRPC client may wait for the reply's headers before it sends anything.
            _ if kind.ends_with("json") && !kind.contains("grpc") => Self::Text,
            _ => Self::Other,
        }
    }
}

/// A parameter of a header such as `form-data; name="model"`.
fn parameter<'a>(header: &'a str, name: &str) -> Option<&'a str> {
    let mut is_quoted = false;
    let mut parts = header.split(|character| {
        is_quoted ^= character == '"';
        character == ';' && !is_quoted
    });
    parts.find_map(|part| {
        let (key, value) = part.split_once('=')?;
        key.trim().eq_ignore_ascii_case(name).then(|| value.trim().trim_matches('"'))
    })
}

pub(super) fn opens_json(body: &[u8]) -> bool {
    json::without_mark(body).trim_ascii_start().starts_with(b"{")
}

/// Walks a multipart body as it grows, and gives offsets, so that one value can be replaced.
#[derive(Debug)]
pub(super) struct Multipart {
    delimiter: memmem::Finder<'static>,
    searched: usize,
    open_part: Option<usize>,
    pub first_part: Option<usize>,
    /// The content of the last `model` field so far.
    pub model: Option<Range<usize>>,
    pub asks_for_stream: bool,
    pub has_ended: bool,
}

impl Multipart {
    pub fn new(boundary: &str) -> Self {
        Self {
            delimiter: memmem::Finder::new(&format!("--{boundary}")).into_owned(),
            searched: 0,
            open_part: None,
            first_part: None,
            model: None,
            asks_for_stream: false,
            has_ended: false,
        }
    }

    /// Reads on. `body` begins with all that earlier calls were given.
    pub fn advance(&mut self, body: &[u8]) {
        let length = self.delimiter.needle().len();
        while !self.has_ended {
            let Some(found) = self.delimiter.find(&body[self.searched..]) else {
                self.searched = self.searched.max(body.len().saturating_sub(length));
                return;
            };
            let at = self.searched + found;
            let Some(after) = body[at + length..].first_chunk::<2>() else {
                self.searched = at;
                return;
            };
            self.searched = at + length;
            let opens_line = at == 0 || body[..at].ends_with(b"\r\n");
            if !opens_line || !matches!(after, b"\r\n" | b"--") {
                continue;
            }
            self.has_ended = after == b"--";
            match self.open_part.replace(at + length + 2) {
                Some(start) => self.read_part(body, start..start.max(at - 2)),
                None => self.first_part = self.open_part.filter(|_| !self.has_ended),
            }
        }
    }

    fn read_part(&mut self, body: &[u8], part: Range<usize>) {
        let Some(head) = memmem::find(&body[part.clone()], b"\r\n\r\n") else { return };
        let content = part.start + head + 4..part.end;
        let disposition = body[part][..head].split(|&byte| byte == b'\n').find_map(|line| {
            let (name, value) = str::from_utf8(line).ok()?.split_once(':')?;
            name.eq_ignore_ascii_case("content-disposition").then_some(value)
        });
        let field = disposition.filter(|value| parameter(value, "filename").is_none());
        match field.and_then(|value| parameter(value, "name")) {
            Some("model") => self.model = Some(content),
            Some("stream") => self.asks_for_stream = body[content].eq_ignore_ascii_case(b"true"),
            _ => {}
        }
    }
}

/// Where the value of the last `model=` lies, and what it says.
pub(super) fn find_pair(pairs: &[u8]) -> Option<(Range<usize>, String)> {
    let mut end = pairs.len() + 1;
    pairs.rsplit(|&byte| byte == b'&').find_map(|pair| {
        let start = end - pair.len() - 1;
        end = start;
        let equals = memchr::memchr(b'=', pair)?;
        let (key, _) = form_urlencoded::parse(&pair[..equals]).next()?;
        let (_, value) = (key == "model").then(|| form_urlencoded::parse(pair).next())??;
        Some((start + equals + 1..start + pair.len(), value.into_owned()))
    })
}

pub(super) fn encode(value: &str) -> String {
    form_urlencoded::byte_serialize(value.as_bytes()).collect()
}

pub fn find_query_model(path: &str) -> Option<String> {
    let (_, model) = find_pair(path.split_once('?')?.1.as_bytes())?;
    (!model.is_empty()).then_some(model)
}

/// The path with another model in its query.
pub fn query_with_model(path: &str, target: &str) -> Option<String> {
    let (path, query) = path.split_once('?')?;
    let (span, _) = find_pair(query.as_bytes())?;
    Some(format!("{path}?{}{}{}", &query[..span.start], encode(target), &query[span.end..]))
}

#[cfg(test)]
mod tests;
