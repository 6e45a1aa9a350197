//! One pass over a request body: the model, the prompt and a few flags.

use std::ops::Range;

use super::{
    Api,
    json::{self, Cursor, Kind},
    output_length::{LengthSignals, OutputLength},
    prompt::{Prompt, PromptBuilder},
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
}

#[derive(Debug, Default)]
enum ModelSpan {
    /// The bytes of the top-level `model` value.
    Value(Range<usize>),
    /// The object has no `model`; one can go in at this offset.
    Missing { after_brace: usize, has_members: bool },
    /// The body is not an object.
    #[default]
    Nowhere,
}

impl Request {
    /// Parses a request body. If a key is repeated the last one counts, as it does in the engines.
    pub fn scan(api: Api, body: &[u8]) -> json::Result<Self> {
        let mut request = Self { api, ..Self::default() };
        let mut signals = LengthSignals::default();
        let mut prompt = PromptBuilder::new(body.len());
        Cursor::document(body, |cursor| {
            if cursor.peek()? != Kind::Object {
                return cursor.skip();
            }
            let mut has_members = false;
            let (object, ()) = cursor.spanned(|cursor| {
                cursor.object(|cursor, key| {
                    has_members = true;
                    if api == Api::Unnamed {
                        request.api = request.api.refined_by(key);
                    }
                    let Some(section) = api.section_of(key) else {
                        return request.read_option(cursor, key, &mut signals);
                    };
                    let has_read = prompt.read(section, cursor)?;
                    signals.has_tools |= has_read && key == b"tools";
                    Ok(())
                })
            })?;
            if matches!(request.model_span, ModelSpan::Nowhere) {
                request.model_span =
                    ModelSpan::Missing { after_brace: object.start + 1, has_members };
            }
            Ok(())
        })?;
        request.prompt = prompt.finish();
        request.output_length = signals.classify(request.api, request.max_tokens);
        Ok(request)
    }

    fn read_option(
        &mut self,
        cursor: &mut Cursor,
        key: &[u8],
        signals: &mut LengthSignals,
    ) -> json::Result<()> {
        match key {
            b"model" => {
                let (span, name) = cursor.spanned(Cursor::string)?;
                self.model = String::from_utf8_lossy(&name.unwrap_or_default()).into_owned();
                self.model_span = ModelSpan::Value(span);
            }
            b"stream" => self.stream = cursor.raw()? == b"true",
            b"cache_salt" => self.cache_salt = cursor.string()?.unwrap_or_default().into_owned(),
            b"max_completion_tokens" | b"max_output_tokens" => {
                self.max_tokens = cursor.count()?.or(self.max_tokens);
            }
            b"max_tokens" => self.max_tokens = self.max_tokens.or(cursor.count()?),
            _ => signals.read(cursor, key)?,
        }
        Ok(())
    }

    /// Makes `target` the top-level model of the `body` that was scanned. No other byte changes.
    pub fn set_model(&self, body: &mut Vec<u8>, target: &str) {
        let value = serde_json::Value::from(target);
        let (span, text) = match &self.model_span {
            ModelSpan::Value(span) => (span.clone(), value.to_string()),
            &ModelSpan::Missing { after_brace, has_members } => {
                let comma = if has_members { "," } else { "" };
                (after_brace..after_brace, format!("\"model\":{value}{comma}"))
            }
            ModelSpan::Nowhere => return,
        };
        body.splice(span, text.into_bytes());
    }
}

#[cfg(test)]
mod tests;
