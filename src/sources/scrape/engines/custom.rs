//! Engines whose metric names the user gives.

use super::{
    Engine, engine_names,
    family::{Families, Family},
    mappings, read_page,
};
use crate::core::pool::{Labels, Reading};
use crate::sources::scrape::{
    CustomMetric,
    exposition::{Sample, sample_lines, split_name},
};

const ENGINE_LABELS: [&str; 2] =
    ["llm-d.ai/engine-type", "inference.networking.k8s.io/engine-type"];

/// `name` or `name{label=value,...}`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MetricSpec {
    name: String,
    labels: Vec<(String, String)>,
}

impl MetricSpec {
    pub const SYNTAX: &str = "a metric, as name or name{label=value}";

    /// The inner `None` is an empty spec, which turns the metric off. Quotes are optional, and some
    /// charts put a pair around the whole.
    pub fn parse(text: &str) -> Option<Option<Self>> {
        let unquoted = |text: &str| text.trim().trim_matches('"').to_owned();
        let text = unquoted(text);
        let (name, rest) = split_name(&text);
        let inside = match rest.trim() {
            "" => "",
            rest => rest.strip_prefix('{').filter(|_| !name.is_empty())?.strip_suffix('}')?,
        };
        let pairs = inside.split(',').filter(|pair| !pair.trim().is_empty());
        let label =
            |pair: &str| pair.split_once('=').map(|(key, value)| (unquoted(key), unquoted(value)));
        let labels = pairs.map(label).collect::<Option<_>>()?;
        Some((!name.is_empty()).then(|| Self { name: name.into(), labels }))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn selects(&self, sample: &Sample) -> bool {
        self.labels.iter().all(|(key, value)| sample.label(key) == **value)
    }

    pub fn is_named(&self, name: &str) -> bool {
        let alike = |byte: u8| if byte == b':' { b'_' } else { byte };
        name.len() == self.name.len() && name.bytes().map(alike).eq(self.name.bytes().map(alike))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CustomEngine {
    pub waiting: Option<MetricSpec>,
    pub running: Option<MetricSpec>,
    pub kv_usage: Option<MetricSpec>,
    pub lora: Option<MetricSpec>,
    pub cache_info: Option<MetricSpec>,
    pub block_size: Option<MetricSpec>,
    pub block_count: Option<MetricSpec>,
    pub block_size_label: Option<String>,
    pub block_count_label: Option<String>,
    pub custom_metrics: Vec<CustomMetric>,
}

impl CustomEngine {
    fn specs(&self) -> impl Iterator<Item = &MetricSpec> {
        let Self { waiting, running, kv_usage, lora, cache_info, block_size, block_count, .. } =
            self;
        [waiting, running, kv_usage, lora, cache_info, block_size, block_count]
            .into_iter()
            .flatten()
    }

    fn read(&self, page: &str) -> Reading {
        let mut families = Families::default();
        for (name, rest) in sample_lines(page) {
            if let Some(spec) = self.specs().find(|spec| spec.is_named(name))
                && let Some((sample, _)) = Sample::parse(rest)
            {
                families.push(&spec.name, sample);
            }
        }
        let series = |spec: &Option<MetricSpec>| {
            let Some(spec) = spec else { return Family::default() };
            let selected =
                spec.labels.iter().fold(families.get(&spec.name), |all, (k, v)| all.with(k, v));
            mappings::per_scheduler(selected)
        };
        let info = |label: &Option<String>, usual| {
            series(&self.cache_info).valued_by(label.as_deref().unwrap_or(usual)).max()
        };
        let block_tokens =
            series(&self.block_size).max().or(info(&self.block_size_label, "block_size"));
        let blocks =
            series(&self.block_count).sum().or(info(&self.block_count_label, "num_gpu_blocks"));
        Reading {
            waiting: series(&self.waiting).sum(),
            running: series(&self.running).sum(),
            kv_usage: series(&self.kv_usage).mean_share(),
            capacity_tokens: mappings::product(blocks, block_tokens),
            block_tokens,
            lora: mappings::adapters(&series(&self.lora)),
            ..Reading::default()
        }
    }
}

/// Chooses between the user's names and those that usher knows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extraction {
    /// The endpoint label that names its engine.
    pub label: Option<String>,
    pub default_engine: Option<String>,
    pub engines: Vec<(String, CustomEngine)>,
    /// Whether the page has DCGM's figures.
    pub reads_gpu: bool,
}

impl Extraction {
    /// The engine that an endpoint's labels name.
    pub fn labelled<'a>(&self, labels: &'a Labels) -> Option<&'a String> {
        let keys = [self.label.as_deref().unwrap_or(ENGINE_LABELS[0]), ENGINE_LABELS[1]];
        keys.iter().find_map(|&key| labels.get(key).filter(|name| !name.is_empty()))
    }

