//! One pass over a request body: the model, the prompt and a few flags.

use std::{cmp::Reverse, ops::Range};

use super::{
    Api,
    form::{self, Format, Multipart},
    json::{self, Cursor, Kind},
    output_length::{LengthSignals, OutputLength},
    prompt::{Prompt, PromptBuilder},
    stream_options::StreamOptions,
};

#[derive(Debug, Default)]
pub struct Request {
    /// The API of the path or, with no path, the API that the body's fields suggest.
    pub api: Api,
    /// Empty if the body names none.
    pub model: String,
    pub stream: bool,
    pub cache_salt: Vec<u8>,
    pub max_tokens: Option<u32>,
    pub output_length: OutputLength,
    pub prompt: Prompt,
    model_span: ModelSpan,
    stream_options: StreamOptions,
}

#[derive(Debug, Default)]
enum ModelSpan {
    /// The bytes of the top-level `model` value.
    Value(Range<usize>),
    /// The object has no `model`; one can go in at this offset.
    Missing { after_brace: usize, has_members: bool },
    /// The content of a multipart form's `model` part.
    Part(Range<usize>),
    /// The form has no such part. One can go in at `at`, and `end` would follow its content.
    MissingPart { at: usize, end: String },
    /// The value in a URL-encoded form.
    Pair(Range<usize>),
    /// There is no place for a model, or the part of the body that was read does not show it.
    #[default]
    Nowhere,
}

impl Request {
    /// Parses a request body. If a key is repeated the last one counts, as it does in the engines.
    pub fn scan(api: Api, body: &[u8]) -> json::Result<Self> {
        let mut scan = Scan::new(api, body);
        Cursor::document(body, |cursor| scan.read(cursor))?;
        Ok(scan.finish())
    }

    /// Reads as much as the start of a JSON body shows.
    pub fn scan_start(api: Api, start: &[u8]) -> Self {
        let mut scan = Scan::new(api, start);
        let _ = scan.read(&mut Cursor::at_start_of(start));
        scan.finish()
    }

    /// Reads a form, or its start. `None` if the body is no form, and so may be JSON.
    pub fn scan_form(api: Api, format: &Format, body: &[u8], is_whole: bool) -> Option<Self> {
        let (model_span, model, stream) = match format {
            _ if form::opens_json(body) => return None,
            Format::Multipart { boundary } => {
                let mut form = Multipart::new(boundary);
                form.advance(body);
                let model = form.model.clone().map(|span| String::from_utf8_lossy(&body[span]));
                let span = match (form.model, form.first_part?) {
                    (Some(span), _) => ModelSpan::Part(span),
                    (None, at) if form.has_ended => {
                        ModelSpan::MissingPart { at, end: format!("\r\n--{boundary}\r\n") }
                    }
                    (None, _) => ModelSpan::Nowhere,
                };
                (span, model.unwrap_or_default().into_owned(), form.asks_for_stream)
            }
            Format::UrlEncoded if is_whole => {
                let (span, model) = form::find_pair(body)?;
                (ModelSpan::Pair(span), model, false)
            }
            _ => return None,
        };
        let api = if api == Api::Unlisted { api } else { Api::ModelOnly };
        Some(Self { api, model, stream, model_span, ..Self::default() })
    }

    /// Whether the body has a place for a model that its engine would read.
    pub fn takes_model(&self) -> bool {
        match (&self.model_span, self.api) {
            (ModelSpan::Nowhere, _) => false,
            (_, Api::Unlisted | Api::SglangGenerate) => !self.model.is_empty(),
            _ => true,
        }
    }

    /// Whether it is a stream that would carry no usage, and can be made to.
    pub fn lacks_usage(&self) -> bool {
        self.stream && self.stream_options.usage_edit.is_some()
    }

    pub fn asks_for_continuous_usage(&self) -> bool {
        self.stream_options.is_continuous
    }

    /// Makes `target` the top-level model of the `body` that was scanned. No other byte changes.
    #[cfg(any(test, feature = "internals"))]
    pub fn set_model(&self, body: &mut Vec<u8>, target: &str) {
        self.edit(body, Some(target), false);
    }

    /// Makes either change or both to the `body` that was scanned.
    pub fn edit(&self, body: &mut Vec<u8>, model: Option<&str>, asks_for_usage: bool) {
        let usage = self.stream_options.usage_edit.clone().filter(|_| asks_for_usage);
        let usage = usage.map(|(span, text)| (span, text.to_owned()));
        let mut edits = [model.and_then(|model| self.model_edit(model)), usage];
        // The later one goes first, so that the other's offsets hold.
        edits.sort_by_key(|edit| edit.as_ref().map(|(span, _)| Reverse(span.start)));
        body.reserve_exact(edits.iter().flatten().map(|(_, text)| text.len()).sum());
        for (span, text) in edits.into_iter().flatten() {
            body.splice(span, text.into_bytes());
        }
    }

