//! The queue's part of the `flowControl` block, and the plugins that it names.

use std::{collections::BTreeMap, time::Duration};

use super::{
    declarations::{Class, Declaration, Declarations},
    kinds::*,
};
use crate::core::{
    flow_control::{
        BandRules, Ceilings, Fairness, Holdback, Limits, Ordering, Rules, ServiceRule, Strategy,
    },
    plugins::THUNDER_AGENT,
};
use crate::support::{text, yaml::Fields};

#[derive(Clone)]
enum Plugin {
    Fairness(Fairness),
    Ordering(Ordering),
    Ceilings(Ceilings),
    StrictBands,
}

struct Reader<'a, 'd> {
    declared: &'d Declarations<'a>,
    /// The queue's plugins by position among the declarations, each with whether it is used.
    plugins: BTreeMap<usize, (Plugin, bool)>,
}

/// The older API group's picker had neither an expiry nor a limit on requests by default.
pub fn read(block: &mut Fields, declared: &mut Declarations, is_older_api: bool) -> Rules {
    let plugins = declared.all.iter_mut().enumerate();
    let plugins =
        plugins.filter_map(|(position, d)| Some((position, (read_plugin(d)?, false)))).collect();
    let mut reader = Reader { declared, plugins };
    if block.flag("enableEviction") == Some(true) {
        block.error("enableEviction", "is refused: usher never ends a request that is running");
    }
    reader.band_selection(block);

    let (ttl, requests) = if is_older_api { (0, None) } else { (60, Some(5000)) };
    let base = BandRules {
        limits: Limits { requests, bytes: Some(1_000_000_000) },
        ttl: read_ttl(block, "defaultRequestTTL").unwrap_or(Duration::from_secs(ttl)),
        ..BandRules::default()
    };
    let mut template = |key| {
        let mut fields = block.child(key);
        fields.has("priority");
        block.has(key).then(|| reader.band(&mut fields, base))
    };
    let usual_band = template("defaultPriorityBand").unwrap_or(base);
    let negative_band = template("defaultNegativePriorityBand").unwrap_or(usual_band);
    let mut bands = BTreeMap::new();
    for mut fields in block.children("priorityBands") {
        let priority = fields.parsed("priority", "a whole number", |text| text.parse().ok());
        if bands.insert(priority.unwrap_or(0), reader.band(&mut fields, base)).is_some() {
            fields.error("priority", "has two bands");
        }
    }
    let rules = Rules {
        limits: read_limits(block, ["maxRequests", "maxBytes"], Limits::default()),
        no_endpoint_ttl: read_ttl(block, "noEndpointRequestTTL"),
        ceilings: reader.ceilings(block),
        bands,
        usual_band,
        negative_band,
    };
    reader.note_unused();
    rules
}

impl Reader<'_, '_> {
    fn band(&mut self, fields: &mut Fields, base: BandRules) -> BandRules {
        let fairness = self.named(fields, "fairnessPolicyRef", "a fairness policy", |plugin| {
            if let Plugin::Fairness(fairness) = plugin { Some(fairness) } else { None }
        });
        let ordering = self.named(fields, "orderingPolicyRef", "an ordering policy", |plugin| {
            if let Plugin::Ordering(ordering) = plugin { Some(ordering) } else { None }
        });
        let per_flow = ["maxRequestsPerFlow", "maxBytesPerFlow"];
        BandRules {
            limits: read_limits(fields, ["maxRequests", "maxBytes"], base.limits),
            flow_limits: read_limits(fields, per_flow, base.flow_limits),
            ttl: read_ttl(fields, "defaultRequestTTL").unwrap_or(base.ttl),
            fairness: fairness.unwrap_or_default(),
            ordering: ordering.unwrap_or_default(),
        }
    }

    /// Strict order is the only one, here and upstream.
    fn band_selection(&mut self, block: &mut Fields) {
        let key = "bandSelectionPolicyPluginRef";
        let Some(name) = block.text(key) else { return };
        let is_strict = |plugin| matches!(plugin, Plugin::StrictBands).then_some(());
        let found = self.declared.position(&name).and_then(|at| self.take(at, is_strict));
        if found.is_none() && name != STRICT_BANDS {
            block.no_effect(key, "the highest priority always goes first");
        }
    }

    fn ceilings(&mut self, block: &mut Fields) -> Ceilings {
        let of = |plugin| if let Plugin::Ceilings(found) = plugin { Some(found) } else { None };
        let named = self.named(block, "usageLimitPolicyPluginRef", "a usage limit policy", of);
        named.or_else(|| self.take(self.declared.position(STATIC_LIMIT)?, of)).unwrap_or_default()
    }

    fn named<T>(
        &mut self,
        fields: &mut Fields,
        key: &'static str,
        what: &str,
        of: impl Fn(Plugin) -> Option<T>,
    ) -> Option<T> {
        let name = fields.text(key)?;
        // Upstream lets a config name its default policies without declaring them.
        if [GLOBAL, FCFS, STATIC_LIMIT].contains(&&*name) && self.declared.position(&name).is_none()
        {
            return None;
        }
        let found = self.take(self.declared.resolve(fields, key, what, |_| true)?, of);
        if found.is_none() {
            fields.error(key, format_args!("{name:?} is not {what}"));
        }
        found
    }

