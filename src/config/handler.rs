//! The profile handlers, which say what each profile is for.

use super::{
    declarations::{Class, Declarations},
    kinds::*,
};
use crate::core::{
    plugins::{PREFIX_DECIDER, Role},
    scheduler::{Handler, HelperStage, Plugin, Stage, Step},
};
use crate::support::yaml::{Fields, suggestion};

const HANDLERS: [&str; 5] = [SINGLE, DISAGGREGATED, PREFILL_DECODE, BY_HEADER, DATA_PARALLEL];
/// What llm-d's coordinator sends, and what its older releases sent.
const PROFILE_HEADERS: [&str; 2] = ["x-llm-d-epp-profile", "epp-profile"];

/// A handler whose deciders are not built yet.
pub struct Draft {
    handler: Handler,
    /// Each helper's stage, its profile, and its decider's position among the declarations.
    helper_stages: Vec<(Stage, usize, Option<usize>)>,
}

impl Draft {
    /// A profile's stage. `None` if the handler does not determine it, or never runs the profile.
    pub fn stage_of(&self, profile: usize) -> Option<Stage> {
        let prefills = self.helper_stages.iter().any(|&(stage, ..)| stage == Stage::Prefill);
        match self.helper_stages.iter().find(|&&(_, helper, _)| helper == profile) {
            Some(&(stage, ..)) => Some(stage),
            None if !self.handler.headers.is_empty() || self.handler.main != Some(profile) => None,
            None => Some(if prefills { Stage::Decode } else { Stage::Whole }),
        }
    }

    pub fn runs(&self, profile: usize) -> bool {
        !self.handler.headers.is_empty() || self.stage_of(profile).is_some()
    }

    pub fn asks(&self, decider: usize) -> bool {
        self.helper_stages.iter().any(|&(.., asked)| asked == Some(decider))
    }

    pub fn finish(self, steps: &[Option<Step<Plugin>>]) -> Handler {
        let helper_stage = |(_, profile, decider): (_, _, Option<usize>)| HelperStage {
            profile,
            decider: decider.and_then(|position| steps[position].as_ref()).and_then(|step| {
                let Plugin::Decider(plugin) = &*step.plugin else { return None };
                Some(step.with(plugin.clone()))
            }),
        };
        let helper_stages = self.helper_stages.into_iter().map(helper_stage).collect();
        Handler { helper_stages, ..self.handler }
    }
}

struct Reader<'a, 'd> {
    parameters: Fields<'a>,
    declared: &'d Declarations<'a>,
    profiles: &'d [&'d str],
    draft: Draft,
}

pub fn read(declared: &mut Declarations, profiles: &[&str], profiles_line: u64) -> Draft {
    let report = declared.report;
    for headers in declared.all.iter_mut().filter(|declaration| declaration.is(HEADERS)) {
        headers.parameters.ignore_the_rest();
        let message =
            format!("{} has no effect: the profile handler sets the headers", headers.name);
        report.note(headers.line, message);
    }
    let mut handlers = declared.all.iter_mut().filter_map(|declaration| match declaration.class {
        Class::Support(kind) if HANDLERS.contains(&kind) => Some((kind, declaration)),
        _ => None,
    });
    let (kind, name, parameters) = match handlers.next() {
        Some((kind, found)) => {
            let emptied = Fields::empty(found.line, report);
            (kind, found.name.as_str().into(), std::mem::replace(&mut found.parameters, emptied))
        }
        None => (SINGLE, SINGLE.into(), Fields::empty(profiles_line, report)),
    };
    for (_, second) in handlers {
        second.parameters.ignore_the_rest();
        report.error(second.line, "there can be only one profile handler");
    }
    if profiles.len() > 1 && [SINGLE, DATA_PARALLEL].contains(&kind) {
        let problem =
            format!("{kind} runs one profile; several need {DISAGGREGATED} or {BY_HEADER}");
        report.error(profiles_line, problem);
    }

    let handler = Handler {
        name,
        kind,
        main: Some(0),
        headers: Vec::new(),
        helper_stages: Vec::new(),
        prefills_first: false,
        primary_port: None,
    };
    let draft = Draft { handler, helper_stages: Vec::new() };
    let mut reader = Reader { parameters, declared, profiles, draft };
    match kind {
        DISAGGREGATED => reader.read_disaggregated(),
        PREFILL_DECODE => reader.read_prefill_decode(),
        BY_HEADER => reader.read_by_header(),
        DATA_PARALLEL => reader.read_primary_port(Some(8000)),
        _ => {}
    }
    reader.draft
}

