//! Polls pages that give only attributes, such as that of a DCGM exporter.

use std::{
    fmt,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::join_all;
use tokio::time::sleep;
use tracing::{info, warn};

use super::{Access, Fetcher, Overrides, RETRY_INTERVAL, ScrapeError, Settings};
use crate::core::pool::Endpoint;
use crate::router::Router;

/// A DCGM exporter itself samples no more often than this, as it is usually set up.
const DEFAULT_INTERVAL: Duration = Duration::from_secs(1);

/// A data source other than the one that gives the endpoints' load.
#[derive(Clone, Debug, PartialEq)]
pub struct Exporter {
    pub name: String,
    pub overrides: Overrides,
    /// Whether it is a `dcgm-data-source`, which is no model server and never gets their token.
    pub is_dcgm: bool,
    pub is_on_node: bool,
}

/// An exporter, with what the flags add to its settings.
pub struct OpenExporter {
    exporter: Exporter,
    settings: Settings,
    access: Access,
}

impl Exporter {
    pub fn open(&self, flags: &Settings) -> anyhow::Result<OpenExporter> {
        let mut settings = flags.clone().with(self.overrides.clone());
        settings.token_file.take_if(|_| self.is_dcgm);
        Ok(OpenExporter { exporter: self.clone(), access: settings.access()?, settings })
    }
}

impl fmt::Display for Exporter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let names = Vec::from_iter(self.overrides.extraction.measured_names()).join(", ");
        let on_node = if self.is_on_node { ", on its node" } else { "" };
        write!(f, "{}: {names} from {}{on_node}", self.name.escape_debug(), self.overrides)
    }
}

pub async fn follow_exporters(router: Arc<Router>, exporters: Vec<OpenExporter>) {
    let exporters = Arc::new(exporters);
    let start = |endpoint: &Arc<Endpoint>| {
        let (endpoint, router, exporters) = (endpoint.clone(), router.clone(), exporters.clone());
        async move {
            join_all(exporters.iter().map(|exporter| exporter.poll(&endpoint, &router))).await;
        }
    };
    crate::sources::run_for_each(&router.pool, start).await;
}

impl OpenExporter {
    async fn poll(&self, endpoint: &Endpoint, router: &Router) {
        let Self { exporter, settings, access } = self;
        let url = match endpoint.target.node.address.filter(|_| exporter.is_on_node) {
            Some(node) => settings.url_at(SocketAddr::new(node, settings.port)),
            None => settings.url_of(endpoint, &router.pool),
        };
        let errors = if exporter.is_dcgm { &router.metrics.dcgm } else { &router.metrics.scrapes };
        let interval = settings.interval.unwrap_or(DEFAULT_INTERVAL);
        let (mut fetcher, mut logged) = (Fetcher::new(url.clone(), access), None);
        loop {
            let fault = match fetcher.get(url.clone(), "text/plain").await {
                Ok(page) => {
                    let (page, _) = encoding_rs::UTF_8.decode_with_bom_removal(&page);
                    let lifetime = interval + settings.staleness;
                    settings.extraction.measure(&page, endpoint, lifetime).map(|lacking| {
                        errors.unrecognised.fetch_add(1, Relaxed);
                        format!("the page has no {lacking} for this endpoint")
                    })
                }
                Err(error) => {
                    errors.unfetched.fetch_add(1, Relaxed);
                    Some(describe(&error))
                }
            };
            let (name, source) = (&endpoint.target.name, &exporter.name);
            match &fault {
                _ if logged == Some(fault.is_some()) => {}
                Some(fault) => warn!(endpoint = name, source, %url, "no attributes: {fault}"),
                None => info!(endpoint = name, source, "reading attributes"),
            }
            logged = Some(fault.is_some());
            router.flow_control.wake();
            sleep(if fault.is_some() { interval.max(RETRY_INTERVAL) } else { interval }).await;
        }
    }
}

/// The error, without its advice on model servers.
fn describe(error: &ScrapeError) -> String {
    match error {
        ScrapeError::Status(status) => format!("HTTP {status}"),
        ScrapeError::TimedOut => "no answer in time".into(),
        other => other.to_string(),
    }
}
