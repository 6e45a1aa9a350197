//! Puts a config into force, at start and whenever its file changes.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context as _, anyhow, bail};
use tokio::{sync::watch, time::sleep};
use tracing::{error, info, warn};

use super::{flags::ConfigFlags, subscriptions::Subscriptions, syncing::Syncing};
use crate::config::{self, Config, Overrides};
use crate::core::scheduler::Policy;
use crate::router::{Router, tokenizer::Tokenizer};
use crate::sources::{
    discovery::{self, file::EndpointsFile, resolver::Listed},
    scrape::{self, ListSource},
};
use crate::support::{
    process::vital,
    text::{self, Watch},
    yaml::Report,
};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Where the config comes from.
pub struct Source {
    name: String,
    overrides: Overrides,
    watch: Option<Changes>,
}

enum Changes {
    File(Watch),
    Supplied(watch::Receiver<&'static str>),
}

impl Changes {
    async fn changed(&mut self) -> Result<String, String> {
        match self {
            Self::File(watch) => watch.changed().await,
            Self::Supplied(texts) => match texts.changed().await {
                Ok(()) => Ok(texts.borrow_and_update().to_string()),
                Err(_) => std::future::pending().await,
            },
        }
    }
}

impl Source {
    pub fn open(
        flags: &ConfigFlags,
        default: Option<watch::Receiver<&'static str>>,
    ) -> anyhow::Result<(Self, Config)> {
        let (name, text, watch) = match (flags.file(), default) {
            (Some(path), _) => {
                let text = text::read_file(path, config::MAX_BYTES)
                    .with_context(|| format!("cannot read --config-file {}", path.display()))?;
                let watch = Watch::new(path, config::MAX_BYTES, text.clone());
                (path.display().to_string(), text, watch.map(Changes::File))
            }
            (None, Some(mut texts)) if flags.text() == config::EMPTY => {
                let text = texts.borrow_and_update().to_string();
                ("the default config".into(), text, Some(Changes::Supplied(texts)))
            }
            (None, _) => ("--config-text".into(), flags.text().into(), None),
        };
        match (flags.conformance, text == config::CONFORMANCE) {
            (true, true) => warn!("conformance mode: any client may choose its pod"),
            (true, false) => {
                warn!("--conformance has no effect with a config; declare its two plugins")
            }
            _ => {}
        }
        let overrides = flags.overrides.overrides();
        for gate in overrides.feature_gates.iter().filter(|gate| !gate.has_effect()) {
            info!("{} in --feature-gates has no effect", gate.name());
        }
        let source = Self { name, overrides, watch };
        let config = source.load(&text, None)?;
        if config.is_stock() {
            info!("this is the charts' stock config; add --policy=usher for usher's own placement");
        }
        Ok((source, config))
    }

    fn load(&self, text: &str, previous: Option<&Policy>) -> anyhow::Result<Config> {
        let report = Report::default();
        let config = Config::load(text, self.overrides.clone(), previous, &report);
        report.conclude(&self.name, config)
    }
}

type Task = Option<vital::Task>;

/// Owns the background work that a config shapes, and restarts only the part that changes.
pub struct Applier {
    router: Arc<Router>,
    scrape_flags: scrape::Settings,
    /// Where an endpoints file's lists go; `None` if the endpoints come from elsewhere.
    lists: Option<watch::Sender<Vec<Listed>>>,
    /// The settings for metrics, and for lists of models if the config has any.
    scraping: ([Option<scrape::Settings>; 2], Task),
    exporters: (Vec<scrape::Exporter>, Task),
    listing: (Option<EndpointsFile>, Task),
    subscriptions: Subscriptions,
    syncing: Syncing,
}

impl Applier {
    pub fn new(
        router: Arc<Router>,
        scrape_flags: scrape::Settings,
        lists: Option<watch::Sender<Vec<Listed>>>,
        syncing: Syncing,
    ) -> Self {
        let (scraping, exporters, listing, subscriptions) = Default::default();
        Self { router, scrape_flags, lists, scraping, exporters, listing, subscriptions, syncing }
    }

