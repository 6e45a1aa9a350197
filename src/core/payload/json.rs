//! A validating JSON cursor that reads a document once and builds no tree.
//!
//! Each reader consumes exactly one value. It skips a value of an unexpected type, because the
//! engine, not the picker, decides whether a request makes sense.

mod runs;

use std::{borrow::Cow, fmt, ops::Range};

use runs::{UNESCAPED, take_plain, take_simply_escaped};

/// Bounds recursion. Tool schemas, the deepest thing that clients send, nest a few dozen levels.
const MAX_DEPTH: u32 = 256;

pub type Result<T> = std::result::Result<T, SyntaxError>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SyntaxError {
    problem: &'static str,
    offset: usize,
}

impl SyntaxError {
    /// Says what is wrong and where, given the document that was read.
    pub fn locate(self, document: &[u8]) -> impl fmt::Display {
        let before = &document[..self.offset.min(document.len())];
        let line = memchr::memchr_iter(b'\n', before).count() + 1;
        let line_start = memchr::memrchr(b'\n', before).map_or(0, |at| at + 1);
        let is_char_start = |byte: &&u8| **byte & 0xC0 != 0x80;
        let column = before[line_start..].iter().filter(is_char_start).count() + 1;
        let Self { problem, offset } = self;
        format!("{problem} at line {line} column {column} (byte {offset})")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Object,
    Array,
    String,
    Number,
    /// `true`, `false` or `null`.
    Word,
}

#[derive(Debug)]
pub struct Cursor<'a> {
    bytes: &'a [u8],
    at: usize,
    depth: u32,
}

impl<'a> Cursor<'a> {
    /// Runs `read` on the one value that `bytes` must hold.
    pub fn document<T>(bytes: &'a [u8], read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        check_utf8(bytes)?;
        let mut cursor = Self::at_start_of(bytes);
        let value = read(&mut cursor)?;
        match cursor.next_byte() {
            Some(_) => Err(cursor.error("unexpected text after the JSON value")),
            None => Ok(value),
        }
    }

    /// A cursor on text that may be cut short anywhere, so its encoding is not checked.
    pub fn at_start_of(bytes: &'a [u8]) -> Self {
        Self { bytes, at: bytes.len() - without_mark(bytes).len(), depth: 0 }
    }

    pub fn offset(&self) -> usize {
        self.at
    }

    pub fn peek(&mut self) -> Result<Kind> {
        match self.next_byte() {
            Some(b'{') => Ok(Kind::Object),
            Some(b'[') => Ok(Kind::Array),
            Some(b'"') => Ok(Kind::String),
            Some(b'-' | b'0'..=b'9' | b'N' | b'I') => Ok(Kind::Number),
            Some(b't' | b'f' | b'n') => Ok(Kind::Word),
            _ => Err(self.error("expected a value")),
        }
    }

    /// Calls `member` with each decoded key; it must consume the value.
    pub fn object(&mut self, mut member: impl FnMut(&mut Self, &[u8]) -> Result<()>) -> Result<()> {
        if self.peek()? != Kind::Object {
            return self.skip();
        }
        self.sequence(b'}', "expected ',' or '}'", |cursor| {
            if cursor.next_byte() != Some(b'"') {
                return Err(cursor.error("expected a key in double quotes"));
            }
            let key = cursor.decode_string()?;
            if !cursor.eat(b':') {
                return Err(cursor.error("expected ':'"));
            }
            member(cursor, &key)
        })
    }

    /// Calls `element` for each element of an array; it must consume the value.
    pub fn array(&mut self, element: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        if self.peek()? != Kind::Array {
            return self.skip();
        }
        self.sequence(b']', "expected ',' or ']'", element)
    }

