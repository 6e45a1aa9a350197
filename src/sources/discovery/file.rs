//! The endpoints file of `file-discovery`.

use std::{collections::HashSet, path::PathBuf};

use anyhow::Context as _;
use tokio::sync::watch;
use tracing::{error, info};

use super::resolver::Listed;

use crate::support::{
    address::HostPort,
    text::{self, Watch},
    yaml::{Fields, Node, Report},
};

const MAX_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EndpointsFile {
    pub path: PathBuf,
    pub is_watched: bool,
}

/// The file's first list, which must be free of errors, and a watch on it if one is wanted.
pub fn open(file: &EndpointsFile) -> anyhow::Result<(Vec<Listed>, Option<Watch>)> {
    let name = file.path.display().to_string();
    let text = text::read_file(&file.path, MAX_BYTES)
        .with_context(|| format!("cannot read the endpoints file {name}"))?;
    let report = Report::default();
    let list = parse(&text, &report);
    let list = report.conclude(&name, list)?;
    Ok((list, Watch::new(&file.path, MAX_BYTES, text).filter(|_| file.is_watched)))
}

/// After a change a bad entry is skipped, and a file that cannot be read at all changes nothing.
pub async fn follow(name: String, mut watch: Watch, lists: watch::Sender<Vec<Listed>>) {
    loop {
        let report = Report::default();
        let content = watch.changed().await.inspect_err(|error| report.error(1, error));
        let list = content.ok().and_then(|text| parse(&text, &report));
        match (report.conclude(&name, Some(())), &list) {
            (Ok(()), list) => {
                info!(file = name, entries = list.as_ref().map(Vec::len), "endpoints reloaded")
            }
            (Err(errors), Some(_)) => error!("skipping bad endpoints: {errors}"),
            (Err(errors), None) => error!("keeping the last good endpoints: {errors}"),
        }
        if let Some(list) = list {
            lists.send_replace(list);
        }
    }
}

pub fn parse(text: &str, report: &Report) -> Option<Vec<Listed>> {
    let root = Node::parse(text, report)?;
    let mut document = Fields::of(&root, report).lenient();
    if !document.mentions("endpoints") {
        document.error("endpoints", "is required; write `endpoints: []` for an empty pool");
        return None;
    }
    let entries = document.children("endpoints");
    let (mut names, mut servers) = (HashSet::new(), HashSet::new());
    let read = |mut entry: Fields| {
        let listed = report.unless_faulty(|| read_entry(&mut entry))?;
        if listed.name.is_some() && !names.insert((listed.namespace.clone(), listed.name.clone())) {
            entry.error("name", "is that of an earlier endpoint");
        } else if !servers.insert(listed.server.clone()) {
            entry.error("address", "and port are those of an earlier endpoint");
        } else {
            return Some(listed);
        }
        None
    };
    let list: Vec<_> = entries.into_iter().filter_map(read).collect();
    // Only a list that is meant to be empty may empty the pool.
    Some(list).filter(|list| !list.is_empty() || !report.has_errors())
}

fn read_entry(entry: &mut Fields) -> Option<Listed> {
    let (name, namespace) = (entry.text("name"), entry.text_or("namespace", "default"));
    let (labels, host) = (entry.labels("labels"), entry.required_text("address"));
    entry.require("port");
    let port = entry.parsed("port", "a port from 1 to 65535", |text| {
        text.trim().parse::<u16>().ok().filter(|&p| p > 0)
    });
    let rank_index = entry
        .parsed("rankIndex", "a whole number from 0 to 65535", |text| text.trim().parse().ok());
    let (host, port) = (host?, port?);
    let server = HostPort::new(host.trim(), port);
    if server.is_none() {
        entry.error("address", format_args!("must be an IP address or a host name, not {host:?}"));
    }
    Some(Listed { server: server?, name, namespace, labels, rank_index })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> (Option<Vec<String>>, Vec<u64>) {
        let report = Report::default();
        let list =
            parse(text, &report).map(|list| list.iter().map(|l| l.server.to_string()).collect());
        (list, report.problems().iter().map(|problem| problem.line).collect())
    }

    #[test]
    fn takes_names_ipv6_and_numeric_ports_and_skips_bad_entries() {
        let (list, bad_lines) = read(
            "endpoints:
            - {name: a, address: 192.0.2.1, port: '8000'}
            - {name: b, address: gpu-1.example, port: 8001}
            - {name: c, address: '::1', port: 8002}
            - {name: a, address: 192.0.2.2, port: 8000}
            - {name: d, address: 192.0.2.1, port: 8000}
            - {name: e, address: 'http://x', port: 8000}
            - {name: f, address: 'x:80', port: 8000}
            - {name: g, address: x, port: 70000}
            - {name: h, address: x, port: 1, labels: [role=prefill]}",
        );
        assert_eq!(list.unwrap(), ["192.0.2.1:8000", "gpu-1.example:8001", "[::1]:8002"]);
        assert_eq!(bad_lines, [5, 6, 7, 8, 9, 10]);
    }

    #[test]
    fn only_an_explicit_list_empties_the_pool() {
        for text in ["endpoints: []", "endpoints:\n# - name: retired"] {
            assert_eq!(read(text), (Some(vec![]), vec![]));
        }
        for text in [
            "",
            "endpoint: []",
            "endpoints: 3",
            "endpoints: [",
            "- name: a",
            "endpoints: [{adress: a, port: 1}]",
        ] {
            assert_eq!(read(text).0, None, "{text}");
        }
    }

    #[test]
    fn an_entry_that_is_no_mapping_is_skipped() {
        assert_eq!(read("endpoints: ['a:1', {address: b, port: 2}]").0.unwrap(), ["b:2"]);
    }

    #[test]
    fn a_rank_may_be_given_and_must_not_be_negative() {
        let entry = |rank| format!("endpoints: [{{address: a, port: 1, rankIndex: {rank}}}]");
        assert_eq!(parse(&entry(3), &Report::default()).unwrap()[0].rank_index, Some(3));
        assert_eq!(read(&entry(-1)), (None, vec![1]));
    }

    #[test]
    fn labels_are_kept_as_they_are_written() {
        let text = "# é\nendpoints: [{address: a, port: 1, labels: {v: 1.10, on: yes, n: 010}}]";
        let labels = parse(text, &Report::default()).unwrap().remove(0).labels;
        assert_eq!(Vec::from_iter(labels.values()), ["010", "yes", "1.10"]);
    }
}
