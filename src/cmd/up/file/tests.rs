use super::*;
use crate::config::{Config, Overrides};

const SECRET: &str = "sk-0123456789abcdef";
const GOOD: &str = "\
servers:
  - http://gpu-1:8000/v1
  - '[::1]:8001'
aliases:
  fast: org/small-1.0
keys:
  - {tenant: zoë, key: sk-0123456789abcdef, priority: -3}
  - tenant: batch
    key: 00123456789012345678
";

fn problems(text: &str) -> Vec<(u64, String)> {
    let (file, report) = ServiceFile::parse(text);
    assert_eq!(file.is_none(), report.has_errors());
    report.problems().into_iter().map(|problem| (problem.line, problem.message)).collect()
}

#[test]
fn reads_a_file_with_either_line_ending() {
    for text in [GOOD.to_owned(), GOOD.replace('\n', "\r\n")] {
        let file = ServiceFile::parse(&text).0.unwrap();
        assert_eq!(
            file.to_string(),
            "server  gpu-1:8000\nserver  [::1]:8001\nalias   fast for org/small-1.0\n\
             key     of zoë, at priority -3\nkey     of batch, at priority 0\n"
        );
        let rules = file.rules();
        assert_eq!(rules.exact["fast"].targets, [("org/small-1.0".into(), 1)]);
        let keys = file.keys.unwrap();
        assert_eq!(rules.priorities[&keys[0].objective()], -3);
        assert_eq!(keys[1].secret, "00123456789012345678");
    }
}

#[test]
fn keys_that_are_all_gone_let_nobody_in() {
    let count = |rest| ServiceFile::parse(&format!("servers: [a:1]\n{rest}")).0.unwrap().keys;
    let counts =
        ["", "keys: []", "keys:\n# - {tenant: a}"].map(|rest| count(rest).map(|k| k.len()));
    assert_eq!(counts, [None, Some(0), Some(0)]);
}

#[test]
fn a_mistake_has_its_line_and_cause_but_no_key() {
    for (rest, line, cause) in [
        ("  - gpu-2", 3, "expected HOST:PORT"),
        ("  - http://a:1", 3, "on line 2 too"),
        ("server: []", 3, "did you mean \"servers\""),
        ("aliases: [a]", 3, "expected a mapping"),
        ("aliases:\n  a: b\n  b: c", 4, "not an alias"),
        ("aliases:\n  a:", 4, "one line of 1 to"),
        ("aliases:\n  a: b\n  a: c", 5, "duplicate"),
        ("keys: [KEY]", 3, "expected a mapping"),
        ("keys: KEY", 3, "must be a list"),
        ("keys:\n- KEY: ann", 4, "unknown field"),
        ("keys:\n- {tenant: ann, key:KEY}", 4, "key is required"),
        ("keys:\n- {key: KEY}", 4, "tenant is required"),
        ("keys:\n- {tenant: KEY, key: KEY}", 4, "must differ"),
        ("keys:\n- {tenant: \"a\\nb\", key: KEY}", 4, "one line"),
        ("keys:\n- {tenant: a, key: Bearer KEY}", 4, "no spaces"),
        ("keys:\n- {tenant: a, key: b, priority: KEY}", 4, "a whole number"),
        ("keys:\n- {tenant: a, key: KEY}\n- {tenant: b, key: KEY}", 5, "same as on line 4"),
        ("keys:\n- {tenant: a, key: short}", 4, "can be guessed"),
        ("keys:\n- {tenant: a, key: *KEY}", 4, "not valid YAML"),
        ("KEY: a\nKEY: b", 4, "not valid YAML"),
    ] {
        let found = problems(&format!("servers:\n  - a:1\n{}\n", rest.replace("KEY", SECRET)));
        assert!(found.iter().any(|p| p.0 == line && p.1.contains(cause)), "{rest}: {found:?}");
        assert!(found.iter().all(|p| !p.1.contains(&SECRET[..8])), "{rest}: {found:?}");
    }
}

#[test]
fn a_file_with_no_servers_is_refused() {
    for text in ["", "# nothing yet\n", "servers:\n", "servers: []", "keys: []"] {
        assert!(ServiceFile::parse(text).0.is_none(), "{text}");
    }
}

#[test]
fn only_priorities_turn_the_queue_on() {
    for (text, queues) in [(GOOD.to_owned(), true), (GOOD.replace(", priority: -3", ""), false)] {
        let (text, report) =
            (ServiceFile::parse(&text).0.unwrap().default_config(), Report::default());
        let config = Config::load(text, Overrides::default(), None, &report).unwrap();
        assert_eq!((config.policy.queueing.is_some(), report.problems()), (queues, vec![]));
    }
}

#[test]
fn is_told_from_a_config() {
    for text in [GOOD, "keys: []", "servers: [", "server: [a:1]"] {
        assert!(ServiceFile::is_meant_by(text), "{text}");
    }
    for text in [QUEUEING_CONFIG, "plugins: []", "apiVersion: ["] {
        assert!(!ServiceFile::is_meant_by(text), "{text}");
    }
}
