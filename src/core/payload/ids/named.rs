//! Finds whatever may be an id in a request: in its path, query, headers or body.

use memchr::memmem;
use percent_encoding::percent_decode;

use super::{Id, MAX_ID_BYTES, RANDOM_WORD_BYTES, is_id_byte, is_tool_call_key};
use crate::core::payload::{
    form,
    json::{self, Cursor, Kind},
};

/// The most that are taken from a body's top level, and again from everywhere else.
const MAX_IDS: usize = 256;

#[derive(Debug, Default)]
pub struct NamedIds {
    /// Those of the path, the query and the body's top level, which say what is asked for.
    outer: Vec<Id>,
    inner: Vec<Id>,
    /// Whether one stands where only a server's id can.
    pub has_reference: bool,
}

impl NamedIds {
    pub fn iter(&self) -> impl Iterator<Item = Id> {
        self.outer.iter().chain(&self.inner).copied()
    }

    pub fn is_empty(&self) -> bool {
        self.outer.is_empty() && self.inner.is_empty()
    }

    pub fn read_path(&mut self, path: &str) {
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        let is_model = path.contains("/models/");
        for segment in path.split('/').filter(|_| !is_model) {
            let segment = Vec::from_iter(percent_decode(segment.as_bytes()));
            let is_random =
                segment.len() >= RANDOM_WORD_BYTES && segment.iter().any(u8::is_ascii_digit);
            self.has_reference |= self.add(b"", &segment, true) && is_random;
        }
        self.read_pairs(query.as_bytes());
    }

    pub fn read_header(&mut self, name: &str, value: &[u8]) {
        // Gateways give these two to every request, and engines may echo them.
        let is_own = name.ends_with("request-id") || name.ends_with("fairness-id");
        if name.ends_with("-id") && !is_own {
            self.add(b"", value, false);
        }
    }

    /// Reads JSON or a form, or as much as its start shows.
    pub fn read_body(&mut self, body: &[u8]) {
        if form::opens_json(body) {
            let _ = self.read_value(&mut Cursor::at_start_of(body), b"", 0);
        } else if body.trim_ascii_start().starts_with(b"--") {
            self.read_parts(body);
        } else {
            self.read_pairs(body);
        }
    }

    fn add(&mut self, key: &[u8], value: &[u8], is_outer: bool) -> bool {
        let is_label = matches!(key, b"model" | b"type" | b"role" | b"name" | b"status");
        let Some(id) = Id::of(value).filter(|_| !is_label && !is_tool_call_key(key)) else {
            return false;
        };
        self.has_reference |=
            matches!(key, b"previous_response_id" | b"conversation") || key.ends_with(b"file_id");
        let ids = if is_outer { &mut self.outer } else { &mut self.inner };
        if ids.len() < MAX_IDS && !ids.contains(&id) {
            ids.push(id);
        }
        true
    }

    fn read_pairs(&mut self, text: &[u8]) {
        let pairs = text.split(|&byte| byte == b'&').filter(|pair| pair.len() <= 4 * MAX_ID_BYTES);
        for (key, value) in pairs.take(MAX_IDS).flat_map(url::form_urlencoded::parse) {
            self.add(key.as_bytes(), value.as_bytes(), true);
        }
    }

    fn read_parts(&mut self, form: &[u8]) {
        const HEADERS_END: &[u8] = b"\r\n\r\n";
        for at in memmem::find_iter(form, HEADERS_END) {
            let content = &form[at + HEADERS_END.len()..];
            let length = content.iter().take(MAX_ID_BYTES).take_while(|b| is_id_byte(b)).count();
            let is_model = form[..at].ends_with(br#"name="model""#);
            if content[length..].starts_with(b"\r\n--") && !is_model {
                self.add(b"", &content[..length], true);
            }
        }
    }

    fn read_value(&mut self, cursor: &mut Cursor, key: &[u8], depth: u32) -> json::Result<()> {
        match cursor.peek()? {
            // A schema's words would fill the list.
            _ if matches!(key, b"parameters" | b"input_schema" | b"schema") => cursor.skip(),
            Kind::Object => self.read_object(cursor, depth),
            Kind::Array => cursor.array(|cursor| self.read_value(cursor, key, depth + 1)),
            Kind::String => cursor.raw().map(|quoted| {
                self.add(key, &quoted[1..quoted.len() - 1], depth <= 1);
            }),
            Kind::Number | Kind::Word => cursor.skip(),
        }
    }

    /// An item of a history that brings its content is a copy, and needs nothing from its issuer.
    fn read_object(&mut self, cursor: &mut Cursor, depth: u32) -> json::Result<()> {
        let (mut own_id, mut is_copy) = (None, false);
        cursor.object(|cursor, key| {
            if depth > 1 && key == b"id" {
                own_id = cursor.string()?.filter(|id| id.len() <= MAX_ID_BYTES).map(Vec::from);
                return Ok(());
            }
            is_copy |= matches!(
                key,
                b"content"
                    | b"summary"
                    | b"arguments"
                    | b"function"
                    | b"input"
                    | b"output"
                    | b"action"
            );
            self.read_value(cursor, key, depth + 1)
        })?;
        if let Some(id) = own_id.filter(|_| !is_copy) {
            self.add(b"id", &id, false);
        }
        Ok(())
    }
}
