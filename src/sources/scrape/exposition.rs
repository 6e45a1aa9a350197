//! A selective scanner for Prometheus text: a line whose name is not wanted costs only its name.

use std::{borrow::Cow, iter};

#[derive(Clone, Copy, Debug)]
pub struct Sample<'a> {
    /// The text between the braces.
    labels: &'a str,
    /// NaN if it is not a number.
    pub value: f64,
}

/// As much of a name as one instruction compares.
pub type NameStart = [u8; 16];

/// Yields each sample line as its name and the rest, which [`Sample::parse`] reads.
pub fn sample_lines(page: &str) -> impl Iterator<Item = (&str, &str)> {
    sample_lines_skipping(page, |_| false)
}

/// Of lines in a row whose names have one start that `is_unwanted`, yields only the first.
pub fn sample_lines_skipping(
    page: &str,
    is_unwanted: impl Fn(&NameStart) -> bool,
) -> impl Iterator<Item = (&str, &str)> {
    let (mut next, mut previous, mut unwanted) = (0, "", None::<&NameStart>);
    let ends = memchr::memchr_iter(b'\n', page.as_bytes()).chain([page.len()]);
    ends.filter_map(move |end| {
        let start = std::mem::replace(&mut next, end + 1);
        let bytes = &page.as_bytes()[start..end];
        if bytes.starts_with(b"#") || unwanted.is_some() && bytes.first_chunk() == unwanted {
            return None;
        }
        let line = page[start..end].trim_ascii_start();
        // Most lines are buckets, which repeat a name. Comparing is far quicker than scanning.
        let (name, rest) = match line.strip_prefix(previous) {
            Some(rest) if rest.starts_with('{') => (previous, rest),
            _ => split_name(line),
        };
        previous = name;
        unwanted = name.as_bytes().first_chunk().filter(|start| is_unwanted(start));
        (!name.is_empty()).then_some((name, rest))
    })
}

pub fn split_name(text: &str) -> (&str, &str) {
    let end = text.bytes().position(|byte| !IS_IN_NAME[usize::from(byte)]);
    text.split_at(end.unwrap_or(text.len()))
}

/// A table mispredicts no branch.
const IS_IN_NAME: [bool; 256] = {
    let (mut table, mut byte) = ([false; 256], 0u8);
    while byte < 128 {
        table[byte as usize] = byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b':');
        byte += 1;
    }
    table
};

impl<'a> Sample<'a> {
    /// Reads what follows a name, and also returns what follows the value.
    pub fn parse(text: &'a str) -> Option<(Self, &'a str)> {
        let (labels, rest) = match text.trim_ascii_start().strip_prefix('{') {
            Some(inside) => {
                let mut rest = inside;
                while take_label(&mut rest).is_some() {}
                let after = rest.trim_start_matches([',', ' ']).strip_prefix('}')?;
                (&inside[..inside.len() - rest.len()], after)
            }
            None => ("", text.strip_prefix(char::is_whitespace)?),
        };
        let rest = rest.trim_start();
        let (value, rest) = rest.split_at(rest.find(char::is_whitespace).unwrap_or(rest.len()));
        Some((Self { labels, value: value.parse().unwrap_or(f64::NAN) }, rest))
    }

    /// Each label, with its value still escaped.
    pub fn labels(&self) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
        let mut rest = self.labels;
        iter::from_fn(move || take_label(&mut rest))
    }

    /// An absent label is empty, as in Prometheus.
    pub fn label(&self, wanted: &str) -> Cow<'a, str> {
        let value = self.labels().find(|(name, _)| *name == wanted).map_or("", |(_, value)| value);
        if !value.contains('\\') {
            return value.into();
        }
        let mut chars = value.chars();
        let unescaped = iter::from_fn(|| match chars.next()? {
            '\\' => chars.next().map(|escaped| if escaped == 'n' { '\n' } else { escaped }),
            plain => Some(plain),
        });
        unescaped.collect()
    }
}

fn take_label<'a>(text: &mut &'a str) -> Option<(&'a str, &'a str)> {
    let (name, rest) = split_name(text.trim_start_matches([',', ' ']));
    let quoted = rest.trim_ascii_start().strip_prefix('=')?.trim_ascii_start().strip_prefix('"')?;
    let mut is_escaped = false;
    let length = quoted.bytes().position(|byte| {
        let is_end = byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        is_end
    })?;
    *text = &quoted[length + 1..];
    Some((name, &quoted[..length]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn only_sample(page: &str) -> Option<(&str, Sample<'_>)> {
        let (name, rest) = sample_lines(page).next()?;
        Some((name, Sample::parse(rest)?.0))
    }

    #[test]
    fn label_values_may_hold_anything() {
        let page = r#"a:b{x="1,2} 3",y = "q\"\\",z="\n",} 4.5e1 1700000000 # {id="1"} 9"#;
        let (name, sample) = only_sample(page).unwrap();
        assert_eq!((name, sample.value), ("a:b", 45.0));
        let values = ["x", "y", "z", "absent"].map(|name| sample.label(name));
        assert_eq!(values, ["1,2} 3", "q\"\\", "\n", ""]);
    }

    #[test]
    fn a_name_may_repeat_extend_or_shorten_the_one_before() {
        let page = "ab 1\nab{} 2\nab_c 3\na 4\naé 5\n# a\nb 6";
        let names = Vec::from_iter(sample_lines(page).map(|(name, _)| name));
        assert_eq!(names, ["ab", "ab", "ab_c", "a", "a", "b"]);
    }

    #[test]
    fn only_the_repeats_of_an_unwanted_start_are_skipped() {
        let page = "sixteen_letters_a 1\n# TYPE\nsixteen_letters_b 2\nsixteen_letters 3\n\
                    sixteen_letters_c 4\nanother_sixteen_a 5\nanother_sixteen_b 6";
        let lines = sample_lines_skipping(page, |start| start == b"sixteen_letters_");
        assert_eq!(String::from_iter(lines.map(|(_, rest)| rest)), " 1 3 4 5 6");
    }

    #[test]
    fn comments_and_broken_lines_give_no_value() {
        assert_eq!(only_sample("# HELP a 1\r\n\r\n  a\t2\r\n").unwrap().1.value, 2.0);
        assert!(only_sample("a{x=\"cut").is_none() && only_sample("a-b 1").is_none());
        assert!(only_sample("a 1,5").unwrap().1.value.is_nan());
    }
}