    fn model_edit(&self, target: &str) -> Option<(Range<usize>, String)> {
        let value = serde_json::Value::from(target);
        Some(match &self.model_span {
            ModelSpan::Value(span) => (span.clone(), value.to_string()),
            &ModelSpan::Missing { after_brace, has_members } => {
                let comma = if has_members { "," } else { "" };
                (after_brace..after_brace, format!("\"model\":{value}{comma}"))
            }
            ModelSpan::Part(span) => (span.clone(), target.to_owned()),
            ModelSpan::MissingPart { at, end } => {
                let header = r#"Content-Disposition: form-data; name="model""#;
                (*at..*at, format!("{header}\r\n\r\n{target}{end}"))
            }
            ModelSpan::Pair(span) => (span.clone(), form::encode(target)),
            ModelSpan::Nowhere => return None,
        })
    }
}

/// A pass over a JSON body. What it has read stays good if the body then breaks off.
struct Scan {
    /// The API of the path, which the fields do not refine.
    api: Api,
    request: Request,
    signals: LengthSignals,
    prompt: PromptBuilder,
    /// SGLang's `extra_key` and `lora_path`, each of which has a cache of its own.
    namespaces: [Vec<u8>; 2],
}

impl Scan {
    fn new(api: Api, body: &[u8]) -> Self {
        Self {
            api,
            request: Request { api, stream: api == Api::Ollama, ..Request::default() },
            signals: LengthSignals::default(),
            prompt: PromptBuilder::new(if api.has_prompt() { body.len() } else { 0 }),
            namespaces: Default::default(),
        }
    }

    fn read(&mut self, cursor: &mut Cursor) -> json::Result<()> {
        if cursor.peek()? != Kind::Object {
            return cursor.skip();
        }
        let mut has_members = false;
        let (object, ()) = cursor.spanned(|cursor| {
            cursor.object(|cursor, key| {
                has_members = true;
                if self.api == Api::Unnamed {
                    self.request.api = self.request.api.refined_by(key);
                }
                let Some(section) = self.api.section_of(key) else {
                    return self.read_option(cursor, key);
                };
                let has_read = self.prompt.read(section, cursor)?;
                self.signals.has_tools |= has_read && key == b"tools";
                Ok(())
            })
        })?;
        if matches!(self.request.model_span, ModelSpan::Nowhere) {
            self.request.model_span =
                ModelSpan::Missing { after_brace: object.start + 1, has_members };
        }
        self.request.stream_options.end_request(object.end - 1);
        Ok(())
    }

    fn read_option(&mut self, cursor: &mut Cursor, key: &[u8]) -> json::Result<()> {
        let request = &mut self.request;
        let text = |cursor: &mut Cursor| Ok(cursor.string()?.unwrap_or_default().into_owned());
        match (key, self.api) {
            (b"model", _) => {
                let (span, name) = cursor.spanned(Cursor::string)?;
                request.model = String::from_utf8_lossy(&name.unwrap_or_default()).into_owned();
                request.model_span = ModelSpan::Value(span);
            }
            (b"stream", _) => request.stream = cursor.raw()? == b"true",
            (b"stream_options", _) => request.stream_options = StreamOptions::read(cursor)?,
            (b"cache_salt", _) => request.cache_salt = text(cursor)?,
            (b"max_completion_tokens" | b"max_output_tokens" | b"n_predict", _) => {
                request.max_tokens = cursor.count()?.or(request.max_tokens);
            }
            (b"max_tokens", _) => request.max_tokens = request.max_tokens.or(cursor.count()?),
            (b"extra_key", Api::SglangGenerate) => self.namespaces[0] = text(cursor)?,
            (b"lora_path", Api::SglangGenerate) => self.namespaces[1] = text(cursor)?,
            (b"sampling_params", Api::SglangGenerate) | (b"options", Api::Ollama) => {
                cursor.object(|cursor, key| match key {
                    b"max_new_tokens" | b"num_predict" => {
                        cursor.count().map(|tokens| request.max_tokens = tokens)
                    }
                    _ => cursor.skip(),
                })?;
            }
            _ => self.signals.read(cursor, key)?,
        }
        Ok(())
    }

    fn finish(self) -> Request {
        let Self { mut request, signals, prompt, namespaces, .. } = self;
        for (tag, namespace) in (0u8..).zip(namespaces).filter(|(_, name)| !name.is_empty()) {
            request.cache_salt.extend([0xFF, tag].into_iter().chain(namespace));
        }
        request.prompt = prompt.finish();
        request.output_length = signals.classify(request.api, request.max_tokens);
        request
    }
}

#[cfg(test)]
mod tests;