    pub fn string(&mut self) -> Result<Option<Cow<'a, [u8]>>> {
        if self.peek()? != Kind::String {
            return self.skip().map(|()| None);
        }
        self.decode_string().map(Some)
    }

    /// Appends a string's decoded text to `out`.
    pub fn string_into(&mut self, out: &mut Vec<u8>) -> Result<()> {
        if self.peek()? != Kind::String {
            return self.skip();
        }
        self.walk_string(Some(out))
    }

    /// A whole number that is not negative, even if it is written as `12.0`.
    pub fn count(&mut self) -> Result<Option<u32>> {
        let number = std::str::from_utf8(self.raw()?).ok().and_then(|text| text.parse().ok());
        let is_count = |number: &f64| (0.0..=f64::from(u32::MAX)).contains(number);
        Ok(number.filter(is_count).map(|number| number as u32))
    }

    /// The value as it is written.
    pub fn raw(&mut self) -> Result<&'a [u8]> {
        let (span, ()) = self.spanned(Self::skip)?;
        Ok(&self.bytes[span])
    }

    /// Runs `read`, and also tells where in the document its value lies.
    pub fn spanned<T>(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(Range<usize>, T)> {
        self.peek()?;
        let start = self.at;
        let value = read(self)?;
        Ok((start..self.at, value))
    }

    pub fn skip(&mut self) -> Result<()> {
        match self.peek()? {
            Kind::Object => self.object(|cursor, _| cursor.skip()),
            Kind::Array => self.array(Self::skip),
            Kind::String => self.walk_string(None),
            Kind::Number => self.skip_number(),
            Kind::Word => self.skip_word(["true", "false", "null"]),
        }
    }

    fn sequence(
        &mut self,
        close: u8,
        problem: &'static str,
        mut item: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if self.depth == MAX_DEPTH {
            return Err(self.error("more than 256 levels of nesting"));
        }
        self.depth += 1;
        self.at += 1;
        if !self.eat(close) {
            item(self)?;
            while !self.eat(close) {
                if !self.eat(b',') {
                    return Err(self.error(problem));
                }
                item(self)?;
            }
        }
        self.depth -= 1;
        Ok(())
    }

    fn decode_string(&mut self) -> Result<Cow<'a, [u8]>> {
        let rest = &self.bytes[self.at + 1..];
        let plain = rest.len() - take_plain(rest, None).len();
        if rest.get(plain) == Some(&b'"') {
            self.at += plain + 2;
            return Ok(Cow::Borrowed(&rest[..plain]));
        }
        let mut decoded = Vec::new();
        self.walk_string(Some(&mut decoded))?;
        Ok(Cow::Owned(decoded))
    }

    /// Passes over a string, and appends its decoded text to `out` if there is one.
    #[inline(always)]
    fn walk_string(&mut self, mut out: Option<&mut Vec<u8>>) -> Result<()> {
        let mut rest = &self.bytes[self.at + 1..];
        loop {
            rest = take_plain(rest, out.as_deref_mut());
            if let [b'\\', escaped, after @ ..] = rest
                && let unescaped @ 1.. = UNESCAPED[usize::from(*escaped)]
            {
                rest = after;
                if let Some(out) = &mut out {
                    out.push(unescaped);
                    rest = take_simply_escaped(rest, out);
                }
                continue;
            }
            self.at = self.bytes.len() - rest.len();
            match rest {
                [b'"', ..] => {
                    self.at += 1;
                    return Ok(());
                }
                [b'\\', b'u', ..] => {
                    let character = self.unicode_escape()?;
                    if let Some(out) = &mut out {
                        out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
                    }
                    rest = &self.bytes[self.at..];
                }
                [b'\\', ..] => return Err(self.error("invalid escape in a string")),
                _ => return Err(self.error("unescaped control character in a string")),
            }
        }
    }

    /// Decodes a `\u` escape. Half a surrogate pair is valid JSON, which comes from cut strings.
    fn unicode_escape(&mut self) -> Result<char> {
        let first = self.code_unit().ok_or_else(|| self.error("invalid \\u escape"))?;
        self.at += 6;
        let mut code = first;
        if let (0xD800..=0xDBFF, Some(second @ 0xDC00..=0xDFFF)) = (first, self.code_unit()) {
            self.at += 6;
            code = 0x10000 + ((first - 0xD800) << 10) + (second - 0xDC00);
        }
        Ok(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER))
    }

    fn code_unit(&self) -> Option<u32> {
        let digits = self.bytes[self.at..].strip_prefix(b"\\u")?.get(..4)?;
        digits.iter().try_fold(0, |code, &digit| Some(code << 4 | char::from(digit).to_digit(16)?))
    }

    fn skip_number(&mut self) -> Result<()> {
        let start = self.at;
        self.take_one_of(b"-");
        if matches!(self.bytes.get(self.at), Some(b'N' | b'I')) {
            self.at = start;
            // Python writes these, and reads them.
            return self.skip_word(["NaN", "Infinity", "-Infinity"]);
        }
        if !self.take_one_of(b"0") {
            self.skip_digits()?;
        }
        if self.take_one_of(b".") {
            self.skip_digits()?;
        }
        if self.take_one_of(b"eE") {
            self.take_one_of(b"+-");
            self.skip_digits()?;
        }
        Ok(())
    }

    fn skip_digits(&mut self) -> Result<()> {
        let digits = self.bytes[self.at..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.at += digits;
        if digits == 0 { Err(self.error("expected a digit")) } else { Ok(()) }
    }

    fn skip_word(&mut self, words: [&str; 3]) -> Result<()> {
        let rest = &self.bytes[self.at..];
        let word = words.iter().find(|word| rest.starts_with(word.as_bytes()));
        self.at += word.ok_or_else(|| self.error("expected a value"))?.len();
        Ok(())
    }

    fn take_one_of(&mut self, choices: &[u8]) -> bool {
        let found = self.bytes.get(self.at).is_some_and(|byte| choices.contains(byte));
        self.at += usize::from(found);
        found
    }

    fn eat(&mut self, byte: u8) -> bool {
        let found = self.next_byte() == Some(byte);
        self.at += usize::from(found);
        found
    }

    /// Skips white space, and returns the next byte without consuming it.
    fn next_byte(&mut self) -> Option<u8> {
        loop {
            match *self.bytes.get(self.at)? {
                b' ' | b'\n' | b'\r' | b'\t' => self.at += 1,
                byte => return Some(byte),
            }
        }
    }

    #[cold]
    fn error(&self, problem: &'static str) -> SyntaxError {
        let at_end = self.at >= self.bytes.len();
        let problem = if at_end { "unexpected end of input" } else { problem };
        SyntaxError { problem, offset: self.at }
    }
}

