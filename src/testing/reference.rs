//! Generates the pages under `docs/reference/`, and fails if one no longer matches the code.
//!
//! The page of plugins is in `config/tests/reference.rs`, since it reads that module's tables.

mod flags;
mod metrics;

use std::{
    env, fs,
    path::{Path, PathBuf},
};

const COMMAND: &str = "UPDATE_REFERENCE=1 cargo test --lib reference_page";

pub fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Compares a page with what the code gives or, under [`COMMAND`], rewrites it.
pub fn check_page(name: &str, title: &str, source: &str, blocks: &[String]) {
    let name = format!("docs/reference/{name}.md");
    let notice = format!(
        "This page is generated from {source}, so do not edit it. `{COMMAND}` rewrites it."
    );
    let page = format!("# {title}\n\n{notice}\n\n{}\n", blocks.join("\n\n"));
    if env::var_os("UPDATE_REFERENCE").is_some() {
        return fs::write(in_checkout(&name), page).unwrap();
    }
    let saved = fs::read_to_string(in_checkout(&name)).unwrap_or_default();
    let only_in = |text: &str, other: &str, sign: char| {
        let lines = text.lines().filter(|line| other.lines().all(|known| known != *line));
        String::from_iter(lines.map(|line| format!("{sign} {line}\n")))
    };
    assert!(
        saved.lines().eq(page.lines()),
        "{name} does not match the code:\n{}{}Rewrite it with: {COMMAND}",
        only_in(&saved, &page, '-'),
        only_in(&page, &saved, '+'),
    );
}

pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let line = |cells: [String; N]| {
        format!("| {} |", cells.map(|cell| cell.replace('|', "\\|")).join(" | "))
    };
    let top = [line(header.map(String::from)), format!("{}|", "|---".repeat(N))];
    Vec::from_iter(top.into_iter().chain(rows.into_iter().map(line))).join("\n")
}

/// Names in code style, with commas between them.
pub fn quoted(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    Vec::from_iter(names.into_iter().map(|name| format!("`{}`", name.as_ref()))).join(", ")
}
