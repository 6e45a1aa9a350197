//! Renders `/metrics` under the names that each generation of the Go picker used.

mod exact;
mod flow_control;
mod operations;
mod plugins;
mod pool;
mod requests;
mod scheduling;
mod shadow;
mod sharing;

use std::time::Instant;

use crate::core::pool::Endpoint;
use crate::router::Router;
use crate::telemetry::{Page, page::Family};

/// One generation of the Go picker's metric names, named after its request metrics' prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Generation {
    InferenceModel,
    InferenceObjective,
    LlmDEpp,
}

#[derive(Clone, Debug)]
pub struct View {
    pub generations: Vec<Generation>,
    pub pool_name: String,
    /// A shadow omits the names that the active picker exports, so that queries do not sum both.
    pub is_shadow: bool,
}

impl View {
    pub fn render(&self, router: &Router, now: Instant) -> String {
        let mut page = Page::default();
        let shows = |generation| self.generations.contains(&generation) && !self.is_shadow;
        let (series, endpoints) = (router.metrics.requests.used(), router.overview(now));
        for &generation in clap::ValueEnum::value_variants().iter().filter(|&&g| shows(g)) {
            requests::write(&mut page, generation, &series);
        }
        match self.is_shadow {
            true => shadow::write(&mut page, &series),
            false => requests::write_own(&mut page, &series),
        }

        let shows_old = shows(Generation::InferenceModel) || shows(Generation::InferenceObjective);
        for (era, is_shown) in [(Era::Old, shows_old), (Era::New, shows(Generation::LlmDEpp))] {
            if is_shown {
                pool::write(&mut page, era, &self.pool_name, router, now);
                scheduling::write(&mut page, era, router);
                plugins::write(&mut page, era, router);
                flow_control::write_queues(&mut page, era, &self.pool_name, &series);
                flow_control::write_load(&mut page, era, &self.pool_name, router, now);
                operations::write_scrape_errors(&mut page, era, &router.metrics);
            }
        }
        if shows(Generation::LlmDEpp) {
            operations::write_in_flight(&mut page, router, &endpoints);
        }
        operations::write_ejections(&mut page, router, &endpoints);
        operations::write_reloads(&mut page, &router.metrics);
        router.metrics.connection_errors.write(&mut page);
        exact::write(&mut page, shows(Generation::LlmDEpp), router, &endpoints);
        operations::write_dropped_lines(&mut page, &router.metrics);
        sharing::write(&mut page, &router.metrics.sharing);
        page.into_text()
    }
}

/// The naming of pool and scheduler metrics, which the two older generations share.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Era {
    Old,
    New,
}

impl Era {
    fn choose<T>(self, old: T, new: T) -> T {
        if self == Self::Old { old } else { new }
    }
}

fn endpoint_labels(Endpoint { target, .. }: &Endpoint) -> [(&'static str, &str); 2] {
    [("endpoint_name", &target.name), ("namespace", &target.namespace)]
}

/// A family under one of the Go picker's names, whose help texts all begin with `[ALPHA]`.
fn alpha<'a>(page: &'a mut Page, prefix: &str, suffix: &str, help: &str) -> &'a mut Family {
    page.family(format!("{prefix}_{suffix}"), format!("[ALPHA] {help}"))
}
