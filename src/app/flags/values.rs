//! Parsers for flag values, in the forms that the Go picker takes.

use std::{num::NonZeroU16, path::Path, time::Duration};
use tracing::level_filters::LevelFilter;

use clap::{Arg, ArgAction, builder::BoolishValueParser};
use http::uri::PathAndQuery;

use crate::config::FeatureGate;
use crate::sources::scrape::MetricSpec;
use crate::support::{address::HostPort, text};

/// Makes a boolean flag behave as Go's do: bare, or with `=`, and never taking the next word.
pub trait GoBool {
    fn go_bool(self, default: bool) -> Self;
}

impl GoBool for Arg {
    fn go_bool(self, default: bool) -> Self {
        self.action(ArgAction::Set)
            .value_parser(BoolishValueParser::new())
            .value_name("BOOL")
            .hide_possible_values(true)
            .num_args(0..=1)
            .require_equals(true)
            .required(false)
            .default_value(if default { "true" } else { "false" })
            .default_missing_value("true")
    }
}

pub fn duration(text: &str) -> Result<Duration, String> {
    text::parse_duration(text)
        .ok_or_else(|| "expected a duration with its unit, such as 50ms or 1m30s".into())
}

pub fn interval(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|d| !d.is_zero()).ok_or_else(|| "it must be above zero".into())
}

pub fn brief_pause(text: &str) -> Result<Duration, String> {
    let pause = Some(duration(text)?).filter(|&pause| pause <= Duration::from_millis(20));
    pause.ok_or_else(|| "it must be at most 20ms".into())
}

pub fn size(text: &str) -> Result<usize, String> {
    let bytes = text.parse::<bytesize::ByteSize>().ok().and_then(|size| size.0.try_into().ok());
    bytes.ok_or_else(|| "expected a size, such as 64MiB".into())
}

pub fn url_path(text: &str) -> Result<PathAndQuery, String> {
    let path = text.parse().ok().filter(|_| text.starts_with('/'));
    path.ok_or_else(|| "expected a path that starts with /".into())
}

/// One occurrence of a flag that takes a comma-separated list, which may be empty.
#[derive(Clone, Debug)]
pub struct Servers(pub Vec<HostPort>);

pub fn servers(text: &str) -> Result<Servers, String> {
    let entries = text.split(',').filter(|entry| !entry.trim().is_empty());
    let parse = |entry: &str| entry.parse().map_err(|problem| format!("{entry:?}: {problem}"));
    entries.map(parse).collect::<Result<_, _>>().map(Servers)
}

#[derive(Clone, Debug)]
pub struct Ports(pub Vec<u16>);

pub fn ports(text: &str) -> Result<Ports, &'static str> {
    let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    let ports = entries.map(|entry| entry.parse().map(NonZeroU16::get)).collect::<Result<_, _>>();
    ports.map(Ports).map_err(|_| "expected ports from 1 to 65535")
}

#[derive(Clone, Debug)]
pub struct FeatureGates(pub Vec<FeatureGate>);

pub fn feature_gates(text: &str) -> Result<FeatureGates, String> {
    let entries = text.split(',').filter(|entry| !entry.trim().is_empty());
    entries.map(str::parse).collect::<Result<_, _>>().map(FeatureGates)
}

/// A metric's name. `None` turns the metric off.
#[derive(Clone, Debug)]
pub struct Metric(pub Option<MetricSpec>);

pub fn metric(text: &str) -> Result<Metric, &'static str> {
    MetricSpec::parse(text).map(Metric).ok_or("expected name or name{label=value,...}")
}

pub fn verbosity(text: &str) -> Result<LevelFilter, &'static str> {
    match (text, text.parse::<i32>()) {
        ("error" | "panic", _) => Ok(LevelFilter::ERROR),
        ("info", _) | (_, Ok(..4)) => Ok(LevelFilter::INFO),
        ("debug", _) | (_, Ok(4..)) => Ok(LevelFilter::DEBUG),
        _ => Err("expected a number, or debug, info or error"),
    }
}

/// A flag's path, unless it is empty, which is how charts pass an unset one.
pub fn given_path(value: &Option<String>) -> Option<&Path> {
    value.as_deref().filter(|path| !path.is_empty()).map(Path::new)
}
