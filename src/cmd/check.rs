//! `usher check`: the policy that a config gives, or everything that is wrong with it.

use std::{
    io::{self, Write as _},
    path::PathBuf,
};

use anyhow::{Context as _, bail};

use crate::app::flags::OverrideFlags;
use crate::config::{self, Config, Overrides};
use crate::support::{
    text,
    yaml::{Report, Severity},
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A file with an EndpointPickerConfig, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    overrides: OverrideFlags,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let (name, text) = match args.file.display().to_string() {
        name if name == "-" => ("stdin".into(), text::read(io::stdin(), config::MAX_BYTES)),
        name => (name, text::read_file(&args.file, config::MAX_BYTES)),
    };
    let text = text.with_context(|| format!("cannot read {name}"))?;
    Ok(write!(io::stdout(), "{}", load_strictly(&name, &text, args.overrides.overrides())?)?)
}

/// Loads the config called `name` and prints its problems. Warnings count as errors.
pub fn load_strictly(name: &str, text: &str, overrides: Overrides) -> anyhow::Result<Config> {
    let report = Report::default();
    let config = Config::load(text, overrides, None, &report);
    for problem in report.problems() {
        writeln!(io::stderr(), "{}", problem.in_file(name))?;
    }
    match (config, report.count(Severity::Error) + report.count(Severity::Warning)) {
        (Some(config), 0) => Ok(config),
        (_, 1) => bail!("{name} has 1 mistake"),
        (_, mistakes) => bail!("{name} has {mistakes} mistakes"),
    }
}
