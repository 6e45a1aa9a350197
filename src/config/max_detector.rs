//! The detectors that a `max-saturation-detector` names.

use std::{collections::BTreeMap, sync::Arc};

use super::{declarations::Declarations, kinds::MAX_DETECTOR};
use crate::core::{
    plugins::MaxSaturation,
    scheduler::{DetectorPart, Plugin, PluginInfo, Stage, Step},
};
use crate::support::yaml::suggestion;

/// Whether a detector counts for the prefill stage, and for the decode stage.
type Stages = [bool; 2];
const BOTH: Stages = [true; 2];

/// Detectors, by their positions among the declarations.
pub type Parts = BTreeMap<usize, Stages>;

/// Checks every such plugin. If `detector` is one, returns what it combines, at any depth.
pub fn read(declared: &mut Declarations, detector: usize) -> Parts {
    let mut named = BTreeMap::new();
    for position in 0..declared.all.len() {
        if declared.all[position].is(MAX_DETECTOR) {
            named.insert(position, read_one(declared, position));
        }
    }
    let (mut reached, mut next) = (Parts::new(), vec![(detector, BOTH)]);
    while let Some((parent, outer)) = next.pop() {
        for (&child, inner) in named.get(&parent).into_iter().flatten() {
            let known = reached.get(&child).copied().unwrap_or_default();
            let stages = [0, 1].map(|stage| known[stage] || outer[stage] && inner[stage]);
            if stages != known {
                reached.insert(child, stages);
                next.push((child, stages));
            }
        }
    }
    for &position in named.keys() {
        let max = &declared.all[position];
        match (position == detector, reached.contains_key(&position)) {
            (true, true) => max.parameters.error("detectors", "leads back to this plugin"),
            (false, false) => {
                let note =
                    format!("{} has no effect: saturationDetector does not name it", max.name);
                declared.report.note(max.line, note);
            }
            _ => {}
        }
    }
    reached
}

fn read_one(declared: &mut Declarations, position: usize) -> Parts {
    let parameters = &mut declared.all[position].parameters;
    parameters.require("detectors");
    let (names, mut stages) = (parameters.texts("detectors"), parameters.lists("stages"));
    let (parameters, mut parts) = (&declared.all[position].parameters, Parts::new());
    for (name, _) in names {
        let listed = stages.remove(&name);
        let is_stage = |stage: &String| stage == "prefill" || stage == "decode";
        if listed.as_ref().is_some_and(|listed| listed.is_empty() || !listed.iter().all(is_stage)) {
            parameters.error("stages", format_args!("must give {name:?} prefill, decode or both"));
        }
        let has = |stage| listed.as_ref().is_none_or(|listed| listed.iter().any(|s| s == stage));
        let problem = match declared.position(&name).map(|at| (at, &declared.all[at])) {
            None => {
                let hint = suggestion(&name, declared.all.iter().map(|other| &*other.name));
                format!("is not declared under plugins{hint}")
            }
            Some((_, part)) if part.is_absent() => continue,
            Some((_, part)) if !part.is_detector() => "is not a saturation detector".into(),
            Some((at, _)) => match parts.insert(at, ["prefill", "decode"].map(has)) {
                Some(_) => "is there twice".into(),
                None => continue,
            },
        };
        parameters.error("detectors", format_args!("has {name:?}, which {problem}"));
    }
    for name in stages.keys() {
        parameters.error("stages", format_args!("has {name:?}, which is not among the detectors"));
    }
    parts
}

/// Builds the plugin at `detector`, if it is of this type, from the `steps` of the others.
pub fn build(
    declared: &Declarations,
    detector: usize,
    parts: &Parts,
    steps: &mut [Option<Step<Plugin>>],
) {
    let max = &declared.all[detector];
    if !max.is(MAX_DETECTOR) {
        return;
    }
    let part = |(&position, stages): (&usize, &Stages)| {
        let only_for = match stages {
            [true, false] => Some(Stage::Prefill),
            [false, true] => Some(Stage::Decode),
            _ => None,
        };
        Some(DetectorPart { detector: steps[position].as_ref()?.as_detector()?, only_for })
    };
    let plugin = Plugin::Detector(Arc::new(MaxSaturation(parts.iter().filter_map(part).collect())));
    let (name, settings) = (max.name.as_str().into(), max.parameters.effective());
    let info = PluginInfo { name, kind: MAX_DETECTOR, settings };
    steps[detector] = Some(Step { info, plugin: Arc::new(plugin) });
}
