//! The `plugins` list: what each name stands for.

use super::{
    PolicyChoice,
    kinds::{self, SUPPORT},
    unsupported,
};
use crate::core::plugins::{self, Attributes, Kind, Role};
use crate::support::yaml::{Fields, Report, suggestion};

#[derive(Clone, Copy)]
pub enum Class {
    Scheduling(&'static Kind),
    /// A plugin type from [`SUPPORT`] or a queue policy, by its current name.
    Support(&'static str),
    /// A plugin that is left out of the policy; the report says why.
    Absent,
}

pub struct Declaration<'a> {
    pub name: String,
    pub line: u64,
    pub class: Class,
    pub parameters: Fields<'a>,
    /// Whether usher added it because the config left it out.
    pub is_default: bool,
}

impl Declaration<'_> {
    pub fn is(&self, kind: &str) -> bool {
        match self.class {
            Class::Scheduling(found) => found.names[0] == kind,
            Class::Support(found) => found == kind,
            Class::Absent => false,
        }
    }

    pub fn is_picker(&self) -> bool {
        matches!(self.role(), Some(Role::Picker(_)))
    }

    pub fn is_detector(&self) -> bool {
        matches!(self.role(), Some(Role::Detector(_) | Role::SessionGate(_)))
            || self.is(kinds::MAX_DETECTOR)
    }

    pub fn is_absent(&self) -> bool {
        matches!(self.class, Class::Absent)
    }

    pub fn role(&self) -> Option<Role> {
        match self.class {
            Class::Scheduling(kind) => Some(kind.role),
            _ => None,
        }
    }
}

pub struct Declarations<'a> {
    pub all: Vec<Declaration<'a>>,
    pub choice: PolicyChoice,
    /// Whether `--policy=usher` replaced any plugin.
    pub has_displaced: bool,
    /// Whether flow control is on.
    pub queues: bool,
    /// What the data layer gives to endpoints, once that has been read.
    pub attributes: Attributes,
    pub report: &'a Report,
}

impl<'a> Declarations<'a> {
    pub fn read(document: &mut Fields<'a>, choice: PolicyChoice, queues: bool) -> Self {
        let mut declared = Self {
            all: Vec::new(),
            choice,
            has_displaced: false,
            queues,
            attributes: Attributes::default(),
            report: document.report,
        };
        let mut displaced = Vec::new();
        let entries = document.children("plugins");
        let has_exact_producer = entries.iter().any(|e| e.peek("type") == Some(kinds::PRECISE));
        for mut entry in entries {
            let (kind, name) = (entry.required_text("type"), entry.text("name"));
            let mut parameters = entry.child("parameters").lenient();
            let line = entry.line_of("type");
            let class = match &kind {
                Some(kind) if choice == PolicyChoice::Usher && is_displaced(kind) => {
                    displaced.push(kind.clone());
                    // A replaced picker keeps its number of fallbacks, which the gateway relies on.
                    if kind.ends_with("-picker") {
                        parameters.ignore_the_rest();
                        Class::Scheduling(plugins::kind_of(plugins::MAX_SCORE_PICKER))
                    } else if kind == plugins::PRECISE_SCORER && !has_exact_producer {
                        Class::Support(kinds::PRECISE)
                    } else {
                        Class::Absent
                    }
                }
                Some(kind) => classify(kind, line, queues, entry.report),
                None => Class::Absent,
            };
            if matches!(class, Class::Absent) {
                parameters.ignore_the_rest();
            }
            let Some(name) = name.or(kind) else { continue };
            if declared.position(&name).is_some() {
                let problem = format!("{name:?} is declared twice; give each its own name");
                entry.report.error(line, problem);
            }
            declared.all.push(Declaration { name, line, class, parameters, is_default: false });
        }
        declared.has_displaced = !displaced.is_empty();
        if declared.has_displaced {
            let message = format!("--policy=usher takes the place of {}", displaced.join(", "));
            declared.report.note(document.line_of("plugins"), message);
        }
        declared
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.all.iter().position(|declaration| declaration.name == name)
    }

    /// Declares a plugin that the config left out, and returns its position.
    pub fn add_default(&mut self, kind: &'static str) -> usize {
        let class = plugins::find(kind).map_or(Class::Support(kind), Class::Scheduling);
        let parameters = Fields::empty(1, self.report);
        let name = kind.into();
        self.all.push(Declaration { name, line: 1, class, parameters, is_default: true });
        self.all.len() - 1
    }

    /// The position of the plugin that `key` names, or `None` with an error in the report. `what`
    /// describes the plugins that `fits` accepts.
    pub fn resolve(
        &self,
        fields: &mut Fields,
        key: &'static str,
        what: &str,
        fits: impl Fn(&Declaration) -> bool,
    ) -> Option<usize> {
        let name = fields.required_text(key)?;
        let Some(position) = self.position(&name) else {
            let hint = suggestion(&name, self.all.iter().map(|declaration| &*declaration.name));
            fields.error(key, format_args!("{name:?} is not declared under plugins{hint}"));
            return None;
        };
        match &self.all[position] {
            Declaration { class: Class::Absent, .. } => None,
            declaration if fits(declaration) => Some(position),
            _ => {
                fields.error(key, format_args!("{name:?} is not {what}"));
                None
            }
        }
    }
}

/// Whether `--policy=usher` replaces this plugin type. An unknown type is classified by its name.
fn is_displaced(kind: &str) -> bool {
    match plugins::find(kind) {
        _ if [kinds::LATENCY, plugins::SLO_ADMITTER].contains(&kind) => true,
        Some(known)
            if [plugins::COST_SCORER, plugins::MAX_SCORE_PICKER].contains(&known.names[0]) =>
        {
            false
        }
        Some(known) => {
            matches!(
                known.role,
                Role::Scorer(_) | Role::Picker(_) | Role::AffinityFilter(_) | Role::SessionGate(_)
            )
        }
        None => {
            kind.ends_with("-scorer") || kind.ends_with("-picker") || unsupported::is_latency(kind)
        }
    }
}

fn classify(kind: &str, line: u64, queues: bool, report: &Report) -> Class {
    if let Some(known) = plugins::find(kind) {
        return Class::Scheduling(known);
    }
    if let Some(names) = SUPPORT.iter().find(|names| names.contains(&kind)) {
        return Class::Support(names[0]);
    }
    let queue_policy = kinds::POLICIES.into_iter().find(|&policy| policy == kind);
    if let Some(policy) = queue_policy.filter(|_| queues) {
        return Class::Support(policy);
    }
    if !queues && (queue_policy.is_some() || unsupported::is_queue_policy(kind)) {
        report.note(line, format!("{kind} has no effect without the flowControl feature gate"));
    } else if let Some(advice) = unsupported::advice(kind) {
        report.error(line, format!("usher lacks the plugin {kind}: {advice}"));
    } else {
        let scheduling = plugins::CATALOGUE.iter().map(|kind| kind.names[0]);
        let support = SUPPORT.iter().map(|names| names[0]).chain(kinds::POLICIES);
        let hint = suggestion(kind, scheduling.chain(support));
        report.error(line, format!("unknown plugin type {kind:?}{hint}"));
    }
    Class::Absent
}