    /// The entry for an endpoint's label or, if that names no engine at all, the default one.
    pub fn engine_of(&self, labels: &Labels) -> Option<&CustomEngine> {
        let names = || engine_names().chain(self.engines.iter().map(|(name, _)| &**name));
        let labelled = self.labelled(labels).filter(|name| names().any(|known| known == *name));
        let name = labelled.or(self.default_engine.as_ref()).map_or("vllm", |name| name);
        self.engines.iter().find(|(known, _)| known == name).map(|(_, engine)| engine)
    }

    pub fn read(&self, page: &str, labels: &Labels) -> Option<(Engine, Reading)> {
        let read_as = |name: &str| {
            let (_, engine) = self.engines.iter().find(|(known, _)| known == name)?;
            Some((Engine::Configured, engine.read(page)))
        };
        let labelled = self.labelled(labels);
        let has_values = |(_, reading): &(Engine, Reading)| *reading != Reading::default();
        match read_as(labelled.or(self.default_engine.as_ref()).map_or("vllm", |name| name)) {
            Some(found) if has_values(&found) => Some(completed(found, read_page(page))),
            Some(_) if labelled.is_some() => None,
            // The default is only a guess at an unlabelled endpoint, which its page can overrule.
            _ => read_page(page).map(|usual| match read_as(usual.0.name()) {
                Some(found) => completed(found, Some(usual)),
                None => usual,
            }),
        }
    }
}

/// Adds what a config has no names for, such as whether the engine sleeps.
fn completed(
    (engine, named): (Engine, Reading),
    usual: Option<(Engine, Reading)>,
) -> (Engine, Reading) {
    let Reading { waiting, running, kv_usage, capacity_tokens, block_tokens, lora, .. } = named;
    let usual = usual.map(|(_, reading)| reading).unwrap_or_default();
    (engine, Reading { waiting, running, kv_usage, capacity_tokens, block_tokens, lora, ..usual })
}

/// One metric flag. The outer `None` keeps what was read; the inner turns the metric off.
type Rename = Option<Option<MetricSpec>>;

/// The metric names that flags override.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Renames {
    pub waiting: Rename,
    pub running: Rename,
    pub kv_usage: Rename,
    pub lora: Rename,
    pub cache_info: Rename,
}

impl Renames {
    pub fn names(&self) -> Vec<String> {
        let Self { waiting, running, kv_usage, lora, cache_info } = self;
        let specs = [waiting, running, kv_usage, lora, cache_info].into_iter().flatten().flatten();
        specs.map(|spec| spec.name.clone()).collect()
    }

