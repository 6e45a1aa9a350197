//! `docs/reference/flags.md`, from clap's model of the command line.

use std::sync::LazyLock;

use clap::{Arg, ArgAction, Command};
use regex::Regex;

use super::{check_page, quoted, table};
use crate::cmd::Cli;

const INTRODUCTION: &str = "`usher --help` and `usher COMMAND --help` print the same flags. \
    [The command line](cli.md) explains how values are written, and what signals do.";

#[test]
fn the_reference_page_has_every_flag() {
    let mut picker = Cli::with_inert_flags().disable_help_subcommand(true);
    picker.build();
    let commands = Vec::from_iter([&picker].into_iter().chain(picker.get_subcommands()));
    let summary = |command: &&Command| {
        let (name, about) = (name_of(command), sentence(command.get_about().unwrap()));
        [format!("[`{name}`](#{})", name.replace(' ', "-")), about]
    };
    let mut blocks =
        vec![INTRODUCTION.into(), table(["Command", "Purpose"], commands.iter().map(summary))];
    let picker_rows = Vec::from_iter(arguments(&picker).map(row));
    blocks.extend(describe(&picker, &[]));
    blocks.extend(picker.get_subcommands().flat_map(|command| describe(command, &picker_rows)));
    check_page("flags", "Flags", "the help texts in the code", &blocks);
}

fn name_of(command: &Command) -> &str {
    command.get_bin_name().unwrap_or(command.get_name())
}

fn arguments(command: &Command) -> impl Iterator<Item = &Arg> {
    use ArgAction::{Help, Version};
    command.get_arguments().filter(|argument| !matches!(argument.get_action(), Help | Version))
}

/// A heading whose flags are all among the picker's gets a list of their names, and no table.
fn describe(command: &Command, picker_rows: &[[String; 3]]) -> Vec<String> {
    let usage = command.clone().render_usage().to_string();
    let mut blocks = vec![format!("## `{}`", name_of(command)), format!("```text\n{usage}\n```")];
    blocks.extend(command.get_long_about().or(command.get_about()).map(sentence));
    blocks.extend(command.get_after_help().map(|text| format!("```text\n{text}\n```")));
    let mut headings = vec![None];
    for heading in arguments(command).map(Arg::get_help_heading) {
        if !headings.contains(&heading) {
            headings.push(heading);
        }
    }
    for heading in headings {
        let under = || arguments(command).filter(|flag| flag.get_help_heading() == heading);
        let rows = Vec::from_iter(under().map(row));
        blocks.extend(heading.map(|heading| format!("### {heading}")));
        if rows.iter().any(|row| !picker_rows.contains(row)) {
            blocks.push(table(["Argument", "Default", "Meaning"], rows));
        } else if !rows.is_empty() {
            let names = quoted(under().map(|flag| format!("--{}", flag.get_long().unwrap())));
            blocks.push(format!("These are the same as for [`usher`](#usher): {names}."));
        }
    }
    blocks
}

fn row(argument: &Arg) -> [String; 3] {
    let help = argument.get_long_help().or(argument.get_help());
    let help = help.unwrap_or_else(|| panic!("{argument} has no help text")).to_string();
    let (help, default) = match help.split_once(" [default: ") {
        Some((help, default)) => (help, with_code_style(default.trim_end_matches(']'))),
        None if argument.is_hide_default_value_set() || !argument.get_action().takes_values() => {
            (&*help, String::new())
        }
        None => (&*help, quoted(argument.get_default_values().iter().flat_map(|v| v.to_str()))),
    };
    let mut meaning = vec![sentence(help)];
    let values = argument.get_possible_values();
    if values.iter().any(|value| value.get_help().is_some()) {
        let with_help = values.iter().map(|value| {
            format!("<br>`{}`: {}", value.get_name(), sentence(value.get_help().unwrap()))
        });
        meaning.push(with_help.collect());
    } else if !values.is_empty() && !argument.is_hide_possible_values_set() {
        let names = quoted(values.iter().map(|value| value.get_name()));
        meaning.push(format!("The values are {names}."));
    }
    let variable = argument.get_env().map(|name| name.display());
    meaning.extend(variable.map(|name| format!("The variable `{name}` sets it too.")));

    let short = argument.get_short().map(|letter| format!("-{letter}"));
    let aliases = argument.get_visible_aliases().unwrap_or_default().into_iter();
    let names = [argument.to_string()].into_iter().chain(short);
    [quoted(names.chain(aliases.map(|alias| format!("--{alias}")))), default, meaning.join(" ")]
}

fn sentence(help: impl ToString) -> String {
    format!("{}.", with_code_style(help.to_string().trim_end_matches('.')))
}

/// Help texts are plain, so this marks the flags, variables, fields, paths and URLs in them.
fn with_code_style(text: &str) -> String {
    const PATTERN: &str =
        r"`[^`]*`|\B--[a-z][a-z-]*(=\w+)?|(\w+:/|\B)/[\w:/]*\w|\$\w+|\b[A-Za-z]+_\w*";
    static CODE: LazyLock<Regex> = LazyLock::new(|| Regex::new(PATTERN).unwrap());
    let mark = |found: &regex::Captures| format!("`{}`", found[0].trim_matches('`'));
    CODE.replace_all(text, mark).into_owned()
}
