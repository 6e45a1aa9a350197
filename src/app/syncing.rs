//! Whether the config's `redis-syncer` is used. That is settled when the picker starts.

use anyhow::ensure;
use tracing::info;

use super::flags::ServeFlags;
use crate::config::{Config, RedisSyncer};

pub enum Syncing {
    AsAtStart(Option<RedisSyncer>),
    /// The flags decide instead, for this reason.
    Overridden(&'static str),
}

impl Syncing {
    pub fn of(flags: &ServeFlags, config: &Config) -> Self {
        if flags.listen.shadow {
            Self::Overridden("a --shadow must change nothing")
        } else if flags.sharing.url().is_some() {
            Self::Overridden("--shared-state names the server")
        } else {
            Self::AsAtStart(config.syncer.clone())
        }
    }

    pub fn syncer(&self) -> Option<&RedisSyncer> {
        match self {
            Self::AsAtStart(syncer) => syncer.as_ref(),
            Self::Overridden(_) => None,
        }
    }

    /// Fails if `config` asks for other sharing than is in force.
    pub fn check(&self, config: &Config) -> anyhow::Result<()> {
        match self {
            Self::AsAtStart(syncer) => ensure!(
                *syncer == config.syncer,
                "redis-syncer cannot be added, changed or removed without a restart"
            ),
            Self::Overridden(reason) if config.syncer.is_some() => {
                info!("redis-syncer has no effect: {reason}");
            }
            Self::Overridden(_) => {}
        }
        Ok(())
    }
}