    /// Charts name some metrics that engines no longer have, so one that is absent changes nothing.
    pub fn apply(&self, page: &str, found: Option<(Engine, Reading)>) -> Option<(Engine, Reading)> {
        fn choose<T>(flag: &Rename, named: Option<T>, usual: Option<T>) -> Option<T> {
            named.or(usual).filter(|_| !matches!(flag, Some(None)))
        }
        if *self == Self::default() {
            return found;
        }
        let Self { waiting, running, kv_usage, lora, cache_info } = self;
        let named = CustomEngine {
            waiting: waiting.clone().flatten(),
            running: running.clone().flatten(),
            kv_usage: kv_usage.clone().flatten(),
            lora: lora.clone().flatten(),
            cache_info: cache_info.clone().flatten(),
            ..CustomEngine::default()
        }
        .read(page);
        let (engine, usual) = found.or_else(|| {
            (named != Reading::default()).then(|| (Engine::Configured, Reading::default()))
        })?;
        let reading = Reading {
            waiting: choose(waiting, named.waiting, usual.waiting),
            running: choose(running, named.running, usual.running),
            kv_usage: choose(kv_usage, named.kv_usage, usual.kv_usage),
            lora: choose(lora, named.lora, usual.lora),
            capacity_tokens: choose(cache_info, named.capacity_tokens, usual.capacity_tokens),
            block_tokens: choose(cache_info, named.block_tokens, usual.block_tokens),
            ..usual
        };
        Some((engine, reading))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn specs_are_read_with_or_without_quotes() {
        let parsed = |text| MetricSpec::parse(text).unwrap().unwrap();
        assert_eq!(parsed("\"a:b{x=1, y=2}\""), parsed(r#"a:b{x="1",y="2"}"#));
        assert_eq!(["", "\"\""].map(MetricSpec::parse), [Some(None), Some(None)]);
        assert_eq!(["a{x}", "a{x=1", "{x=1}", "a b"].map(MetricSpec::parse), [const { None }; 4]);
    }

    #[test]
    fn flags_replace_or_turn_off_single_metrics() {
        let renames = Renames {
            waiting: MetricSpec::parse("jobs"),
            running: MetricSpec::parse(""),
            kv_usage: MetricSpec::parse("absent"),
            ..Renames::default()
        };
        let page =
            "jobs 3\nsglang:num_queue_reqs 1\nsglang:num_running_reqs 2\nsglang:token_usage 0.5";
        let (_, reading) = renames.apply(page, read_page(page)).unwrap();
        let Reading { waiting, running, kv_usage, .. } = reading;
        assert_eq!((waiting, running, kv_usage), (Some(3), None, Some(0.5)));
        assert_eq!(renames.apply("jobs 4", None).unwrap().1.waiting, Some(4));
        assert_eq!(renames.apply("other 4", None), None);
    }

    #[test]
    fn an_engine_with_configured_names_is_still_seen_to_sleep() {
        let waiting = MetricSpec::parse("jobs").unwrap();
        let engines = vec![("vllm".into(), CustomEngine { waiting, ..Default::default() })];
        let page = "jobs 3\nvllm:engine_sleep_state{sleep_state=\"awake\"} 0";
        let found = Extraction { engines, ..Default::default() }.read(page, &Labels::new());
        let (_, Reading { waiting, halted, .. }) = found.unwrap();
        assert_eq!((waiting, halted), (Some(3), Some("is asleep")));
    }

    #[test]
    fn the_label_then_the_default_then_the_page_decides() {
        let waiting = MetricSpec::parse("jobs{state=queued}").unwrap();
        let engines = vec![("mine".into(), CustomEngine { waiting, ..Default::default() })];
        let mut extraction = Extraction { engines, ..Default::default() };
        let ours =
            "jobs{state=\"queued\",gpu=\"0\"} 1\njobs{state=\"queued\",gpu=\"1\"} 2\njobs 9\n";
        let (theirs, both) = ("sglang:num_queue_reqs 7", format!("{ours}sglang:num_queue_reqs 7"));
        let labelled = Labels::from([(ENGINE_LABELS[0].into(), "mine".into())]);
        let waiting = |how: &Extraction, page: &str, labels| {
            how.read(page, labels).and_then(|(_, r)| r.waiting)
        };
        let none = Labels::new();

        assert_eq!(waiting(&extraction, &both, &labelled), Some(3));
        assert_eq!(waiting(&extraction, theirs, &labelled), None);
        assert_eq!(waiting(&extraction, &both, &none), Some(7));
        extraction.default_engine = Some("mine".into());
        assert_eq!(waiting(&extraction, &both, &none), Some(3));
        assert_eq!(waiting(&extraction, theirs, &none), Some(7));
    }
}