    fn take<T>(&mut self, position: usize, of: impl Fn(Plugin) -> Option<T>) -> Option<T> {
        let (plugin, is_used) = self.plugins.get_mut(&position)?;
        *is_used = true;
        of(plugin.clone())
    }

    fn note_unused(&self) {
        for (&position, _) in self.plugins.iter().filter(|(_, (_, is_used))| !is_used) {
            let unused = &self.declared.all[position];
            if unused.is(THUNDER_AGENT) {
                let message = format!("{} keeps nothing waiting: no band names it", unused.name);
                self.declared.report.note(unused.line, message);
            } else if ![GLOBAL, FCFS, STRICT_BANDS].iter().any(|default| unused.is(default)) {
                let message =
                    format!("{} has no effect: flowControl does not name it", unused.name);
                self.declared.report.note(unused.line, message);
            }
        }
    }
}

fn read_plugin(declaration: &mut Declaration) -> Option<Plugin> {
    if declaration.is(THUNDER_AGENT) {
        return Some(Plugin::Fairness(Fairness::Sessions));
    }
    let Declaration { class, parameters, .. } = declaration;
    let Class::Support(kind) = *class else { return None };
    Some(match kind {
        GLOBAL => Plugin::Fairness(Fairness::Global),
        ROUND_ROBIN => Plugin::Fairness(Fairness::RoundRobin),
        PROGRAM_AWARE => Plugin::Fairness(Fairness::ProgramAware(read_service_rule(parameters))),
        FCFS => Plugin::Ordering(Ordering::Arrival),
        EDF => Plugin::Ordering(Ordering::Expiry),
        SLO_DEADLINE => Plugin::Ordering(Ordering::SloDeadline),
        STATIC_LIMIT => Plugin::Ceilings(Ceilings::Static(parameters.number_or(
            "threshold",
            0.0..=f64::MAX,
            1.0,
        ))),
        HOLDBACK => Plugin::Ceilings(Ceilings::Holdback(Holdback::read(parameters))),
        REFLECTIVE => Plugin::Ceilings(Ceilings::Reflective),
        STRICT_BANDS => Plugin::StrictBands,
        _ => return None,
    })
}

fn read_service_rule(parameters: &mut Fields) -> ServiceRule {
    let strategies = [("las", false), ("turn-priority", true)];
    let is_by_turns = parameters.choice("strategy", &strategies) == Some(true);
    let of_other_strategy: &[_] = match is_by_turns {
        true => &["lasWeightService", "lasWeightHeadWait", "lasHalfLifeSeconds"],
        false => &["turnPriorityTimeWeight", "turnPriorityInactivitySeconds"],
    };
    for key in of_other_strategy {
        parameters.no_effect(key, "it belongs to the other strategy");
    }
    parameters.no_effect("evictionSweepSeconds", "a program is forgotten at exactly its lifetime");
    let mut number = |key, default| parameters.number_or(key, 0.0..=1e9, default);
    let strategy = match is_by_turns {
        true => Strategy::MostTurns {
            turns_per_second: number("turnPriorityTimeWeight", 0.05),
            inactivity: Duration::from_secs_f64(number("turnPriorityInactivitySeconds", 120.0)),
        },
        false => Strategy::LeastService {
            service_weight: number("lasWeightService", 0.8),
            wait_weight: number("lasWeightHeadWait", 0.2),
        },
    };
    ServiceRule {
        strategy,
        half_life: Duration::from_secs_f64(number("lasHalfLifeSeconds", 60.0)),
        memory: Duration::from_secs_f64(number("evictionTtlSeconds", 3600.0)),
    }
}

fn read_ttl(fields: &mut Fields, key: &'static str) -> Option<Duration> {
    fields.parsed(key, "a duration, such as 60s, or 0s for none", text::parse_duration)
}

/// Reads a request limit and a byte limit. Zero means the default.
fn read_limits(fields: &mut Fields, keys: [&'static str; 2], default: Limits) -> Limits {
    let [requests, bytes] = keys.map(|key| {
        fields.parsed(key, "a quantity, such as 500, 1k or 10Gi", parse_quantity).filter(|&n| n > 0)
    });
    Limits { requests: requests.or(default.requests), bytes: bytes.or(default.bytes) }
}

/// To Kubernetes `m` is a thousandth, and `1e3` a thousand.
fn parse_quantity(text: &str) -> Option<u64> {
    let text = text.trim();
    let whole = |number: f64| (number >= 0.0).then(|| number.ceil() as u64);
    match text.strip_suffix('m') {
        Some(thousandths) => whole(thousandths.parse::<f64>().ok()? / 1000.0),
        None => match text.parse::<f64>() {
            Ok(number) => whole(number),
            Err(_) => text.parse::<bytesize::ByteSize>().ok().map(|size| size.0),
        },
    }
}
