//! How to scrape: what the flags say, and what a config overrides.

use std::{fmt, net::SocketAddr, path::PathBuf, time::Duration};

use http::{Uri, uri::PathAndQuery};

use super::{Access, Extraction, Renames};
use crate::core::pool::{Endpoint, Pool};
use crate::support::tls::Trust;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// A fixed scrape interval. `None` adapts it to the policy and the traffic.
    pub interval: Option<Duration>,
    /// How long a reading is trusted once the next one is due.
    pub staleness: Duration,
    pub scheme: String,
    /// The metrics port. 0 means the port that the endpoint serves on.
    pub port: u16,
    /// The flag's port, unlike the config's, is not used for a pod with several endpoints.
    pub port_needs_one_rank: bool,
    pub path: PathAndQuery,
    pub token_file: Option<PathBuf>,
    pub trust: Trust,
    pub extraction: Extraction,
    pub renames: Renames,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overrides {
    pub interval: Option<Duration>,
    pub scheme: Option<&'static str>,
    pub port: Option<u16>,
    pub path: Option<PathAndQuery>,
    pub skips_verification: Option<bool>,
    pub ca_file: Option<PathBuf>,
    /// A client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub extraction: Extraction,
}

impl Settings {
    pub fn with(self, overrides: Overrides) -> Self {
        let verifies = overrides.skips_verification.map_or(self.trust.verifies, |skips| !skips);
        Self {
            interval: overrides.interval.or(self.interval),
            scheme: overrides.scheme.map_or(self.scheme, Into::into),
            port: overrides.port.unwrap_or(self.port),
            port_needs_one_rank: overrides.port.is_none(),
            path: overrides.path.unwrap_or(self.path),
            trust: Trust { verifies, ca_file: overrides.ca_file, identity: overrides.identity },
            extraction: overrides.extraction,
            ..self
        }
    }

    /// The settings for reading lists of models, which share only the token with these flags.
    pub fn for_model_lists(self, overrides: Overrides) -> Self {
        let (scheme, path) = ("http".into(), PathAndQuery::from_static("/v1/models"));
        Self { interval: None, scheme, port: 0, path, ..self }.with(overrides)
    }

    pub fn access(&self) -> anyhow::Result<Access> {
        Access::new(self.token_file.as_deref(), &self.trust)
    }

    pub(super) fn url_of(&self, endpoint: &Endpoint, pool: &Pool) -> Uri {
        let mut address = endpoint.target.address;
        let ranks = || {
            pool.members().iter().filter(|other| other.target.address.ip() == address.ip()).count()
        };
        if self.port != 0 && (!self.port_needs_one_rank || ranks() <= 1) {
            address.set_port(self.port);
        }
        self.url_at(address)
    }

    pub(super) fn url_at(&self, address: SocketAddr) -> Uri {
        let url = Uri::builder().scheme(&*self.scheme).authority(address.to_string());
        url.path_and_query(self.path.clone()).build().unwrap_or_default()
    }
}

/// So that the config in force can be shown with what the flags add to it.
impl From<&Settings> for Overrides {
    fn from(settings: &Settings) -> Self {
        Self {
            interval: settings.interval,
            scheme: Some(if settings.scheme == "https" { "https" } else { "http" }),
            port: Some(settings.port),
            path: Some(settings.path.clone()),
            extraction: settings.extraction.clone(),
            ..Self::default()
        }
    }
}

impl fmt::Display for Overrides {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let port =
            self.port.filter(|&port| port != 0).map_or(String::new(), |port| format!(":{port}"));
        let path = self.path.as_ref().map_or("/metrics", PathAndQuery::as_str);
        write!(f, "{}://ENDPOINT{port}{path}", self.scheme.unwrap_or("http"))?;
        self.interval.iter().try_for_each(|interval| write!(f, " every {interval:?}"))?;
        let mut engines = self.extraction.engines.iter();
        engines.try_for_each(|(name, _)| write!(f, "; own metric names for {name:?}"))
    }
}
