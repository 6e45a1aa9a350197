//! Finds the samples in a dump that has been through a terminal, a chat or a ticket.

use std::{collections::BTreeMap, sync::LazyLock};

use regex::Regex;

use super::exposition::Sample;

/// Matches a HELP or TYPE header to skip, or else a sample. A labelled sample matches whatever its
/// value; otherwise the rest of its family would pass for the whole.
const SAMPLE: &str = r#"(?x)
    (?:HELP|TYPE) \s+ \S+
    | ([A-Za-z][A-Za-z0-9:]*_[A-Za-z0-9_:]*)
      ( [\ \t]* \{ (?:"(?:\\.|[^"\\])*"|[^"}])* \} \s* \S* | \s+ (?:[-+]?(?:[0-9.][0-9.eE+-]*|(?i:inf))|NaN) (?:\s|$) )"#;

/// Returns a page with one sample on each line. A sample may stand anywhere in the dump's lines,
/// since pasting joins lines and puts prompts or quote marks before them. If the dump holds several
/// scrapes, each series has its last value.
pub fn recover_samples(dump: &str) -> String {
    static PATTERN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(SAMPLE).expect("it is a constant"));
    let lines = dump.split(['\n', '\r']).filter(|line| !is_plain_comment(line));
    let samples = lines.flat_map(|line| PATTERN.captures_iter(line)).filter_map(|found| {
        let (sample, _) = Sample::parse(found.get(2)?.as_str())?;
        Some(((found.get(1)?.as_str(), Vec::from_iter(sample.labels())), found.get(0)?.as_str()))
    });
    let latest = BTreeMap::from_iter(samples);
    latest.into_values().flat_map(|sample| [sample.trim_end(), "\n"]).collect()
}

fn is_plain_comment(line: &str) -> bool {
    line.trim_start().starts_with('#') && !line.contains("# HELP ") && !line.contains("# TYPE ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_are_found_among_prompts_and_joined_lines() {
        let dump = concat!(
            "me@gpu_1:~$ curl -s localhost:8000/metrics | grep a_b\r\n",
            "# HELP a_b 1 if a_c is up # TYPE a_b gauge a_b{m=\"x y_z 5\"} 2 a_c 3e2 a_d NaN\n",
            "# a_b 7\na_e 3\n",
            "> a_e\u{a0}4\n",
        );
        assert_eq!(recover_samples(dump), "a_b{m=\"x y_z 5\"} 2\na_c 3e2\na_d NaN\na_e\u{a0}4\n");
    }
}
