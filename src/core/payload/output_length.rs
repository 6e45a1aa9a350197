//! Guesses the length of a reply from its request's options, by the rules of `outlen-bucket`.

use super::{
    Api,
    json::{self, Cursor, Kind},
};

const LONG_THINKING_BUDGET: u32 = 4000;
/// An output limit below this makes a reply short. One below `LONG_FROM` rules out a long reply.
const SHORT_BELOW: u32 = 500;
const LONG_FROM: u32 = 2000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OutputLength {
    #[default]
    Unknown,
    Short,
    Long,
}

impl OutputLength {
    pub fn tokens(self) -> u64 {
        match self {
            Self::Short => 100,
            Self::Unknown => 1000,
            Self::Long => 4096,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct LengthSignals {
    pub has_tools: bool,
    /// Whether `tool_choice` forces a call or forbids one.
    calls_tool: Option<bool>,
    continues_message: bool,
    /// Chat templates spell this option and the next in two ways each. The first spelling wins.
    thinks: [Option<bool>; 2],
    thinking_budget: [Option<u32>; 2],
    has_reasoning_effort: Option<bool>,
}

impl LengthSignals {
    /// Consumes the value of the top-level field `key`, whatever that is.
    pub fn read(&mut self, cursor: &mut Cursor, key: &[u8]) -> json::Result<()> {
        match key {
            b"tool_choice" if cursor.peek()? == Kind::Object => {
                self.calls_tool = Some(true);
                cursor.skip()?;
            }
            b"tool_choice" => self.calls_tool = either(cursor, b"required", b"none")?,
            b"continue_final_message" => self.continues_message = cursor.raw()? == b"true",
            b"chat_template_kwargs" => {
                cursor.object(|cursor, key| self.read_template_option(cursor, key))?;
            }
            b"reasoning" => cursor.object(|cursor, key| {
                if let (b"effort", Some(effort)) = (key, cursor.string()?) {
                    self.has_reasoning_effort = (!effort.is_empty()).then(|| *effort != *b"none");
                }
                Ok(())
            })?,
            _ => cursor.skip()?,
        }
        Ok(())
    }

    fn read_template_option(&mut self, cursor: &mut Cursor, key: &[u8]) -> json::Result<()> {
        match key {
            b"enable_thinking" => {
                self.thinks[0] = match &*unquoted(cursor)?.to_ascii_lowercase() {
                    "true" | "t" => Some(true),
                    "false" | "f" => Some(false),
                    number => number.parse().ok().map(|number: f64| number != 0.0),
                };
            }
            b"thinking" => cursor.object(|cursor, key| {
                let is_enabled = either(cursor, b"enabled", b"disabled")?;
                self.thinks[1] = if key == b"type" { is_enabled } else { self.thinks[1] };
                Ok(())
            })?,
            b"thinking_budget" => self.thinking_budget[0] = unquoted(cursor)?.parse().ok(),
            b"reasoning_budget" => self.thinking_budget[1] = unquoted(cursor)?.parse().ok(),
            _ => cursor.skip()?,
        }
        Ok(())
    }

    pub fn classify(&self, api: Api, max_tokens: Option<u32>) -> OutputLength {
        let is_chat = api == Api::Chat;
        let has_long_budget =
            self.thinking_budget[0].or(self.thinking_budget[1]) > Some(LONG_THINKING_BUDGET);
        let thinks = match api {
            Api::Chat => self.thinks[0].or(self.thinks[1]).unwrap_or(has_long_budget),
            Api::Responses => self.has_reasoning_effort == Some(true),
            _ => false,
        };
        let has_tools = self.has_tools && (is_chat || api == Api::Responses);
        let is_brief = self.calls_tool.unwrap_or(has_tools) || is_chat && self.continues_message;
        match max_tokens.filter(|&limit| limit > 0).unwrap_or(u32::MAX) {
            ..SHORT_BELOW => OutputLength::Short,
            LONG_FROM.. if thinks => OutputLength::Long,
            _ if is_brief && !thinks => OutputLength::Short,
            _ => OutputLength::Unknown,
        }
    }
}

/// Reads a string as true for `yes`, false for `no`, and otherwise `None`.
fn either(cursor: &mut Cursor, yes: &[u8], no: &[u8]) -> json::Result<Option<bool>> {
    let text = cursor.string()?.unwrap_or_default();
    Ok((*text == *yes || *text == *no).then(|| *text == *yes))
}

/// A number or a word, which clients also write as a string.
fn unquoted<'a>(cursor: &mut Cursor<'a>) -> json::Result<&'a str> {
    let is_scalar = !matches!(cursor.peek()?, Kind::Object | Kind::Array);
    let text = str::from_utf8(cursor.raw()?).ok().filter(|_| is_scalar);
    Ok(text.unwrap_or_default().trim_matches('"'))
}

#[cfg(test)]
mod tests {
    use super::{OutputLength::*, *};
    use crate::core::payload::Request;

    #[test]
    fn thinking_is_long_a_tool_call_is_short_and_a_limit_has_the_last_word() {
        let thinking = r#""chat_template_kwargs":{"enable_thinking":"true"}"#;
        let unused_budget =
            r#""chat_template_kwargs":{"thinking_budget":9000,"enable_thinking":0}"#;
        for (api, fields, expected) in [
            (Api::Chat, r#""tools":[]"#, Unknown),
            (Api::Chat, r#""tools":[{}]"#, Short),
            (Api::Chat, r#""tools":[{}],"tool_choice":"none""#, Unknown),
            (Api::Messages, r#""tools":[{}]"#, Unknown),
            (Api::Messages, r#""tool_choice":{"type":"any"}"#, Short),
            (Api::Chat, r#""continue_final_message":true"#, Short),
            (Api::Completions, r#""max_tokens":499"#, Short),
            (Api::Chat, &format!(r#"{thinking},"tools":[{{}}]"#), Long),
            (Api::Chat, &format!(r#"{thinking},"tools":[{{}}],"max_tokens":1999"#), Unknown),
            (Api::Chat, &format!(r#"{thinking},"max_tokens":0"#), Long),
            (Api::Chat, r#""chat_template_kwargs":{"thinking":{"type":"enabled"}}"#, Long),
            (Api::Chat, r#""chat_template_kwargs":{"reasoning_budget":4001}"#, Long),
            (Api::Chat, unused_budget, Unknown),
            (Api::Responses, r#""reasoning":{"effort":"low"}"#, Long),
            (Api::Responses, r#""reasoning":{"effort":"none"},"tools":[{}]"#, Short),
        ] {
            let request = Request::scan(api, format!("{{{fields}}}").as_bytes());
            assert_eq!(request.unwrap().output_length, expected, "{fields}");
        }
    }
}
