//! Watches a body arrive, to tell when more of it could not show its model any better.

use super::{
    Coding, Format,
    form::{Multipart, opens_json},
    json::{self, Cursor},
    separators::Separators,
};

/// Enough to tell UTF-32 from UTF-8 with a byte order mark.
const OPENING_BYTES: usize = 4;

#[derive(Debug)]
pub struct ModelSearch(State);

#[derive(Debug)]
enum State {
    Opening(Format),
    Json(JsonSearch),
    Multipart(Box<Multipart>),
    /// Only the whole body can be read and rewritten.
    NeedsAll,
    Over,
}

#[derive(Debug, Default)]
struct JsonSearch {
    separators: Separators,
    searched: usize,
    /// Where the text after the last separator begins.
    piece: usize,
    is_in_model: bool,
}

impl ModelSearch {
    pub fn new(format: Format, is_compressed: bool) -> Self {
        Self(if is_compressed { State::NeedsAll } else { State::Opening(format) })
    }

    /// Reads on in `body`, which begins with all that earlier calls were given. True once the model
    /// has passed, or it is plain that there is none.
    pub fn is_over(&mut self, body: &[u8]) -> bool {
        if let State::Opening(format) = &self.0 {
            if body.len() < OPENING_BYTES {
                return false;
            }
            self.0 = match format {
                Format::Multipart { boundary } if !opens_json(body) => {
                    State::Multipart(Box::new(Multipart::new(boundary)))
                }
                _ if Coding::of_text(body).is_some() => State::NeedsAll,
                Format::UrlEncoded if body[0].is_ascii_alphabetic() => State::NeedsAll,
                _ if opens_json(body) || json::without_mark(body).trim_ascii().is_empty() => {
                    State::Json(JsonSearch::default())
                }
                _ => State::Over,
            };
        }
        let is_over = match &mut self.0 {
            State::Json(search) => search.is_over(body),
            State::Multipart(form) => {
                form.advance(body);
                form.model.is_some() || form.has_ended
            }
            State::Opening(_) | State::NeedsAll => false,
            State::Over => true,
        };
        if is_over {
            self.0 = State::Over;
        }
        is_over
    }
}

impl JsonSearch {
    fn is_over(&mut self, body: &[u8]) -> bool {
        while let Some(found) = self.separators.find(&body[self.searched..]) {
            let at = self.searched + found;
            if self.is_in_model || matches!(body[at], b'}' | b']' | b'[') {
                return true;
            }
            if body[at] == b':' {
                let key = Cursor::document(&body[self.piece..at], Cursor::string);
                self.is_in_model = key.is_ok_and(|key| key.as_deref() == Some(b"model"));
            }
            (self.searched, self.piece) = (at + 1, at + 1);
        }
        self.searched = body.len();
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_ends_just_after_the_model_however_the_body_is_cut() {
        let form = "multipart/form-data; boundary=b";
        let part =
            |name: &str| format!("--b\r\ncontent-disposition: form-data; name={name}\r\n\r\n");
        // Each search ends at the bar.
        for (content_type, body) in [
            ("application/json", r#"{"model":"m",|"a":1}"#.to_owned()),
            ("", "\u{feff} {\"a\":{\"model\":\"x\"},\"b\":\"\\\",\\\"model\\\":\",\"mod\\u0065l\":1,|".into()),
            ("", r#"      {"a":[1,2]}|{"model":"m"}"#.into()),
            ("", "RIFF|....".into()),
            ("", "[1,2|]".into()),
            (form, format!("{}x--b\r\n\r\n{}m\r\n--b\r\n|more", part("file"), part("model"))),
            (form, format!("{}x\r\n--b--|\r\n", part("file"))),
        ] {
            let (end, body) = (body.find('|').unwrap(), body.replace('|', ""));
            for step in 1..8 {
                let mut search = ModelSearch::new(Format::of_content_type(content_type), false);
                for length in (0..body.len()).step_by(step).chain([body.len()]) {
                    let is_over = search.is_over(&body.as_bytes()[..length]);
                    assert_eq!(is_over, length >= end, "{body:?} at {length}");
                }
            }
        }
    }
}
