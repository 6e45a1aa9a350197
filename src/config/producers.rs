//! The producers, which upstream treats as plugins. Here they are specs for typed data, which is
//! computed only if something reads it.

mod burst;
mod exact;
mod latency;
mod media;

use std::sync::Arc;

use super::{
    declarations::{Class, Declaration, Declarations},
    kinds::*,
};
use crate::core::{
    index::{Extent, IndexSpec, MAX_BLOCK_TOKENS, MIN_BLOCK_TOKENS},
    payload::MediaCosts,
    plugins::{
        Attributes, ENCODER_PRODUCER, ENCODER_SCORER, Inputs, PRECISE_SCORER, PREFIX_SCORER,
    },
    scheduler::{IndexRef, LoadRef, LoadSpec, OutputEstimate, PredictorRef, PredictorSpec},
};
use crate::router::tokenizer::TokenizerSpec;
use crate::sources::kv_events;
use crate::support::yaml::{Fields, Report, suggestion};

const PREFIX_KEY: &str = "prefixMatchInfoProducerName";
const LOAD_KEY: &str = "inFlightLoadProducerName";

/// usher's default cache capacity. Too large a guess costs far less than too small a one.
const OWN_CAPACITY: Extent = Extent::Tokens(500_000);
const UPSTREAM_CAPACITY: Extent = Extent::Blocks(31_250);
const UPSTREAM_REACH: Extent = Extent::Tokens(131_072);

/// One index's configured settings. Their defaults depend on which plugin reads the index.
#[derive(Clone, Debug, Default, PartialEq)]
struct IndexSettings {
    auto_tune: Option<bool>,
    block_tokens: Option<u32>,
    capacity: Option<u64>,
    reach: Option<Option<Extent>>,
}

