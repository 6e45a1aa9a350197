//! The Go picker's flags and variables that usher accepts but ignores, with a notice.

use clap::{Arg, ArgMatches, Command, parser::ValueSource};

use crate::app::flags::values::GoBool as _;

#[derive(Clone, Copy, PartialEq)]
enum Takes {
    Switch,
    Value,
}
use Takes::*;

const FLAGS: [(&str, Takes, &str); 8] = [
    ("health-checking", Switch, "the ext_proc port always serves health"),
    ("allow-experimental-plugins", Switch, "every plugin is allowed"),
    ("enable-pprof", Switch, "usher is not a Go program"),
    ("grpc-max-send-msg-size", Value, "what usher sends has no limit"),
    ("refresh-prometheus-metrics-interval", Value, "pool gauges are computed when they are read"),
    ("zap-devel", Switch, "there is one log style"),
    ("zap-stacktrace-level", Value, "logs have no stack traces"),
    ("zap-time-encoding", Value, "times are always RFC 3339"),
];

const VARIABLE_PREFIXES: [&str; 7] = [
    "ENABLE_EXPERIMENTAL_FLOW_CONTROL_LAYER",
    "SD_QUEUE_DEPTH_THRESHOLD",
    "SD_KV_CACHE_UTIL_THRESHOLD",
    "SD_METRICS_STALENESS_THRESHOLD",
    "TRAINING_SERVER_URL",
    "PREDICTION_SERVER_URL",
    "LATENCY_",
];

pub fn add_to(command: Command) -> Command {
    let flag = |(name, takes, reason): (&'static str, Takes, &'static str)| {
        let help = format!("No effect, since {reason}");
        let flag = Arg::new(name).long(name).help(help).help_heading("Accepted, with no effect");
        if takes == Switch {
            flag.go_bool(false).hide_default_value(true)
        } else {
            flag.value_name("VALUE")
        }
    };
    command.args(FLAGS.map(flag))
}

/// Notices for the ignored flags and variables that are set. A switch set to false gets none.
pub fn notices(matches: &ArgMatches) -> Vec<String> {
    let is_set = |&(name, takes, _): &(&str, Takes, &str)| {
        matches.value_source(name) == Some(ValueSource::CommandLine)
            && (takes == Value || matches.get_flag(name))
    };
    let notice = |(name, _, reason)| format!("--{name} has no effect: {reason}");
    let mut notices: Vec<_> = FLAGS.into_iter().filter(is_set).map(notice).collect();
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let variables: Vec<_> =
        names.filter(|name| VARIABLE_PREFIXES.iter().any(|p| name.starts_with(p))).collect();
    if !variables.is_empty() {
        notices.push(format!("these variables have no effect: {}", variables.join(", ")));
    }
    notices
}
