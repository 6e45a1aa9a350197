//! `docs/reference/plugins.md`. The types come from the loader's tables and the parameters from
//! what it asks for. `reference/plugins.yaml` has the words, and must cover both exactly.

mod defaults;
mod parameters;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
};

use serde::Deserialize;

use crate::config::{
    kinds::{POLICIES, SUPPORT},
    router_types::{ROUTER_TYPES, Standing},
    unsupported::ADVICE,
};
use crate::core::plugins::{self, CATALOGUE, Role};
use crate::testing::reference::{check_page, in_checkout, quoted, table};
use parameters::Parameter;

const NOTES: &str = "src/config/tests/reference/plugins.yaml";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Notes {
    introduction: String,
    /// The meanings of parameters that many types take.
    shared: BTreeMap<String, String>,
    roles: Vec<RoleNotes>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RoleNotes {
    heading: String,
    about: String,
    types: BTreeMap<String, TypeNotes>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TypeNotes {
    does: String,
    #[serde(default)]
    parameters: BTreeMap<String, String>,
    /// Defaults that the loader applies without announcing them. `defaults.rs` checks each.
    #[serde(default)]
    defaults: BTreeMap<String, serde_json::Value>,
    /// Configs in which those defaults matter, with this type as their first plugin.
    #[serde(default)]
    tried_in: Vec<serde_json::Value>,
}

#[test]
fn the_reference_page_has_every_plugin_and_parameter() {
    let notes: Notes = serde_saphyr::from_str(&fs::read_to_string(in_checkout(NOTES)).unwrap())
        .unwrap_or_else(|error| panic!("{NOTES}: {error}"));
    let types = CATALOGUE.iter().map(|kind| kind.names).chain(SUPPORT.iter().copied());
    let types = types.chain(POLICIES.iter().map(std::slice::from_ref));
    let mut older_names = BTreeMap::from_iter(types.map(|names| (names[0], &names[1..])));

    let mut faults = Vec::new();
    let mut blocks = vec![notes.introduction.trim().to_owned(), contents(&notes)];
    for role in &notes.roles {
        blocks.extend([format!("## {}", role.heading), role.about.clone()]);
        for (kind, own) in &role.types {
            let Some(older) = older_names.remove(&**kind) else {
                faults.push(format!("{kind} is not a type's current name, or is there twice"));
                continue;
            };
            let heading = plugins::find(kind).map(|kind| heading_of(kind.role));
            if let Some(heading) = heading.filter(|&heading| heading != role.heading) {
                faults.push(format!("{kind} belongs under {heading}"));
            }
            blocks.extend([format!("### `{kind}`"), own.does.clone()]);
            if !older.is_empty() {
                blocks.push(format!("Older configs call it {}.", quoted(older)));
            }
            blocks.extend(describe_parameters(kind, own, &notes.shared, &mut faults));
        }
    }
    faults.extend(older_names.keys().map(|kind| format!("{kind} needs an entry")));
    assert!(faults.is_empty(), "{NOTES} does not match the code:\n{}", faults.join("\n"));

    blocks.extend(refused_types());
    check_page("plugins", "Plugin types", &format!("the config's loader and `{NOTES}`"), &blocks);
}

fn heading_of(role: Role) -> &'static str {
    use Role::*;
    match role {
        Scorer(_) | FilterAndScorer(_) => "Scorers",
        Filter(_) => "Filters",
        AffinityFilter(_) => "Affinity filters",
        Screener(_) => "Screeners",
        Picker(_) => "Pickers",
        Detector(_) => "Saturation detectors",
        Admitter(_) => "Admitters",
        SessionGate(_) => "Session gates",
        Decider(_) => "Deciders",
        CacheSource(_) | EncoderCache(_) | SessionNamer(_) => "Producers",
        TransferPolicy(_) | UsageReporter(_) | Observer(_) => "Request and reply handlers",
    }
}

fn contents(notes: &Notes) -> String {
    let row = |role: &RoleNotes| {
        let types = Vec::from_iter(role.types.keys().map(|kind| format!("[`{kind}`](#{kind})")));
        let anchor = role.heading.to_lowercase().replace(' ', "-");
        [format!("[{}](#{anchor})", role.heading), types.join(", ")]
    };
    table(["Role", "Types"], notes.roles.iter().map(row))
}

fn describe_parameters(
    kind: &str,
    own: &TypeNotes,
    shared: &BTreeMap<String, String>,
    faults: &mut Vec<String>,
) -> Option<String> {
    let found = parameters::of(kind);
    for path in own.parameters.keys().chain(own.defaults.keys()) {
        if !found.contains_key(path) {
            faults.push(format!("{kind} has no parameter {path}"));
        }
    }
    let mut rows = Vec::new();
    for (path, parameter) in &found {
        let Parameter { takes, default, is_required, no_effect, .. } = parameter;
        let stated = own.defaults.get(path);
        if stated.is_some_and(|value| !defaults::holds(kind, &own.tried_in, path, parameter, value))
        {
            faults.push(format!("{kind}: no config under tried_in confirms the default of {path}"));
        }
        let without_effect = no_effect.as_ref().map(|reason| format!("No effect: {reason}."));
        let meaning = own.parameters.get(path).cloned().or(without_effect);
        let Some(meaning) = meaning.or_else(|| shared.get(path).cloned()) else {
            let is_within = |other: &String| {
                other.strip_prefix(path).is_some_and(|rest| rest.starts_with(['.', '[']))
            };
            if !found.keys().any(is_within) {
                faults.push(format!("{kind} needs a meaning for its parameter {path}"));
            }
            continue;
        };
        let stated = stated.map(|value| value.to_string().trim_matches('"').to_owned());
        let default = match default.clone().or(stated) {
            _ if *is_required => "Required".into(),
            value => quoted(value),
        };
        rows.push([format!("`{path}`"), takes.clone().unwrap_or_default(), default, meaning]);
    }
    (!rows.is_empty()).then(|| table(["Parameter", "Value", "Default", "Meaning"], rows))
}

fn refused_types() -> [String; 5] {
    let of_router = Vec::from_iter(ROUTER_TYPES.iter().filter_map(|row| match *row {
        (kind, Standing::Refused(reason)) => Some((kind, reason)),
        (_, Standing::Works) => None,
    }));
    let advised =
        ADVICE.iter().flat_map(|&(kinds, advice)| kinds.iter().map(move |&k| (k, advice)));
    let older = advised.filter(|(kind, _)| ROUTER_TYPES.iter().all(|(known, _)| known != kind));
    let by_reason = |header, types: Vec<(&str, &str)>| {
        let mut groups: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        types.into_iter().for_each(|(kind, why)| _ = groups.entry(why).or_default().insert(kind));
        table(["Types", header], groups.into_iter().map(|(why, kinds)| [quoted(kinds), why.into()]))
    };
    [
        "## Refused types".into(),
        format!(
            "Router v1.0.0 has {} plugin types. usher refuses a config that names one of these {}, \
             and the others work. The two for eviction are refused only with flow control.",
            ROUTER_TYPES.len(),
            of_router.len()
        ),
        by_reason("Reason", of_router),
        "It also refuses these types, which only older pickers had.".into(),
        by_reason("What to do", older.collect()),
    ]
}
