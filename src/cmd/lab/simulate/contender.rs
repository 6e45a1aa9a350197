//! The policies that a simulation compares.

use std::{path::Path, sync::Arc};

use anyhow::Context as _;

use super::{fleet::FleetFlags, name_of, rules};
use crate::cmd::check;
use crate::config::{self, Config, PolicyChoice};
use crate::core::scheduler::{Policy, Scorer};
use crate::support::{text, yaml::Report};

/// What `--policy=usher` makes of a config that always splits prefill from decode.
const DISAGGREGATED: &str = "
apiVersion: llm-d.ai/v1
kind: EndpointPickerConfig
plugins:
- {type: disagg-profile-handler, parameters: {stageOrder: prefill-first}}
- {type: prefill-filter}
- {type: decode-filter}
- {type: usher-cost-scorer}
schedulingProfiles:
- {name: prefill, plugins: [{pluginRef: prefill-filter}, {pluginRef: usher-cost-scorer}]}
- {name: decode, plugins: [{pluginRef: decode-filter}, {pluginRef: usher-cost-scorer}]}
";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Baseline {
    /// Each pod in turn
    RoundRobin,
    /// The pod with the fewest requests in flight
    LeastRequest,
    /// The cache-aware rule of SGLang's router
    Sglang,
    /// The pod with the lowest product of prefill backlog and batch size
    Lmetric,
    /// usher's own policy, but never holding a request for room in a cache
    NoHold,
    /// A yardstick that no router can reach: all pods share one free prefix cache
    Pooled,
}

pub struct Contender {
    pub name: String,
    /// A config that has already been validated.
    config_text: String,
    baseline: Option<Baseline>,
}

impl Contender {
    pub fn usher(fleet: &FleetFlags) -> Self {
        let config_text = if fleet.prefill_pods > 0 { DISAGGREGATED } else { config::EMPTY };
        Self { name: "usher".into(), config_text: config_text.into(), baseline: None }
    }

    pub fn baseline(baseline: Baseline, fleet: &FleetFlags) -> Self {
        Self { name: name_of(&baseline), baseline: Some(baseline), ..Self::usher(fleet) }
    }

    pub fn from_file(path: &Path) -> anyhow::Result<Self> {
        let name = path.display().to_string();
        let config_text = text::read_file(path, config::MAX_BYTES)
            .with_context(|| format!("cannot read {name}"))?;
        check::load_strictly(&name, &config_text, Default::default())?;
        Ok(Self { name, config_text, baseline: None })
    }

    pub fn may_hold(&self) -> bool {
        self.baseline.is_none()
    }

    pub fn is_pooled(&self) -> bool {
        self.baseline == Some(Baseline::Pooled)
    }

    /// Loads a fresh config for one run, since plugins remember their picks.
    pub fn config(&self) -> Config {
        let loaded =
            Config::load(&self.config_text, PolicyChoice::Config, None, &Report::default());
        let mut config = loaded.expect("it loaded before");
        let rule: fn() -> Arc<dyn Scorer> = match self.baseline {
            None | Some(Baseline::Pooled | Baseline::NoHold) => return config,
            Some(Baseline::RoundRobin) => || Arc::new(rules::RoundRobin::default()),
            Some(Baseline::LeastRequest) => || Arc::new(rules::LeastRequest),
            Some(Baseline::Sglang) => || Arc::new(rules::Sglang),
            Some(Baseline::Lmetric) => || Arc::new(rules::Lmetric),
        };
        // The rule replaces usher's scorer, and its index is not corrected by engine hit counters.
        let policy: &mut Policy = Arc::get_mut(&mut config.policy).expect("it was just made");
        for profile in &mut policy.profiles {
            profile.scorers[0].0.plugin = rule();
        }
        policy.indexes[0].follows_engine_hits = false;
        config
    }
}
