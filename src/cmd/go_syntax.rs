//! Rewrites a command line written for Go's flag parser so that clap reads it the same way.

use std::ffi::OsString;

use clap::Command;

/// Returns the words to parse, and a warning for each that is ignored. The command line of a
/// subcommand is left as it is.
pub fn normalise(command: &Command, words: Vec<OsString>) -> (Vec<OsString>, Vec<String>) {
    let texts: Option<Vec<_>> = words.iter().skip(1).map(|word| word.to_str()).collect();
    let is_for_serving =
        |texts: &Vec<&str>| texts.first().is_some_and(|w| w.is_empty() || w.starts_with('-'));
    let Some(texts) = texts.filter(is_for_serving) else { return (words, Vec::new()) };

    let (mut kept, mut warnings) = (vec![words[0].clone()], Vec::new());
    let mut bare_switch = None;
    let mut texts = texts.into_iter().peekable();
    while let Some(word) = texts.next() {
        let previous_switch = bare_switch.take();
        if !word.starts_with('-') {
            match (previous_switch, unquote(word)) {
                (_, "") | (Some(_), "true") => {}
                (Some(flag), value) => warnings.push(format!(
                    "{flag} {value:?} sets {flag} to true, as it does in the Go picker; write {flag}=false to turn it off"
                )),
                (None, value) => warnings.push(format!("the argument {value:?} is ignored")),
            }
            continue;
        }
        let (flag, value) =
            word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value)));
        let flag = if flag == "-v" { "--v" } else { flag };
        let long = flag.strip_prefix("--");
        let is_named = |arg: &&clap::Arg| {
            long.is_some_and(|long| {
                arg.get_long() == Some(long)
                    || arg.get_all_aliases().is_some_and(|all| all.contains(&long))
            })
        };
        let value = match command.get_arguments().find(is_named) {
            Some(switch) if switch.is_require_equals_set() => {
                bare_switch = Some(flag).filter(|_| value.is_none());
                value
            }
            Some(arg) if arg.get_num_args().is_some_and(|count| count.min_values() == 0) => {
                value.or_else(|| texts.next_if(|next| !next.starts_with('-') || *next == "-"))
            }
            Some(arg) if arg.get_action().takes_values() => value.or_else(|| texts.next()),
            _ => value,
        };
        kept.push(value.map_or(flag.into(), |value| format!("{flag}={}", unquote(value))).into());
    }
    (kept, warnings)
}

/// Some charts put quotes inside the argument, where no shell removes them.
fn unquote(text: &str) -> &str {
    text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(text)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory as _;

    use super::*;
    use crate::cmd::{Cli, inert};

    fn rewrite(words: &[&str]) -> (String, Vec<String>) {
        let words = ["usher"].iter().chain(words).map(OsString::from).collect();
        let (words, warnings) = normalise(&inert::add_to(Cli::command()), words);
        (words[1..].join(" ".as_ref()).into_string().unwrap(), warnings)
    }

    #[test]
    fn takes_what_the_charts_render() {
        let words = [
            "",
            "--lora-info-metric",
            "",
            "--zap-encoder",
            "json",
            "-v",
            "-1",
            "--cert-path=\"/a=b\"",
            "--tracing",
            "true",
        ];
        let expected = "--lora-info-metric= --zap-encoder=json --v=-1 --cert-path=/a=b --tracing";
        assert_eq!(rewrite(&words), (expected.into(), vec![]));
        assert_eq!(rewrite(&["probe", "\"a\""]).0, "probe \"a\"");
    }

    #[test]
    fn an_optional_value_is_never_the_next_flag() {
        for (next, expected) in [("--shadow", " --shadow"), ("-", "=-"), ("file", "=file")] {
            assert_eq!(rewrite(&["--decision-log", next]).0, format!("--decision-log{expected}"));
        }
    }

    #[test]
    fn a_switch_never_takes_the_next_word() {
        let (words, warnings) = rewrite(&["--secure-serving", "false", "stray"]);
        assert_eq!(words, "--secure-serving");
        assert!(warnings[0].contains("--secure-serving=false") && warnings[1].contains("stray"));
    }
}
