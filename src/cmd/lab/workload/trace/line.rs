//! One request of a trace, and the reading of a file of them.

use std::{
    fs::File,
    io::{self, BufRead as _, BufReader},
    path::Path,
};

use anyhow::{anyhow, ensure};
use flate2::bufread::MultiGzDecoder;
use serde::{Deserialize, Deserializer, de::Error as _};
use serde_json::{error::Category, value::RawValue};
use twox_hash::XxHash3_64;

use crate::cmd::lab::workload::{MAX_TOKENS, Part, mix};
use crate::support::text;

pub const BLOCK_TOKENS: u32 = 512;
const MAX_BYTES: u64 = 512 << 20;
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
/// The limit on times. It catches microseconds since 1970, which would be read as centuries.
const LATEST_MILLISECONDS: f64 = 1e14;
/// From here on, a float no longer tells neighbouring whole numbers apart.
const INEXACT_FLOATS: f64 = (1u64 << 53) as f64;

#[derive(Debug, Default, Deserialize)]
#[serde(expecting = "an object for each request")]
pub struct Line {
    pub session_id: Option<Id>,
    /// In milliseconds.
    #[serde(default, deserialize_with = "milliseconds")]
    pub timestamp: Option<f64>,
    /// The milliseconds since the end of the session's last reply.
    #[serde(default, deserialize_with = "milliseconds")]
    pub delay: Option<f64>,
    #[serde(deserialize_with = "token_count")]
    pub input_length: u32,
    #[serde(deserialize_with = "token_count")]
    pub output_length: u32,
    pub hash_ids: Vec<Id>,
}

/// A whole number or a name. `12.0` is 12, which is how a data frame with a gap in it saves that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(pub u64);

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let text = <&RawValue>::deserialize(from)?.get();
        let whole = |text: &str| text.strip_suffix(".0").unwrap_or(text).parse::<i128>().ok();
        let exact = |number: &f64| number.fract() == 0.0 && number.abs() < INEXACT_FLOATS;
        let number = whole(text.trim_matches('"'));
        match number.or_else(|| Some(text.parse().ok().filter(exact)? as i128)) {
            Some(number) => Ok(Self(number as u64)),
            None if text.starts_with('"') => Ok(Self(XxHash3_64::oneshot(text.as_bytes()))),
            None => Err(D::Error::custom(format!("{text:.40} is no exact whole number or name"))),
        }
    }
}

/// Takes a number in quotes too, as a file that was converted from CSV has it.
fn number_of(value: &RawValue) -> Option<f64> {
    value.get().trim_matches('"').parse().ok()
}

fn token_count<'de, D: Deserializer<'de>>(from: D) -> Result<u32, D::Error> {
    let value = <&RawValue>::deserialize(from)?;
    let count = number_of(value).filter(|&number| f64::from(number as u32) == number);
    let error = || D::Error::custom(format!("{:.40} is no count of tokens", value.get()));
    Ok(count.ok_or_else(error)? as u32)
}

fn milliseconds<'de, D: Deserializer<'de>>(from: D) -> Result<Option<f64>, D::Error> {
    let Some(value) = Option::<&RawValue>::deserialize(from)? else { return Ok(None) };
    let time = number_of(value).filter(|time| (0.0..LATEST_MILLISECONDS).contains(time));
    let error = || D::Error::custom(format!("{:.40} is no time in milliseconds", value.get()));
    time.map(Some).ok_or_else(error)
}

pub fn read_text(path: &Path) -> io::Result<String> {
    let mut file = BufReader::new(File::open(path)?);
    match file.fill_buf()?.starts_with(GZIP_MAGIC) {
        true => text::read(MultiGzDecoder::new(file), MAX_BYTES),
        false => text::read(file, MAX_BYTES),
    }
}

/// Reads JSON lines, or one JSON array of the same objects.
pub fn parse_all(text: &str) -> anyhow::Result<Vec<Line>> {
    let is_array = text.trim_start().starts_with('[');
    let elements: Option<Vec<&RawValue>> = is_array
        .then(|| serde_json::from_str(text))
        .transpose()
        .map_err(|error| anyhow!("line {}: {}", error.line(), cause_of(&error, text)))?;
    let pieces = elements.map_or(vec![text], |all| all.iter().map(|one| one.get()).collect());
    let mut lines = Vec::new();
    for piece in pieces {
        let start = piece.as_ptr().addr() - text.as_ptr().addr();
        let ends_before = |offset| text[..start + offset].matches('\n').count();
        let mut objects = serde_json::Deserializer::from_str(piece).into_iter::<Line>();
        while let Some(line) = objects.next() {
            let line = line.map_err(|error| {
                anyhow!("line {}: {}", ends_before(0) + error.line(), cause_of(&error, piece))
            })?;
            let number = || ends_before(objects.byte_offset()) + 1;
            line.check().map_err(|cause| anyhow!("line {}: {cause}", number()))?;
            lines.push(line);
        }
    }
    Ok(lines)
}

