//! Recognises an engine by its metric names, and maps those to a [`Reading`].

mod custom;
mod family;
mod mappings;
mod ranks;

use std::sync::LazyLock;

pub use custom::{CustomEngine, Extraction, MetricSpec, Renames};
use family::Families;
use foldhash::HashSet;
use ranks::Ranking;

use super::exposition::{NameStart, Sample, sample_lines_skipping};
use crate::core::pool::Reading;

const START_TIME: &str = "process_start_time_seconds";
const DEVICE_LOSSES: &str = "gufo_device_lost_total";
const RAY: &str = "ray_";
const SEPARATORS: [char; 2] = [':', '_'];

/// How each name that `read_page` reads begins.
static WANTED_STARTS: LazyLock<HashSet<NameStart>> = LazyLock::new(|| {
    let mut names = vec![START_TIME.to_owned(), DEVICE_LOSSES.to_owned()];
    for Mapping { prefix, names: own, .. } in mappings::ALL {
        for (ray, separator) in ["", RAY].iter().flat_map(|ray| SEPARATORS.map(|s| (ray, s))) {
            names.extend(own.iter().map(|name| format!("{ray}{prefix}{separator}{name}")));
        }
    }
    names.iter().filter_map(|name| name.as_bytes().first_chunk().copied()).collect()
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Vllm,
    Sglang,
    TrtllmServe,
    TritonTrtllm,
    Triton,
    Tgi,
    LlamaCpp,
    Gufo,
    Atom,
    TokenSpeed,
    /// Read by names that the user gave.
    Configured,
}

impl Engine {
    pub fn name(self) -> &'static str {
        match self {
            Self::Vllm => "vllm",
            Self::Sglang => "sglang",
            Self::TrtllmServe => "trtllm-serve",
            Self::TritonTrtllm => "triton-tensorrt-llm",
            Self::Triton => "triton",
            Self::Tgi => "tgi",
            Self::LlamaCpp => "llama.cpp",
            Self::Gufo => "gufo",
            Self::Atom => "atom",
            Self::TokenSpeed => "tokenspeed",
            Self::Configured => "configured",
        }
    }
}

struct Mapping {
    engine: Engine,
    /// The prefix of the metric names. `:` or `_` follows it, depending on the exporter.
    prefix: &'static str,
    /// The names, without the prefix, that `read` asks for.
    names: &'static [&'static str],
    read: fn(&Families) -> Reading,
    /// `None` if a request cannot name a data-parallel rank.
    ranking: Option<Ranking>,
}

impl Mapping {
    fn read_with_ranks(&self, page: &Families) -> Reading {
        let whole = (self.read)(page);
        let ranks = self.ranking.as_ref().map(|ranking| ranking.read(page, self.read, &whole));
        Reading { ranks: ranks.unwrap_or_default(), ..whole }
    }
}

pub fn engine_names<'a>() -> impl Iterator<Item = &'a str> {
    let engines = mappings::ALL.into_iter().map(|mapping| mapping.engine);
    engines.chain([Engine::Gufo]).map(|engine| engine.name())
}

pub fn vllm_names() -> impl Iterator<Item = String> {
    mappings::VLLM.names.iter().map(|name| format!("vllm:{name}")).chain([START_TIME.into()])
}

/// `None` if no name on the page belongs to a known engine.
pub fn read_page<'a>(page: &'a str) -> Option<(Engine, Reading)> {
    let mut found: [Option<Families>; mappings::ALL.len()] = Default::default();
    let (mut is_gufo, mut health) = (false, Families::default());
    for (name, rest) in sample_lines_skipping(page, |start| !WANTED_STARTS.contains(start)) {
        is_gufo |= name.starts_with("gufo_");
        let keep = |families: &mut Families<'a>, name| {
            if let Some((sample, _)) = Sample::parse(rest) {
                families.push(name, sample);
            }
        };
        if matches!(name, START_TIME | DEVICE_LOSSES) {
            keep(&mut health, name);
        }
        let name = name.strip_prefix(RAY).unwrap_or(name);
        for (mapping, families) in mappings::ALL.iter().zip(&mut found) {
            let Some(name) = name.strip_prefix(mapping.prefix) else { continue };
            let Some(name) = name.strip_prefix(SEPARATORS) else { continue };
            let families = families.get_or_insert_default();
            if mapping.names.contains(&name) {
                keep(families, name);
            }
            break;
        }
    }
    let mut readings = mappings::ALL.iter().zip(&found).filter_map(|(mapping, families)| {
        Some((mapping.engine, mapping.read_with_ranks(families.as_ref()?)))
    });
    // Triton's vLLM backend shows `vllm:` names too, but only Triton's own tell the load.
    let best =
        readings.clone().min_by_key(|(_, reading)| reading.waiting.or(reading.running).is_none());
    let (engine, reading) = match best {
        Some((Engine::LlamaCpp, reading)) if is_gufo => (Engine::Gufo, reading),
        // Triton holds requests in a queue of its own until its backend takes them.
        Some((Engine::TritonTrtllm, reading)) => {
            let triton = readings.find(|(engine, _)| *engine == Engine::Triton);
            let waiting = mappings::plus(reading.waiting, triton.and_then(|(_, r)| r.waiting));
            (Engine::TritonTrtllm, Reading { waiting, ..reading })
        }
        None if is_gufo => (Engine::Gufo, Reading::default()),
        best => best?,
    };
    let started_at = health.get(START_TIME).max();
    let device_losses = health.get(DEVICE_LOSSES).sum();
    Some((engine, Reading { started_at, device_losses, ..reading }))
}

#[cfg(test)]
mod tests;
