//! Renders `/metrics` under the names that each generation of the Go picker used.

mod caches;
mod exact;
mod flow_control;
mod health;
mod holds;
mod operations;
mod plugins;
mod pool;
mod predictions;
mod requests;
mod scheduling;
mod shadow;
mod sharing;

use std::{sync::Arc, time::Instant};

use crate::core::pool::Endpoint;
use crate::router::Router;
use crate::telemetry::{Page, RequestSeries, page::Family};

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
        let (mut page, series) = (Page::default(), &router.metrics.requests);
        {
            let mut carried = series.carried.lock();
            let expired = router.metrics.expire_labels(&router.pool.members(), now);
            self.write_label_sets(&mut carried, &expired);
            self.write_label_sets(&mut page, &series.used());
            page.carry(&mut carried);
        }

        let (shows, endpoints) = (|generation| self.shows(generation), router.overview(now));
        for era in self.eras() {
            pool::write(&mut page, era, &self.pool_name, router, now);
            scheduling::write(&mut page, era, router);
            plugins::write(&mut page, era, router);
            flow_control::write_load(&mut page, era, &self.pool_name, router, now);
            operations::write_scrape_errors(&mut page, era, &router.metrics);
        }
        if shows(Generation::LlmDEpp) {
            operations::write_in_flight(&mut page, router, &endpoints);
        }
        operations::write_ejections(&mut page, router, &endpoints);
        health::write(&mut page, router, &endpoints);
        health::write_models(&mut page, &endpoints, now);
        caches::write(&mut page, router, &endpoints);
        predictions::write(&mut page, shows(Generation::LlmDEpp), &router.metrics);
        holds::write(&mut page, router, now);
        operations::write_reloads(&mut page, &router.metrics);
        router.metrics.connection_errors.write(&mut page);
        exact::write(&mut page, shows(Generation::LlmDEpp), router, &endpoints);
        operations::write_dropped_lines(&mut page, &router.metrics);
        sharing::write(&mut page, &router.metrics.sharing);
        page.into_text()
    }

    /// Writes every family that is made from label sets.
    fn write_label_sets(&self, page: &mut Page, sets: &[Arc<RequestSeries>]) {
        for &generation in clap::ValueEnum::value_variants().iter().filter(|&&g| self.shows(g)) {
            requests::write(page, generation, sets);
        }
        match self.is_shadow {
            true => shadow::write(page, sets),
            false => requests::write_own(page, sets),
        }
        for era in self.eras() {
            scheduling::write_rewrites(page, era, sets);
            flow_control::write_queues(page, era, &self.pool_name, sets);
        }
    }

    fn shows(&self, generation: Generation) -> bool {
        self.generations.contains(&generation) && !self.is_shadow
    }

    fn eras(&self) -> impl Iterator<Item = Era> {
        use Generation::*;
        let shows_old = self.shows(InferenceModel) || self.shows(InferenceObjective);
        shows_old.then_some(Era::Old).into_iter().chain(self.shows(LlmDEpp).then_some(Era::New))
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
