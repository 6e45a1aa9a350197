//! The producers, which upstream treats as plugins. Here they are specs for typed data, which is
//! computed only if something reads it.

mod burst;
mod exact;
mod index;
mod latency;
mod load;
mod media;
mod tokenizer;

use index::{Index, IndexSettings};

use super::{
    declarations::{Class, Declaration, Declarations},
    kinds::*,
};
use crate::core::{
    index::IndexSpec,
    payload::MediaCosts,
    plugins::{Attributes, ENCODER_PRODUCER, ENCODER_SCORER, Inputs, PREFIX_SCORER},
    scheduler::{IndexRef, LoadRef, LoadSpec, PredictorRef, PredictorSpec},
};
use crate::router::tokenizer::TokenizerSpec;
use crate::sources::kv_events;
use crate::support::yaml::{Fields, Report, suggestion};

const PREFIX_KEY: &str = "prefixMatchInfoProducerName";
const LOAD_KEY: &str = "inFlightLoadProducerName";

/// What the policy reads, and the background work that feeds it.
pub struct Produced {
    pub indexes: Vec<IndexSpec>,
    pub loads: Vec<LoadSpec>,
    pub predictors: Vec<PredictorSpec>,
    /// The index that sizes the backlog.
    pub backlog_index: Option<usize>,
    pub media: MediaCosts,
    pub tokenizer: Option<TokenizerSpec>,
    pub events: Option<kv_events::Settings>,
}

pub struct Producers {
    /// Names that were refused already, so that a reference to one is no second mistake.
    refused: Vec<String>,
    attributes: Attributes,
    /// The name and type of each plugin that has a role.
    plugins: Vec<(String, &'static str)>,
    /// The types of those that another plugin names as its producer.
    named_kinds: Vec<&'static str>,
    declared: Vec<Index>,
    /// Positions in `declared`, in the order of the policy's indexes.
    used: Vec<usize>,
    backlog_index: Option<usize>,
    loads: Vec<LoadSpec>,
    predictors: Vec<PredictorSpec>,
    media: MediaCosts,
    tokenizer: Option<TokenizerSpec>,
}

impl Producers {
    pub fn read(declarations: &mut Declarations) -> Self {
        let reads_default = |d: &Declaration| {
            let name = d.parameters.peek("producerName").filter(|name| !name.is_empty());
            d.is(ENCODER_SCORER) && name.is_none_or(|name| name == ENCODER_PRODUCER)
        };
        if declarations.all.iter().any(reads_default)
            && declarations.position(ENCODER_PRODUCER).is_none()
        {
            declarations.add_default(ENCODER_PRODUCER);
        }
        let with_role = |d: &Declaration| match d.class {
            Class::Scheduling(kind) => Some((d.name.clone(), kind.names[0])),
            _ => None,
        };
        let refused = declarations.all.iter().filter(|d| matches!(d.class, Class::Absent));
        let mut producers = Self {
            refused: refused.map(|declaration| declaration.name.clone()).collect(),
            attributes: declarations.attributes.clone(),
            plugins: declarations.all.iter().filter_map(with_role).collect(),
            named_kinds: Vec::new(),
            declared: Vec::new(),
            used: Vec::new(),
            backlog_index: None,
            loads: Vec::new(),
            predictors: Vec::new(),
            media: MediaCosts::default(),
            tokenizer: None,
        };
        for declaration in &mut declarations.all {
            if declaration.is(PREFIX) {
                let settings = index::read(&mut declaration.parameters, false);
                producers.declare(&declaration.name, declaration.line, settings);
            } else if declaration.is(BURST) {
                let Declaration { name, line, parameters, .. } = declaration;
                let position = producers.declare(name, *line, IndexSettings::default());
                producers.declared[position].burst = Some(burst::read(name, parameters));
            } else if declaration.is(TOKENS) {
                producers.media = media::read(&mut declaration.parameters);
                producers.tokenizer =
                    tokenizer::read(&declaration.name, &mut declaration.parameters);
            }
        }
        producers.read_exact(declarations);
        for scorer in
            declarations.all.iter_mut().filter(|declaration| declaration.is(PREFIX_SCORER))
        {
            producers.take_settings_from_scorer(&mut scorer.parameters);
        }
        for declaration in declarations.all.iter_mut().filter(|d| d.is(LATENCY)) {
            producers.read_predictor(&declaration.name, &mut declaration.parameters);
        }
        producers.read_loads(declarations);
        producers
    }

    /// Adds an approximate index, and returns its position in `declared`.
    fn declare(&mut self, name: &str, line: u64, settings: IndexSettings) -> usize {
        self.declared.push(Index { name: name.into(), line, settings, events: None, burst: None });
        self.declared.len() - 1
    }