impl Reader<'_, '_> {
    fn read_disaggregated(&mut self) {
        let mut names = self.parameters.child("profiles");
        let mut deciders = self.parameters.child("deciders");
        let mut name = |stage: &'static str, flat| {
            let given = [names.text(stage), self.parameters.text(flat)];
            given.into_iter().flatten().next().unwrap_or(stage.into())
        };
        let decode = name("decode", "decodeProfile");
        let prefill = name("prefill", "prefillProfile");
        let encode = name("encode", "encodeProfile");
        let declared = self.declared;
        let mut decider = |stage, flat: &[&'static str]| {
            let older: Vec<_> =
                flat.iter().map(|key| decider_at(&mut self.parameters, key, declared)).collect();
            decider_at(&mut deciders, stage, declared).or(older.into_iter().flatten().next())
        };
        let encode_decider = decider("encode", &["encodeDeciderPluginName"]);
        let prefill_decider =
            decider("prefill", &["prefillDeciderPluginName", "deciderPluginName"]);
        let always_prefills =
            self.parameters.parsed("stageOrder", "decode-first or prefill-first", |text| {
                match &*text.to_lowercase().replace(['-', '_'], "") {
                    "" | "decode" | "decodefirst" => Some(false),
                    "prefill" | "prefillfirst" => Some(true),
                    _ => None,
                }
            }) == Some(true);
        if always_prefills && prefill_decider.is_some() {
            self.parameters
                .error("stageOrder", "prefill-first always prefills, so it takes no decider");
        }

        // Only topology makes one pick depend on the other. The usual order avoids failing pairs.
        self.draft.handler.prefills_first =
            always_prefills && declared.all.iter().any(|found| found.is(TOPOLOGY_EXTRACTOR));
        self.set_main(&decode);
        if encode_decider.is_some() {
            self.add_helper_stage(Stage::Encode, &encode, encode_decider);
        }
        if prefill_decider.is_some() || always_prefills {
            self.add_helper_stage(Stage::Prefill, &prefill, prefill_decider);
        }
    }

    fn read_prefill_decode(&mut self) {
        for key in ["prefixPluginType", "prefixPluginName", "prefixMatchInfoProducerName"] {
            self.parameters.no_effect(key, "the decider names the index that it reads");
        }
        let decider = match self.parameters.has("deciderPluginName") {
            true => decider_at(&mut self.parameters, "deciderPluginName", self.declared),
            false => self.declared.position(PREFIX_DECIDER).or_else(|| {
                let problem = format_args!("is required, unless {PREFIX_DECIDER} is declared");
                self.parameters.error("deciderPluginName", problem);
                None
            }),
        };
        let decode = self.parameters.text_or("decodeProfile", "decode");
        let prefill = self.parameters.text_or("prefillProfile", "prefill");
        self.set_main(&decode);
        self.add_helper_stage(Stage::Prefill, &prefill, decider);
        self.read_primary_port(None);
    }

    fn read_by_header(&mut self) {
        let header = self.parameters.header_name("headerName");
        self.draft.handler.headers =
            header.map_or_else(|| PROFILE_HEADERS.map(String::from).into(), |name| vec![name]);
        match self.parameters.text("defaultProfile") {
            Some(name) if self.profiles.len() > 1 => self.set_main(name.trim()),
            _ => self.draft.handler.main = self.position_of("decode"),
        }
    }

    fn read_primary_port(&mut self, default: Option<u16>) {
        let port = self.parameters.parsed("primaryPort", "a port number", |text| text.parse().ok());
        self.draft.handler.primary_port = port.or(default).filter(|&port| port != 0);
    }

    fn position_of(&self, name: &str) -> Option<usize> {
        self.profiles.iter().position(|profile| *profile == name)
    }

    fn set_main(&mut self, name: &str) {
        self.draft.handler.main = self.position_of(name);
        if self.draft.handler.main.is_none() {
            let hint = suggestion(name, self.profiles.iter().copied());
            let problem =
                format!("{} needs a profile named {name:?}{hint}", self.draft.handler.name);
            self.declared.report.error(self.parameters.line, problem);
        }
    }

    fn add_helper_stage(&mut self, stage: Stage, name: &str, decider: Option<usize>) {
        match self.position_of(name) {
            Some(profile) => self.draft.helper_stages.push((stage, profile, decider)),
            None => {
                let message =
                    format!("the {} stage never runs: no profile is named {name:?}", stage.name());
                self.declared.report.note(self.parameters.line, message);
            }
        }
    }
}

fn decider_at(fields: &mut Fields, key: &'static str, declared: &Declarations) -> Option<usize> {
    fields.text(key)?;
    declared
        .resolve(fields, key, "a decider", |found| matches!(found.role(), Some(Role::Decider(_))))
}
