//! The scheduling profiles, with upstream's defaults.

use super::{
    PolicyChoice,
    declarations::{Declaration, Declarations},
    handler,
};
use crate::core::{
    plugins::{CONCURRENCY_DETECTOR, COST_SCORER, MAX_SCORE_PICKER, Role},
    scheduler::{Plugin, Profile, Stage, Step},
};
use crate::support::yaml::Fields;

/// A profile whose plugins are not built yet.
pub struct Draft {
    pub name: String,
    line: u64,
    /// Each plugin's position among the declarations, and its weight.
    members: Vec<(usize, f64)>,
}

/// A detector alone does not make a policy: it may be declared only for its thresholds.
fn takes_part_in_choice(declaration: &Declaration) -> bool {
    use Role::*;
    matches!(
        declaration.role(),
        Some(
            Filter(_)
                | AffinityFilter(_)
                | Scorer(_)
                | FilterAndScorer(_)
                | SessionGate(_)
                | Picker(_)
        )
    )
}

/// Reads the profiles, or makes a default one if there are none.
pub fn read(document: &mut Fields, declared: &Declarations) -> Vec<Draft> {
    let mut drafts: Vec<Draft> = Vec::new();
    for mut profile in document.children("schedulingProfiles") {
        let name = profile.required_text("name").unwrap_or_default();
        if drafts.iter().any(|draft| draft.name == name) {
            profile.error("name", format_args!("{name:?} is given to two profiles"));
        }
        let read_member = |mut entry: Fields| {
            let weight = entry.number_or("weight", f64::MIN..=f64::MAX, 1.0);
            Some((declared.resolve(&mut entry, "pluginRef", "a plugin", |_| true)?, weight))
        };
        let members = profile.children("plugins").into_iter().filter_map(read_member).collect();
        drafts.push(Draft { name, line: profile.line, members });
    }
    if drafts.is_empty() {
        let has_policy = declared.has_displaced || declared.all.iter().any(takes_part_in_choice);
        let is_member = |d: &Declaration| has_policy && d.role().is_some() && !d.is_default;
        let positions =
            (0..declared.all.len()).filter(|&position| is_member(&declared.all[position]));
        let members = positions.map(|position| (position, 1.0)).collect();
        drafts.push(Draft { name: "default".into(), line: document.line, members });
    }
    for draft in &drafts {
        for second in draft.plugins(declared).filter(|d| d.is_picker()).skip(1) {
            let problem =
                format!("{} is the profile's second picker; it can have only one", second.name);
            declared.report.error(second.line, problem);
        }
    }
    drafts
}

/// `judges` tells the detectors that measure the pool's saturation.
pub fn note_unused(
    drafts: &[Draft],
    handler: &handler::Draft,
    judges: impl Fn(usize) -> bool,
    declared: &Declarations,
) {
    for (position, unused) in declared.all.iter().enumerate() {
        let is_member =
            drafts.iter().flat_map(|d| &d.members).any(|&(member, _)| member == position);
        let reason = match unused.role() {
            Some(Role::Decider(_)) if !handler.asks(position) => ": no profile handler asks it",
            _ if is_member => continue,
            Some(Role::Detector(_)) if !judges(position) => {
                ": neither saturationDetector nor a profile names it"
            }
            Some(Role::Picker(_)) => continue,
            _ if takes_part_in_choice(unused) => " on picks: no profile names it",
            _ => continue,
        };
        declared.report.note(unused.line, format!("{} has no effect{reason}", unused.name));
    }
    let is_idle = |&(position, _): &(usize, _)| drafts.len() > 1 && !handler.runs(position);
    for (_, idle) in
        drafts.iter().enumerate().filter(is_idle).filter(|_| !declared.report.has_errors())
    {
        let message =
            format!("the profile {:?} has no effect: the handler never runs it", idle.name);
        declared.report.note(idle.line, message);
    }
}

impl Draft {
    fn plugins<'d, 'a>(
        &self,
        declared: &'d Declarations<'a>,
    ) -> impl Iterator<Item = &'d Declaration<'a>> {
        self.members.iter().map(|&(position, _)| &declared.all[position])
    }

