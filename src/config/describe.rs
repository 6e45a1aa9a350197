//! The policy in force, for people.

use std::fmt;

use super::{Config, request_handler};
use crate::schedule::{Extent, IndexSpec, LoadSpec, Step};

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let policy = &self.policy;
        let mut row = |name: &str, text: String| writeln!(f, "{name:<11}{text}");

        let parsers = [
            (policy.parsers.openai, request_handler::OPENAI),
            (policy.parsers.anthropic, request_handler::ANTHROPIC),
            (policy.parsers.vllm_http, request_handler::VLLM_HTTP),
            (policy.parsers.passthrough, request_handler::PASSTHROUGH),
        ];
        let parsers: Vec<_> =
            parsers.into_iter().filter_map(|(is_on, name)| is_on.then_some(name)).collect();
        row("parsers", parsers.join(", "))?;
        policy.filters.iter().try_for_each(|filter| row("filter", step(filter)))?;
        policy.scorers.iter().try_for_each(|(scorer, weight)| {
            row("scorer", format!("{weight} x {}", step(scorer)))
        })?;
        row("picker", step(&policy.picker))?;
        row("saturation", step(&policy.detector))?;
        policy.indexes.iter().try_for_each(|spec| row("index", index(spec)))?;
        policy.loads.iter().try_for_each(|spec| row("load", load(spec)))?;
        let (image, video) = policy.media.usual_tokens();
        row("media", format!("{image} tokens for an image of unknown size, {video} for a video"))?;
        row("scraping", self.scraping.as_ref().map_or("off".into(), ToString::to_string))?;
        self.endpoints_file.iter().try_for_each(|file| {
            row(
                "endpoints",
                format!("{:?}{}", file.path, if file.is_watched { ", watched" } else { "" }),
            )
        })
    }
}

fn step(Step { name, kind, settings, .. }: &Step) -> String {
    let name = if &**name == *kind { String::new() } else { format!(" {name:?}") };
    let settings = if settings.is_empty() { String::new() } else { format!(" ({settings})") };
    format!("{kind}{name}{settings}")
}

fn extent(extent: Extent) -> String {
    match extent {
        Extent::Tokens(tokens) => format!("{tokens} tokens"),
        Extent::Blocks(blocks) => format!("{blocks} blocks"),
    }
}

fn index(spec: &IndexSpec) -> String {
    let or_engine = |follows| if follows { " or the engine's" } else { "" };
    format!(
        "{}: blocks of {} tokens{}; {}{} per endpoint; matches {}",
        spec.name.escape_debug(),
        spec.block_tokens,
        or_engine(spec.follows_engine_blocks),
        extent(spec.capacity),
        or_engine(spec.follows_engine_capacity),
        spec.reach.map_or("whole prompts".into(), extent),
    )
}

fn load(spec: &LoadSpec) -> String {
    let counted = match spec.output {
        Some(output) => {
            format!("prompt tokens plus {} times as many for output, to the end", output.ratio)
        }
        None => "prompt tokens, until the first token".into(),
    };
    format!(
        "{}: {}{counted}",
        spec.name.escape_debug(),
        if spec.index.is_some() { "uncached " } else { "" }
    )
}