    fn exact_position(&self) -> Option<usize> {
        self.declared.iter().position(|index| index.events.is_some())
    }

    /// Whether some plugin names a producer of this type.
    pub fn is_named(&self, kind: &str) -> bool {
        self.named_kinds.contains(&kind)
    }

    pub fn finish(mut self, report: &Report) -> Produced {
        // A load discounts the default index's matches, if there is such an index at all.
        let default = self.declared.iter().position(|index| index.name == PREFIX);
        let default = default.map(|position| self.use_index(position).0);
        self.loads.iter_mut().for_each(|load| load.index = load.index.or(default));

        for (position, index) in self.declared.iter().enumerate() {
            if !self.used.contains(&position) {
                report.note(index.line, format!("{} has no effect: nothing reads it", index.name));
            }
        }
        let spec = |(at, &position): (usize, &usize)| {
            self.declared[position].spec(self.backlog_index == Some(at))
        };
        let exact = self.exact_position().filter(|position| self.used.contains(position));
        let exact = exact.map(|position| &self.declared[position]);
        if let Some(index) = exact.filter(|_| self.tokenizer.is_none()) {
            let name = &index.name;
            let message =
                format!("{name} only approximates: it needs {TOKENS} with vllm and modelName");
            report.note(index.line, message);
        }
        Produced {
            indexes: self.used.iter().enumerate().map(spec).collect(),
            events: exact.and_then(|index| index.events.clone()),
            loads: self.loads,
            predictors: self.predictors,
            backlog_index: self.backlog_index.or(default),
            media: self.media,
            tokenizer: self.tokenizer,
        }
    }

    fn use_index(&mut self, position: usize) -> IndexRef {
        IndexRef(self.used.iter().position(|&used| used == position).unwrap_or_else(|| {
            self.used.push(position);
            self.used.len() - 1
        }))
    }

    fn report_unknown(&self, fields: &Fields, key: &str, name: &str, known: Vec<&str>) {
        if !self.refused.iter().any(|refused| refused == name) {
            let hint = suggestion(name, known);
            fields.error(key, format_args!("{name:?} is not a producer of that kind{hint}"));
        }
    }
}

impl Inputs for Producers {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn prefix(&mut self, parameters: &mut Fields) -> IndexRef {
        let name = parameters.text(PREFIX_KEY).unwrap_or(PREFIX.into());
        let position =
            self.declared.iter().position(|index| index.name == name).unwrap_or_else(|| {
                if name != PREFIX {
                    let known = self.declared.iter().map(|index| &*index.name).collect();
                    self.report_unknown(parameters, PREFIX_KEY, &name, known);
                }
                self.declare(&name, parameters.line, IndexSettings::default())
            });
        self.use_index(position)
    }

    fn exact_prefix(&mut self, parameters: &mut Fields) -> IndexRef {
        match self.exact_position() {
            Some(position) => self.use_index(position),
            None => self.prefix(parameters),
        }
    }

    fn tiered_prefix(&mut self, parameters: &mut Fields) -> IndexRef {
        let is_named = parameters.has(PREFIX_KEY);
        let index = if is_named { self.prefix(parameters) } else { self.exact_prefix(parameters) };
        if Some(self.used[index.0]) != self.exact_position() {
            parameters.error(PREFIX_KEY, format_args!("must name a {PRECISE}, for its tiers"));
        }
        index
    }

    fn producer_name(
        &mut self,
        parameters: &mut Fields,
        key: &'static str,
        kind: &str,
    ) -> Option<String> {
        let name = parameters.text(key)?;
        let of_kind = || self.plugins.iter().filter(|(_, found)| *found == kind);
        match of_kind().find(|(found, _)| *found == name) {
            Some(&(_, kind)) => self.named_kinds.push(kind),
            None => {
                let known = of_kind().map(|(name, _)| &**name).collect();
                self.report_unknown(parameters, key, &name, known);
            }
        }
        Some(name)
    }

    fn backlog_prefix(&mut self, parameters: &mut Fields) -> IndexRef {
        let is_named = parameters.has(PREFIX_KEY);
        let index = if is_named { self.prefix(parameters) } else { self.exact_prefix(parameters) };
        self.backlog_index.get_or_insert(index.0);
        index
    }

    fn predictor(&mut self, parameters: &mut Fields) -> PredictorRef {
        self.find_predictor(parameters)
    }

    fn load(&mut self, parameters: &mut Fields) -> LoadRef {
        let name = parameters.text(LOAD_KEY).unwrap_or(LOAD.into());
        LoadRef(self.loads.iter().position(|load| *load.name == name).unwrap_or_else(|| {
            let known = self.loads.iter().map(|load| &*load.name).collect();
            self.report_unknown(parameters, LOAD_KEY, &name, known);
            0
        }))
    }
}