    /// `declares_policy` is whether the config has any filter, scorer or picker.
    fn add_defaults(&mut self, declared: &mut Declarations, declares_policy: bool) {
        let wants_own = declared.choice == PolicyChoice::Usher
            || !(declares_policy || self.plugins(declared).any(Declaration::is_detector));
        let needs_scorer = wants_own && !self.plugins(declared).any(|found| found.is(COST_SCORER));
        let needs_picker = !self.plugins(declared).any(Declaration::is_picker);

        if needs_scorer {
            let added = declared.all.iter().position(|d| d.is_default && d.is(COST_SCORER));
            self.members.push((added.unwrap_or_else(|| declared.add_default(COST_SCORER)), 1.0));
        }
        if needs_picker {
            let first = declared.all.iter().position(|d| d.is_picker());
            self.members
                .push((first.unwrap_or_else(|| declared.add_default(MAX_SCORE_PICKER)), 1.0));
        }
    }

    /// Where the handler does not say what a profile is for, its role filter does.
    fn stage_by_filter(&self, all: &[Self], declared: &Declarations) -> Stage {
        let has = |draft: &Self, kind| draft.plugins(declared).any(|found| found.is(kind));
        if has(self, "encode-filter") {
            Stage::Encode
        } else if has(self, "prefill-filter") {
            Stage::Prefill
        } else if has(self, "decode-filter") && all.iter().any(|other| has(other, "prefill-filter"))
        {
            Stage::Decode
        } else {
            Stage::Whole
        }
    }
}

pub fn add_defaults(drafts: &mut [Draft], declared: &mut Declarations) {
    let declares_policy = declared.all.iter().any(takes_part_in_choice);
    drafts.iter_mut().for_each(|draft| draft.add_defaults(declared, declares_policy));
}

/// Router v1.0.0 makes the saturation detector a filter in every profile, and that filter fails
/// open by default. A config without `failOpen` may be older, so it keeps the older meaning.
pub fn apply_fail_open(
    drafts: &mut [Draft],
    detector: usize,
    judges: impl Fn(usize) -> bool,
    declared: &mut Declarations,
) {
    let limiters = declared.all.iter_mut().enumerate().filter(|(_, d)| d.is(CONCURRENCY_DETECTOR));
    for (position, Declaration { name, line, parameters, .. }) in limiters {
        let has_it = |draft: &Draft| draft.members.iter().any(|&(member, _)| member == position);
        match (parameters.has("failOpen"), drafts.iter().any(has_it)) {
            _ if declared.queues && judges(position) => {
                parameters.no_effect("failOpen", "requests wait while their endpoints are full");
            }
            (true, _) if position == detector => {
                let lacking = drafts.iter_mut().filter(|draft| !has_it(draft));
                lacking.for_each(|draft| draft.members.push((position, 1.0)));
            }
            (true, false) => parameters.no_effect("failOpen", "no profile names the detector"),
            (false, true) => declared.report.note(
                *line,
                format!("{name} leaves no endpoint if all are full; add failOpen: true for Router v1.0.0's default"),
            ),
            _ => {}
        }
    }
}

/// `steps` has the built plugins, by their positions among the declarations.
pub fn finish(
    drafts: &[Draft],
    handler: &handler::Draft,
    declared: &Declarations,
    steps: &[Option<Step<Plugin>>],
) -> Option<Vec<Profile>> {
    let finish_one = |(position, draft): (usize, &Draft)| {
        let (mut filters, mut scorers, mut picker) = (Vec::new(), Vec::new(), None);
        for &(member, weight) in &draft.members {
            let Some(step) = &steps[member] else { continue };
            match &*step.plugin {
                Plugin::Filter(plugin) => filters.push(step.with(plugin.clone())),
                Plugin::Detector(plugin) => filters.push(step.with(plugin.clone() as _)),
                Plugin::Scorer(plugin) => scorers.push((step.with(plugin.clone()), weight)),
                Plugin::SessionGate(plugin) => {
                    scorers.push((step.with(plugin.clone() as _), weight))
                }
                Plugin::FilterAndScorer(plugin) => {
                    filters.push(step.with(plugin.clone() as _));
                    if declared.choice != PolicyChoice::Usher {
                        scorers.push((step.with(plugin.clone() as _), weight));
                    }
                }
                Plugin::Picker(plugin) => picker = Some(step.with(plugin.clone())),
                _ => {}
            }
        }
        let stage =
            handler.stage_of(position).unwrap_or_else(|| draft.stage_by_filter(drafts, declared));
        Some(Profile { name: draft.name.as_str().into(), stage, filters, scorers, picker: picker? })
    };
    drafts.iter().enumerate().map(finish_one).collect()
}