/// The engines accept a byte order mark, which `curl -d @file` passes on.
pub fn without_mark(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

/// Like Python, this lets half of a surrogate pair pass.
fn check_utf8(bytes: &[u8]) -> Result<()> {
    let mut rest = bytes;
    while let Err(error) = std::str::from_utf8(rest) {
        rest = match &rest[error.valid_up_to()..] {
            [0xED, 0xA0..=0xBF, 0x80..=0xBF, after @ ..] => after,
            bad => {
                let offset = bytes.len() - bad.len();
                return Err(SyntaxError { problem: "invalid UTF-8", offset });
            }
        };
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seeded;
    use proptest::prelude::*;

    fn complaint(text: &[u8]) -> String {
        Cursor::document(text, Cursor::skip).unwrap_err().locate(text).to_string()
    }

    fn decoded(text: &str) -> String {
        let bytes = Cursor::document(text.as_bytes(), Cursor::string).unwrap().unwrap();
        String::from_utf8(bytes.into_owned()).unwrap()
    }

    #[test]
    fn errors_say_where() {
        let cases: [(&[u8], _); 5] = [
            (b"{\"a\": 1,\n \"b\" 2}", "expected ':' at line 2 column 6 (byte 14)"),
            (b"{\"a\": \"cut", "unexpected end of input at line 1 column 11 (byte 10)"),
            ("[\"é\",]".as_bytes(), "expected a value at line 1 column 6 (byte 6)"),
            (b"\"\xff\"", "invalid UTF-8 at line 1 column 2 (byte 1)"),
            (b"{} {}", "unexpected text after the JSON value at line 1 column 4 (byte 3)"),
        ];
        for (text, expected) in cases {
            assert_eq!(complaint(text), expected);
        }
    }

    #[test]
    fn nesting_is_bounded() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(Cursor::document(nested(256).as_bytes(), Cursor::skip).is_ok());
        assert!(complaint(nested(1_000_000).as_bytes()).starts_with("more than 256 levels"));
    }

    #[test]
    fn surrogates_decode_in_pairs_and_alone() {
        assert_eq!(decoded(r#""\ud83d\ude00 \ud83d\u0041\ude00""#), "😀 \u{fffd}A\u{fffd}");
    }

    #[test]
    fn a_byte_order_mark_is_skipped() {
        assert_eq!(decoded("\u{feff}\"a\""), "a");
    }

    #[test]
    fn what_only_python_reads_is_accepted() {
        let text = b"[NaN, Infinity, -Infinity, \"\xED\xA0\xBD\"]";
        assert_eq!(Cursor::document(text, Cursor::skip), Ok(()));
        for text in ["-NaN", "Nan", "Inf", "-I"] {
            assert!(complaint(text.as_bytes()).starts_with("expected a value"), "{text}");
        }
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn accepts_what_serde_json_accepts(text in concat!(
            r#"(\[|\]|\{|\}|,|:| |\n|"a":|"b"|"|\\|\\u00e9|\\n|-|0|12|\.|e|E\+|true|nul|null)"#,
            "{0,7}",
        )) {
            let theirs = serde_json::from_str::<serde::de::IgnoredAny>(&text);
            let ours = Cursor::document(text.as_bytes(), Cursor::skip);
            prop_assert_eq!(ours.is_ok(), theirs.is_ok());
        }

        #[test]
        fn decodes_what_serde_json_encodes(text in r#"(.|[\x00-\x20"\\/]){0,200}"#) {
            prop_assert_eq!(decoded(&serde_json::to_string(&text).unwrap()), text);
        }

        #[test]
        fn reads_long_strings_as_serde_json_does(
            text in r#""(a{0,70}|é|\\[n"\\/]|\\\\|\\u00e9){0,40}(|\\x|\t|")b{0,150}""#,
        ) {
            let ours = Cursor::document(text.as_bytes(), Cursor::string).ok().flatten();
            let theirs = serde_json::from_str::<String>(&text).ok();
            prop_assert_eq!(ours.as_deref(), theirs.as_deref().map(str::as_bytes));
        }
    }
}
