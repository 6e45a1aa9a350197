//! Finds the samples in a dump that has been through a terminal, a chat or a ticket.

use std::collections::BTreeMap;

use super::exposition::{Sample, split_name};

/// Returns a page with one sample on each line. A sample may stand anywhere in the dump's lines,
/// since pasting joins lines and puts prompts or quote marks before them. If the dump holds several
/// scrapes, each series has its last value.
pub fn recover_samples(dump: &str) -> String {
    let mut samples = BTreeMap::new();
    for line in dump.split(['\n', '\r']).filter(|line| !is_plain_comment(line)) {
        let mut rest = line;
        let mut previous = "";
        while let Some(start) = rest.find(|c: char| c.is_ascii_alphabetic()) {
            rest = &rest[start..];
            let (word, after_word) = split_name(rest);
            let names_metric = word.contains('_') && !matches!(previous, "HELP" | "TYPE");
            // In running text only a number tells a sample from a mention of its name.
            let sample = Sample::parse(after_word).filter(|(sample, after)| {
                names_metric && (!sample.value.is_nan() || !is_prose(after_word, after))
            });
            let after = sample.map_or(after_word, |(_, after)| after);
            if let Some((sample, _)) = sample {
                samples.insert(
                    (word, Vec::from_iter(sample.labels())),
                    &rest[..rest.len() - after.len()],
                );
            }
            (previous, rest) = (word, after);
        }
    }
    samples.into_values().flat_map(|sample| [sample, "\n"]).collect()
}

/// A sample with a bad value must stay, or the rest of its family would pass for the whole.
fn is_prose(after_name: &str, after_value: &str) -> bool {
    let labels_and_value = after_name[..after_name.len() - after_value.len()].trim_start();
    !labels_and_value.starts_with('{') && labels_and_value != "NaN"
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
