//! `usher probe`: what usher reads from one server or one saved scrape.

use std::{
    fmt::Write as _,
    io::{self, Write as _},
    path::Path,
};

use anyhow::{Context as _, bail};

use serde::Serialize;

use crate::app::flags::ScrapeAccessFlags;
use crate::core::pool::{Rank, Reading};
use crate::sources::scrape::{self, Engine, Fetcher, MAX_PAGE_BYTES, ScrapeError};
use crate::support::{address::metrics_url, text};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A server's address or metrics URL, a saved scrape, or - for standard input
    #[arg(value_name = "URL|FILE")]
    source: String,
    /// Print one JSON object, with null for what is unknown
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    access: ScrapeAccessFlags,
}

#[derive(Serialize)]
struct Report {
    engine: &'static str,
    #[serde(flatten)]
    reading: Reading,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (engine, reading) =
        read(&args).await.with_context(|| format!("cannot read {}", args.source))?;
    let report = Report { engine: engine.name(), reading };
    let text = if args.json { serde_json::to_string(&report)? + "\n" } else { report.to_table() };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

async fn read(args: &Args) -> anyhow::Result<(Engine, Reading)> {
    let (source, limit) = (args.source.as_str(), MAX_PAGE_BYTES as u64);
    let path = Path::new(source);
    let dump = match metrics_url(source) {
        _ if source == "-" => text::read(io::stdin(), limit)?,
        Some(url) if !path.exists() => {
            let mut fetcher = Fetcher::new(url, &args.access.access()?);
            return Ok(fetcher.scrape(scrape::read_page, &[]).await?);
        }
        None if source.contains("://") => bail!("expected a URL such as http://HOST:PORT/metrics"),
        _ => text::read_file(path, limit)?,
    };
    if dump.trim().is_empty() {
        bail!("it is empty");
    }
    let found = scrape::read_page(&scrape::recover_samples(&dump));
    let has_values = found.as_ref().is_some_and(|(_, reading)| *reading != Reading::default());
    if !has_values && dump.trim().lines().count() == 1 && dump.contains("# TYPE") {
        bail!("its lines were joined with nothing between them; save the scrape with its newlines");
    }
    Ok(found.ok_or(ScrapeError::UnknownEngine)?)
}

impl Report {
    fn to_table(&self) -> String {
        let Reading { waiting, running, kv_usage, capacity_tokens, .. } = self.reading;
        let prefix = self.reading.prefix_hits.zip(self.reading.prefix_queries);
        let hit_rate = |(hits, queries): (u64, u64)| {
            format!("{hits} of {queries} ({:.1}%)", 100.0 * hits as f64 / queries.max(1) as f64)
        };
        let mut rows = vec![
            ("engine", Some(self.engine.to_owned())),
            ("waiting", waiting.map(|count| count.to_string())),
            ("running", running.map(|count| count.to_string())),
            ("KV usage", kv_usage.map(|share| format!("{:.1}%", share * 100.0))),
            ("KV capacity", capacity_tokens.map(|tokens| format!("{tokens} tokens"))),
            ("prefix hits", prefix.map(hit_rate)),
        ];
        let Reading { halted, slots, host_capacity_tokens, host_hits, .. } = self.reading;
        let unusual = [
            ("halted", halted.map(|why| format!("the engine {why}"))),
            ("slots", slots.map(|count| count.to_string())),
            ("host tier", host_capacity_tokens.map(|tokens| format!("{tokens} tokens"))),
            ("host hits", host_hits.filter(|&hits| hits > 0).map(|hits| hits.to_string())),
        ];
        rows.extend(unusual.into_iter().filter(|(_, value)| value.is_some()));
        for Rank { id, reading, .. } in &self.reading.ranks {
            let [waiting, running] = [reading.waiting, reading.running]
                .map(|count| count.map_or("unknown".into(), |count| count.to_string()));
            rows.push(("rank", Some(format!("{id}: waiting {waiting}, running {running}"))));
        }
        if let Some(lora) = &self.reading.lora {
            let max = lora.max.map_or("unknown".into(), |max| max.to_string());
            let text =
                format!("running {:?}, waiting {:?}, at most {max}", lora.running, lora.waiting);
            rows.push(("LoRA", Some(text)));
        }
        let mut table = String::new();
        for (name, value) in rows {
            let _ = writeln!(table, "{name:<13}{}", value.as_deref().unwrap_or("unknown"));
        }
        if waiting.or(running).is_none() {
            table += "\nWith no load gauge, usher goes by its own counts for this server.\n";
        }
        table
    }
}
