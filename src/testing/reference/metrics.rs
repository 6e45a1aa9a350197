//! `docs/reference/metrics.md`, from what `/metrics` shows in each of several set-ups.

mod setups;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use clap::ValueEnum as _;
use regex::Regex;

use super::{check_page, in_checkout, quoted, table};
use crate::admin::Generation;
use setups::SETUPS;

const INTRODUCTION: &str = "A family is on `/metrics` once it has a series, which for most \
    histograms is after their first observation. The `usher_` names are usher's own, and the \
    `llm_d_epp_` names are those of Router v1.0.0. [A page of notes](metric-notes.md) \
    explains the labels' values, and how their number is bounded.";
const OLDER_NAMES: &str = "Earlier releases of the Go picker used these names. They are views of \
    the same counters, and are shown unless `--metrics-generations` leaves out their generations.";

struct Family {
    kind: String,
    labels: BTreeSet<String>,
    help: String,
}

/// A family, with the first set-up that has it.
struct Listed {
    family: Family,
    setup: &'static str,
    generations: BTreeSet<String>,
}

#[test]
fn the_reference_page_has_every_metric() {
    let all = survey();
    let unseen = unseen_help_texts(&in_checkout("src"), &all);
    assert!(
        unseen.is_empty(),
        "no set-up shows the families with these help texts: {unseen:#?}\n\
         Give each a series in src/testing/reference/metrics/setups.rs"
    );

    let cells = |name: &str, Family { kind, labels, help }: &Family| {
        [format!("`{name}`"), kind.clone(), quoted(labels), help.clone()]
    };
    let (current, older): (Vec<_>, Vec<_>) =
        all.iter().partition(|(_, listed)| listed.generations.contains("llm_d_epp"));
    let mut blocks = vec![INTRODUCTION.to_owned()];
    for setups in SETUPS.chunk_by(|a, b| a.heading == b.heading) {
        let heading = setups[0].heading;
        let own = current.iter().filter(|(_, listed)| listed.setup == heading);
        let rows = own.map(|(name, listed)| cells(name, &listed.family));
        let conditions = Vec::from_iter(setups.iter().map(|setup| setup.condition));
        blocks.extend([format!("## {heading}"), conditions.join(" ")]);
        blocks.push(table(["Name", "Type", "Labels", "Help"], rows));
    }
    let rows = older.iter().map(|(name, Listed { family, setup, generations })| {
        let [name, kind, labels, help] = cells(name, family);
        [name, kind, labels, help, quoted(generations), setup.to_string()]
    });
    blocks.extend(["## Older names".into(), OLDER_NAMES.into()]);
    blocks.push(table(["Name", "Type", "Labels", "Help", "Generations", "Shown"], rows));
    check_page("metrics", "Metric families", "the code that writes `/metrics`", &blocks);
}

fn survey() -> BTreeMap<String, Listed> {
    let mut all = BTreeMap::new();
    for setup in SETUPS {
        let (router, mut view, now) = setup.run();
        for generation in Generation::value_variants() {
            view.generations = vec![*generation];
            for (name, family) in families_in(&view.render(&router, now)) {
                let (labels, generations) = (family.labels.clone(), BTreeSet::new());
                let first = Listed { family, setup: setup.heading, generations };
                let listed = all.entry(name).or_insert(first);
                listed.family.labels.extend(labels);
                listed
                    .generations
                    .insert(generation.to_possible_value().unwrap().get_name().into());
            }
        }
    }
    all
}

fn families_in(page: &str) -> Vec<(String, Family)> {
    let label = Regex::new(r#"[{,](\w+)=""#).unwrap();
    let read = |text: &str| {
        let mut lines = text.lines();
        let (name, help) = lines.next().unwrap().split_once(' ').unwrap();
        let (_, kind) = lines.next().unwrap().rsplit_once(' ').unwrap();
        let labels = lines.flat_map(|line| label.captures_iter(line)).map(|found| found[1].into());
        let labels = labels.filter(|label| label != "le").collect();
        let help = help.trim_start_matches("[ALPHA] ").to_owned();
        assert!(help.ends_with('.'), "the help text of {name} should be a sentence");
        (name.to_owned(), Family { kind: kind.into(), labels, help })
    };
    page.split("# HELP ").skip(1).map(read).collect()
}

/// The help texts in the source that no listed family has. A family that needs some state is
/// missing from a page that lacks it, so only the source can show that none was missed.
fn unseen_help_texts(path: &Path, all: &BTreeMap<String, Listed>) -> Vec<String> {
    if ["lab", "tests", "tests.rs", "testing"].iter().any(|name| path.ends_with(name)) {
        return Vec::new();
    }
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        return entries.flat_map(|entry| unseen_help_texts(&entry.unwrap().path(), all)).collect();
    }
    let source = String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned();
    let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    if ![".family(", "alpha(", "PluginMetric {"].iter().any(|call| source.contains(call)) {
        return Vec::new();
    }
    let sentence = Regex::new(r#""([A-Za-z0-9][^"\n]* [^"\n]*\.)""#).unwrap();
    let placeholder = Regex::new(r"\{\w*\}").unwrap();
    let is_seen = |text: &&str| {
        let has_parts = |help: &str| placeholder.split(text).all(|part| help.contains(part));
        all.values().any(|listed| has_parts(&listed.family.help))
    };
    let texts = sentence.captures_iter(source).map(|found| found.get(1).unwrap().as_str());
    texts.filter(|text| !is_seen(text)).map(|text| format!("{}: {text}", path.display())).collect()
}