    /// Puts `config` into force. Changes nothing if it fails.
    pub fn apply(&mut self, config: Config) -> anyhow::Result<()> {
        self.syncing.check(&config)?;
        let settings = config.scraping.map(|overrides| self.scrape_flags.clone().with(overrides));
        let for_lists = |overrides| self.scrape_flags.clone().for_model_lists(overrides);
        let list_settings = config.model_lists.clone().map(for_lists);
        let lists = self.list_source(settings.as_ref(), list_settings.clone())?;
        let config = Config { scraping: settings.as_ref().map(Into::into), ..config };
        let description = config.to_string();
        let access = settings.as_ref().map(scrape::Settings::access).transpose()?;
        let exporters = config.exporters.iter().map(|exporter| exporter.open(&self.scrape_flags));
        let exporters = exporters.collect::<anyhow::Result<Vec<_>>>()?;
        let current = self.router.tokenizer.load_full();
        let kept = current.filter(|old| Some(&old.spec) == config.tokenizer.as_ref());
        let start = |spec| Tokenizer::new(spec, Arc::clone(&self.router.pool));
        let fresh = config.tokenizer.filter(|_| kept.is_none()).map(start).transpose()?;
        let opened = match (&self.lists, config.endpoints_file) {
            (Some(_), None) => bail!("file-discovery cannot be removed without a restart"),
            (Some(lists), Some(file)) if self.listing.0.as_ref() != Some(&file) => {
                Some((lists, discovery::file::open(&file)?, file))
            }
            (None, Some(_)) => {
                info!("file-discovery has no effect: the endpoints come from elsewhere");
                None
            }
            _ => None,
        };
        self.subscriptions.apply(&self.router, config.events)?;

        self.router.tokenizer.store(kept.or(fresh.map(Arc::new)));
        if let Some((lists, (list, watch), file)) = opened {
            lists.send_replace(list);
            let name = file.path.display().to_string();
            let follow = watch.map(|watch| discovery::file::follow(name, watch, lists.clone()));
            let task = follow.map(|follow| vital::spawn("the watch on the endpoints file", follow));
            self.listing = (Some(file), task);
        }
        let both = [settings.clone(), list_settings];
        if both != self.scraping.0 || self.scraping.1.is_none() {
            let follow = scrape::follow(Arc::clone(&self.router), settings.zip(access), lists);
            self.scraping = (both, Some(vital::spawn("scraping", follow)));
        }
        if config.exporters != self.exporters.0 {
            let follow = scrape::follow_exporters(Arc::clone(&self.router), exporters);
            let task = (!config.exporters.is_empty()).then(|| vital::spawn("exporters", follow));
            self.exporters = (config.exporters, task);
        }
        self.router.set_policy(config.policy);
        self.router.config_description.lock().clone_from(&description);
        let lines: Vec<_> =
            description.lines().map(|l| Vec::from_iter(l.split_whitespace()).join(" ")).collect();
        info!(policy = lines.join(" | "), "config in force");
        Ok(())
    }

    fn list_source(
        &self,
        metrics: Option<&scrape::Settings>,
        configured: Option<scrape::Settings>,
    ) -> anyhow::Result<Option<ListSource>> {
        let Some(settings) = configured else {
            let is_wanted = metrics.is_some() && self.router.routes_by_model();
            return Ok(is_wanted.then_some(ListSource::BesideMetrics));
        };
        let shares_access = metrics.is_some_and(|metrics| metrics.trust == settings.trust);
        let access = (!shares_access).then(|| settings.access()).transpose()?;
        Ok(Some(ListSource::Configured(settings.into(), access.map(Box::new))))
    }

    /// Keeps the background work alive, and follows the config's file if it has one.
    pub async fn follow(mut self, mut source: Source) {
        // A valid config is retried, since it may name a file that another ConfigMap brings later.
        let mut waiting: Option<Config> = None;
        while let Some(watch) = &mut source.watch {
            let (config, is_retry) = tokio::select! {
                text = watch.changed() => {
                    let text = text.map_err(|error| anyhow!("{}: {error}", source.name));
                    (text.and_then(|text| source.load(&text, Some(&self.router.policy()))), false)
                }
                () = sleep(RETRY_INTERVAL), if waiting.is_some() => (waiting.take().context("nothing waits"), true),
            };
            waiting = config.as_ref().ok().cloned();
            let result = config.and_then(|config| self.apply(config));
            let reloads = &self.router.metrics.reloads;
            reloads.is_failing.store(result.is_err(), Relaxed);
            match result {
                Ok(()) => {
                    waiting = None;
                    reloads.successes.fetch_add(1, Relaxed);
                }
                Err(_) if is_retry => {}
                Err(problem) => {
                    error!("config not reloaded; keeping the last good one: {problem:#}");
                    reloads.failures.fetch_add(1, Relaxed);
                }
            }
            self.router.metrics.changes.notify_one();
        }
        std::future::pending().await
    }
}
