//! Builds the plugins, and puts the scheduling profile together with upstream's defaults.

use std::sync::Arc;

use super::{
    PolicyChoice,
    declarations::{Class, Declaration, Declarations, SINGLE_PROFILE_HANDLER},
    producers::Producers,
};
use crate::{
    payload::Parsers,
    plugins::{COST_SCORER, MAX_SCORE_PICKER, Role},
    schedule::{Policy, Step},
    yaml::Fields,
};

/// A plugin of the profile: its place among the declarations, and its weight.
type Member = (usize, f64);

pub fn assemble(
    document: &mut Fields,
    mut declared: Declarations,
    detector: usize,
    parsers: Parsers,
    previous: Option<&Policy>,
) -> Option<Policy> {
    let mut members = read_members(document, &declared);
    for (place, unused) in
        declared.all.iter().enumerate().filter(|(_, d)| d.role() == Some(Role::Detector))
    {
        if place != detector && members.iter().all(|&(member, _)| member != place) {
            let message = format!(
                "{} has no effect: neither saturationDetector nor a profile names it",
                unused.name
            );
            declared.report.note(unused.line, message);
        }
    }
    add_defaults(&mut members, &mut declared);

    let mut producers = Producers::read(&mut declared);
    let mut build = |declaration: &mut Declaration| {
        let Class::Scheduling(kind) = declaration.class else { return None };
        let plugin = (kind.build)(&mut declaration.parameters, &mut producers);
        let (name, settings) = (Arc::from(&*declaration.name), declaration.parameters.effective());
        Some(Step { name, kind: kind.names[0], settings, plugin })
    };
    let mut steps: Vec<_> = declared.all.iter_mut().map(&mut build).collect();
    let media = producers.media;
    let (indexes, loads, backlog_index) = producers.finish(declared.report);

    // A plugin refers to its data by place, so it can be kept only while those places hold.
    let has_same_data = |old: &&Policy| {
        old.indexes.iter().map(|index| &index.name).eq(indexes.iter().map(|index| &index.name))
            && old.loads.iter().map(|load| &load.name).eq(loads.iter().map(|load| &load.name))
    };
    let kept = previous.filter(has_same_data).map_or(&[][..], |old| &old.observers);
    for step in steps.iter_mut().flatten() {
        let is_same = |old: &&Step| {
            (&old.name, old.kind, &old.settings) == (&step.name, step.kind, &step.settings)
        };
        if let Some(old) = kept.iter().find(is_same) {
            step.plugin = Arc::clone(&old.plugin);
        }
    }

    let (mut filters, mut scorers, mut picker) = (Vec::new(), Vec::new(), None);
    for (place, weight) in members {
        let Some((role, step)) = declared.all[place].role().zip(steps[place].clone()) else {
            continue;
        };
        match role {
            Role::Filter | Role::AffinityFilter | Role::Detector => filters.push(step),
            Role::FilterAndScorer if declared.choice == PolicyChoice::Usher => filters.push(step),
            Role::FilterAndScorer => {
                filters.push(step.clone());
                scorers.push((step, weight));
            }
            Role::Scorer => scorers.push((step, weight)),
            Role::Picker => picker = Some(step),
            Role::Observer => {}
        }
    }
    Some(Policy {
        parsers,
        media,
        indexes,
        loads,
        backlog_index,
        detector: steps[detector].clone()?,
        filters,
        scorers,
        picker: picker?,
        observers: steps.into_iter().flatten().collect(),
    })
}

/// A detector alone does not make a policy: it may be declared only for its thresholds.
fn takes_part_in_choice(declaration: &Declaration) -> bool {
    !matches!(declaration.role(), None | Some(Role::Detector | Role::Observer))
}

fn read_members(document: &mut Fields, declared: &Declarations) -> Vec<Member> {
    let report = declared.report;
    for second in
        declared.all.iter().filter(|declaration| declaration.is(SINGLE_PROFILE_HANDLER)).skip(1)
    {
        report.error(second.line, "there can be only one profile handler");
    }
    let mut profiles = Vec::new();
    for mut profile in document.children("schedulingProfiles") {
        profile.required_text("name");
        if profiles.len() == 1 {
            report.error(
                profile.line,
                "usher runs one profile; several need disaggregated serving, which it lacks",
            );
        }
        let read_member = |mut entry: Fields| {
            let weight = entry.number_or("weight", f64::MIN..=f64::MAX, 1.0);
            Some((declared.resolve(&mut entry, "pluginRef", "a plugin", |_| true)?, weight))
        };
        profiles.push(
            profile.children("plugins").into_iter().filter_map(read_member).collect::<Vec<_>>(),
        );
    }

    let is_plugin_of_choice = |place: usize| takes_part_in_choice(&declared.all[place]);
    let everything = || {
        let has_policy = declared.has_displaced || (0..declared.all.len()).any(is_plugin_of_choice);
        let is_member = |d: &Declaration| has_policy && d.role().is_some() && !d.is_default;
        declared
            .all
            .iter()
            .enumerate()
            .filter(|(_, d)| is_member(d))
            .map(|(place, _)| (place, 1.0))
            .collect()
    };
    let has_several = profiles.len() > 1;
    let members: Vec<Member> = profiles.into_iter().next().unwrap_or_else(everything);
    let pickers = members
        .iter()
        .map(|&(place, _)| &declared.all[place])
        .filter(|d| d.role() == Some(Role::Picker));
    for second in pickers.skip(1) {
        report.error(
            second.line,
            format!("{} is the profile's second picker; it can have only one", second.name),
        );
    }
    for (place, declaration) in declared.all.iter().enumerate() {
        let is_left_out =
            is_plugin_of_choice(place) && members.iter().all(|&(member, _)| member != place);
        if is_left_out && !has_several && declaration.role() != Some(Role::Picker) {
            report.note(
                declaration.line,
                format!("{} has no effect on picks: no profile names it", declaration.name),
            );
        }
    }
    members
}

fn add_defaults(members: &mut Vec<Member>, declared: &mut Declarations) {
    let has = |members: &[Member], test: &dyn Fn(&Declaration) -> bool| {
        members.iter().any(|&(place, _)| test(&declared.all[place]))
    };
    let declares_policy = declared.all.iter().any(takes_part_in_choice)
        || has(members, &|declaration| declaration.role() == Some(Role::Detector));
    let wants_own = declared.choice == PolicyChoice::Usher || !declares_policy;
    let needs_scorer = wants_own && !has(members, &|declaration| declaration.is(COST_SCORER));
    let needs_picker = !has(members, &|declaration| declaration.role() == Some(Role::Picker));

    if needs_scorer {
        members.push((declared.add_default(COST_SCORER), 1.0));
    }
    if needs_picker {
        let first =
            declared.all.iter().position(|declaration| declaration.role() == Some(Role::Picker));
        members.push((first.unwrap_or_else(|| declared.add_default(MAX_SCORE_PICKER)), 1.0));
    }
}
