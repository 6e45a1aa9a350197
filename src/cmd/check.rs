//! `usher check`: what a config or a service file gives, or everything that is wrong with it.

use std::{
    io::{self, Write as _},
    path::PathBuf,
};

use anyhow::{Context as _, bail};

use super::up::ServiceFile;
use crate::app::flags::OverrideFlags;
use crate::config::{self, Config, Overrides};
use crate::support::{
    text,
    yaml::{Report, Severity},
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A file with an EndpointPickerConfig, or the --file of `usher up`, or - for standard input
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
    if ServiceFile::is_meant_by(&text) {
        let (file, report) = ServiceFile::parse(&text);
        return Ok(write!(io::stdout(), "{}", judge(&name, file, &report)?)?);
    }
    Ok(write!(io::stdout(), "{}", load_strictly(&name, &text, args.overrides.overrides())?)?)
}

/// Loads the config called `name` and prints its problems. Warnings count as errors.
pub fn load_strictly(name: &str, text: &str, overrides: Overrides) -> anyhow::Result<Config> {
    let report = Report::default();
    judge(name, Config::load(text, overrides, None, &report), &report)
}

fn judge<T>(name: &str, loaded: Option<T>, report: &Report) -> anyhow::Result<T> {
    for problem in report.problems() {
        writeln!(io::stderr(), "{}", problem.in_file(name))?;
    }
    match (loaded, report.count(Severity::Error) + report.count(Severity::Warning)) {
        (Some(loaded), 0) => Ok(loaded),
        (_, 1) => bail!("{name} has 1 mistake"),
        (_, mistakes) => bail!("{name} has {mistakes} mistakes"),
    }
}