/// The error without its position, which counts from the start of an array's element.
fn cause_of(error: &serde_json::Error, text: &str) -> String {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
    let found = &line[line.floor_char_boundary(error.column().saturating_sub(1))..];
    let found: String = found.chars().take(12).collect();
    match error.classify() {
        Category::Syntax => format!("{cause} at {found:?}; a trace is JSON lines or a JSON array"),
        Category::Eof => "the file ends in the middle of the JSON".into(),
        Category::Data | Category::Io => cause.into(),
    }
}

impl Line {
    fn check(&self) -> anyhow::Result<()> {
        let Self { session_id, timestamp, input_length, output_length, ref hash_ids, .. } = *self;
        ensure!(
            timestamp.is_some() || session_id.is_some(),
            "missing field `timestamp`, or `session_id` and `delay`"
        );
        ensure!(
            (1..=MAX_TOKENS).contains(&input_length) && output_length <= MAX_TOKENS,
            "input_length must be at least 1, and neither length may pass {MAX_TOKENS}"
        );
        ensure!(
            hash_ids.len() <= input_length.div_ceil(BLOCK_TOKENS) as usize,
            "{} hash_ids are too many for {input_length} tokens: each stands for {BLOCK_TOKENS}",
            hash_ids.len()
        );
        Ok(())
    }

    /// The prompt's parts. Tokens that the hashes do not cover are unique to this request.
    pub fn parts(&self, seed_of: impl Fn(Id) -> u64, own_id: u64) -> Vec<Part> {
        let mut left = self.input_length;
        let block = |&id: &Id| {
            let tokens = left.min(BLOCK_TOKENS);
            left -= tokens;
            Part { id: mix(seed_of(id), id.0), tokens }
        };
        let mut parts: Vec<_> = self.hash_ids.iter().map(block).collect();
        parts.extend((left > 0).then_some(Part { id: own_id, tokens: left }));
        parts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &str = r#"{"session_id": 7, "delay": 5, "input_length": 600, "output_length": 9, "hash_ids": [1, 2]}"#;

    #[test]
    fn lines_read_alike_however_they_were_saved() {
        let read = |text: &str| format!("{:?}", parse_all(text).unwrap());
        let floats =
            GOOD.replace("7,", "7.0,").replace("[1, 2]", "[1.0, 2e0]").replace("9,", "9.0,");
        let quoted = GOOD.replace("7,", r#""7", "timestamp": null,"#).replace('1', r#""1""#);
        let quoted = quoted.replace('5', r#""5""#).replace("600", r#""600""#);
        for text in [
            format!("\r\n{GOOD}\r\n\r\n{floats}\r\n"),
            format!(" [\n{},\n{quoted}\n]\n", GOOD.replace(", ", ",\n  ")),
        ] {
            assert_eq!(read(&text), read(&format!("{GOOD}\n{GOOD}")));
        }
    }

    #[test]
    fn a_bad_line_is_named_with_its_cause() {
        for (good, bad, expected) in [
            ("5", "-1", "-1 is no time in milliseconds"),
            ("delay\": 5", "timestamp\": 1e15", "1e15 is no time in milliseconds"),
            ("9", "7.5", "7.5 is no count of tokens"),
            ("600", "0", "input_length must be"),
            ("600", "512", "2 hash_ids are too many"),
            ("2]", "2.5]", "2.5 is no exact whole number or name"),
            ("2]", "1.2e19]", "1.2e19 is no exact whole number or name"),
            ("input_", "", "missing field `input_length`"),
            ("session_", "", "missing field `timestamp`, or `session_id`"),
            ("5", "NaN", "expected value at \"NaN,"),
        ] {
            let bad = GOOD.replace(good, bad);
            for text in [format!("{GOOD}\n\n{bad}\n"), format!("[\n{GOOD},\n{bad},\n{GOOD}]")] {
                let error = parse_all(&text).unwrap_err().to_string();
                assert!(error.starts_with(&format!("line 3: {expected}")), "{error}");
            }
        }
        let cut = parse_all(&format!("{GOOD}\n{}", &GOOD[..30])).unwrap_err();
        assert_eq!(cut.to_string(), "line 2: the file ends in the middle of the JSON");
    }
}