struct Index {
    name: String,
    line: u64,
    settings: IndexSettings,
    events: Option<kv_events::Settings>,
    burst: Option<IndexSpec>,
}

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
                let settings = read_index(&mut declaration.parameters, false);
                producers.declare(&declaration.name, declaration.line, settings);
            } else if declaration.is(BURST) {
                let Declaration { name, line, parameters, .. } = declaration;
                let position = producers.declare(name, *line, IndexSettings::default());
                producers.declared[position].burst = Some(burst::read(name, parameters));
            } else if declaration.is(TOKENS) {
                producers.media = media::read(&mut declaration.parameters);
                producers.tokenizer =
                    exact::read_tokenizer(&declaration.name, &mut declaration.parameters);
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
        // Autoscalers read the gauges of the default producer, so it is there under every policy.
        if !declarations.all.iter().any(|d| d.is(LOAD) && d.name == LOAD) {
            declarations.add_default(LOAD);
        }
        let buckets_line = declarations.all.iter().find(|d| d.is(OUTPUT_BUCKETS)).map(|d| d.line);
        for Declaration { name, parameters, .. } in
            declarations.all.iter_mut().filter(|d| d.is(LOAD))
        {
            let load = producers.read_load(name, parameters, buckets_line.is_some());
            producers.loads.push(load);
        }
        if let Some(line) =
            buckets_line.filter(|_| producers.loads.iter().all(|l| l.output.is_none()))
        {
            let message =
                format!("{OUTPUT_BUCKETS} has no effect without addEstimatedOutputTokens");
            declarations.report.note(line, message);
        }
        producers
    }

    /// Reads the exact index's declaration. A producer's takes precedence over a scorer's.
    fn read_exact(&mut self, declarations: &mut Declarations) {
        for kind in [PRECISE, PRECISE_SCORER] {
            for Declaration { name, line, parameters, .. } in
                declarations.all.iter_mut().filter(|d| d.is(kind))
            {
                let events = Some(exact::read(parameters));
                match self.exact_position() {
                    None => {
                        let position = self.declare(name, *line, IndexSettings::default());
                        self.declared[position].events = events;
                    }
                    Some(_) if kind == PRECISE => {
                        parameters.report.error(*line, "there can be only one exact index")
                    }
                    Some(_) => {
                        let message =
                            format!("{name} reads the exact index that is declared already");
                        parameters.report.note(*line, message);
                    }
                }
            }
        }
    }

    /// Adds an approximate index, and returns its position in `declared`.
    fn declare(&mut self, name: &str, line: u64, settings: IndexSettings) -> usize {
        self.declared.push(Index { name: name.into(), line, settings, events: None, burst: None });
        self.declared.len() - 1
    }

    fn exact_position(&self) -> Option<usize> {
        self.declared.iter().position(|index| index.events.is_some())
    }

    /// Older configs have the index's parameters on its scorer.
    fn take_settings_from_scorer(&mut self, parameters: &mut Fields) {
        let settings = read_index(parameters, true);
        if settings == IndexSettings::default() {
            return;
        }
        let name = parameters.peek(PREFIX_KEY).unwrap_or(PREFIX);
        if name == PREFIX && self.declared.iter().all(|index| index.name != PREFIX) {
            self.declare(PREFIX, parameters.line, settings);
        } else {
            let message = format!("the index's parameters have no effect here: {name} has its own");
            parameters.report.note(parameters.line, message);
        }
    }

    fn read_load(&mut self, name: &str, parameters: &mut Fields, has_buckets: bool) -> LoadSpec {
        parameters.no_effect("syncCrossReplicaState", super::data_layer::SHARED_BY_FLAG);
        let estimate = OutputEstimate {
            ratio: (!has_buckets).then(|| parameters.number_or("outputRatio", 0.0..=f64::MAX, 1.5)),
            cap: parameters.count("maxEstimatedOutputTokens"),
        };
        let adds_output = parameters.flag_or("addEstimatedOutputTokens", false);
        for key in ["outputRatio", "maxEstimatedOutputTokens"].into_iter().filter(|_| !adds_output)
        {
            parameters.no_effect(key, "addEstimatedOutputTokens is false");
        }
        if adds_output && has_buckets {
            parameters.no_effect("outputRatio", "outlen-bucket estimates the output");
        } else if adds_output && !parameters.has("outputRatio") {
            let message = "each reply is taken as 1.5 times its prompt, where Router v1.0.0 takes \
                           1,000 tokens; declare outlen-bucket for its estimates";
            parameters.report.note(parameters.line_of("addEstimatedOutputTokens"), message);
        }
        LoadSpec {
            name: name.into(),
            index: parameters.has(PREFIX_KEY).then(|| self.prefix(parameters).0),
            output: adds_output.then_some(estimate),
        }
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

impl Index {
    fn spec(&self, serves_own_policy: bool) -> IndexSpec {
        if let Some(burst) = &self.burst {
            return burst.clone();
        }
        let IndexSettings { auto_tune, block_tokens, capacity, reach } = self.settings;
        let follows_engine = auto_tune.unwrap_or(true);
        let (usual_capacity, usual_reach) = match serves_own_policy || self.events.is_some() {
            true => (OWN_CAPACITY, None),
            false => (UPSTREAM_CAPACITY, Some(UPSTREAM_REACH)),
        };
        IndexSpec {
            name: Arc::from(&*self.name),
            block_tokens: block_tokens.unwrap_or(MIN_BLOCK_TOKENS),
            follows_engine_blocks: follows_engine && !serves_own_policy,
            follows_engine_capacity: follows_engine,
            follows_engine_hits: serves_own_policy,
            capacity: capacity.map_or(usual_capacity, Extent::Blocks),
            reach: reach.unwrap_or(usual_reach),
            exact: self.events.as_ref().map(|events| Arc::clone(&events.index)),
            burst: None,
        }
    }
}

fn read_index(parameters: &mut Fields, is_on_scorer: bool) -> IndexSettings {
    let sizes = ["blockSizeTokens", "blockSize", "hashBlockSize"]
        .map(|key| Some((key, parameters.positive(key)?)));
    let block_tokens = sizes.into_iter().flatten().next().map(|(key, asked)| {
        let tokens = asked.clamp(MIN_BLOCK_TOKENS.into(), MAX_BLOCK_TOKENS.into());
        if tokens != asked {
            let message = format!(
                "{key} is {asked}, but blocks of {tokens} tokens are used: the nearest allowed"
            );
            parameters.report.note(parameters.line_of(key), message);
        }
        tokens as u32
    });

    let tokens = parameters.count("maxPrefixTokensToMatch");
    let blocks = parameters.count("maxPrefixBlocksToMatch");
    let in_blocks = |blocks| (blocks > 0).then_some(Extent::Blocks(blocks));
    let reach = match (tokens, blocks) {
        (Some(0), blocks) => Some(in_blocks(blocks.unwrap_or(2048))),
        // Only the older picker takes parameters on the scorer, and it has no default in tokens.
        (None, Some(blocks)) if is_on_scorer => Some(in_blocks(blocks)),
        _ => {
            let reason = "it counts only if maxPrefixTokensToMatch is 0";
            parameters.no_effect("maxPrefixBlocksToMatch", reason);
            tokens.map(|tokens| Some(Extent::Tokens(tokens)))
        }
    };
    let auto_tune = parameters.flag("autoTune");
    let capacity = parameters.positive("lruCapacityPerServer");
    IndexSettings { auto_tune, block_tokens, capacity, reach }
}
