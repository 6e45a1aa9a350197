//! The flags for sharing state between replicas.

use std::{fmt, path::PathBuf};

use anyhow::{Context as _, anyhow, ensure};

use super::{PoolFlags, values};
use crate::config::RedisSyncer;
use crate::sources::replicas::{Credentials, Store};

const PASSWORD_VARIABLE: &str = "USHER_SHARED_STATE_PASSWORD";

#[derive(clap::Args)]
pub struct SharingFlags {
    /// Share placements with the pool's other replicas through this Valkey or Redis, given as
    /// redis://HOST:PORT or rediss://HOST:PORT
    #[arg(long, value_name = "URL")]
    shared_state: Option<String>,
    /// A file with the password for --shared-state [default: the variable USHER_SHARED_STATE_PASSWORD]
    #[arg(long, value_name = "FILE", requires = "shared_state")]
    shared_state_password_file: Option<PathBuf>,
    /// A PEM file with the authority that signed the certificate of --shared-state [default: the system's]
    #[arg(long, value_name = "FILE", requires = "shared_state")]
    shared_state_ca_file: Option<PathBuf>,
    /// How much history --shared-state keeps, from which a new replica catches up
    #[arg(long, value_name = "SIZE", default_value = "32MiB", value_parser = values::size)]
    shared_state_size: usize,
}

impl SharingFlags {
    pub fn url(&self) -> Option<&str> {
        self.shared_state.as_deref().filter(|url| !url.is_empty())
    }

    /// The store that the flags name, or else the config's `syncer`.
    pub fn store(
        &self,
        pool: &PoolFlags,
        syncer: Option<&RedisSyncer>,
    ) -> anyhow::Result<Option<Store>> {
        let open = |url: &str, credentials| {
            ensure!(
                self.shared_state_size >= 64 << 10,
                "--shared-state-size must be at least 64KiB"
            );
            let key = format!("usher:{}/{}", pool.namespace(), pool.name());
            Store::new(url, credentials, key, self.shared_state_size as u64)
        };
        if let Some(url) = self.url() {
            let credentials = Credentials {
                password: std::env::var(PASSWORD_VARIABLE).ok(),
                password_file: self.shared_state_password_file.clone(),
                ca_file: self.shared_state_ca_file.clone(),
            };
            return open(url, credentials).map(Some);
        }
        let Some(syncer) = syncer else { return Ok(None) };
        // The error of `var` would show a value that is not UTF-8.
        let read = |name: &String| {
            std::env::var(name)
                .map_err(|_| anyhow!("redis-syncer's passwordEnv names {name:?}, which is not set"))
        };
        let credentials = Credentials {
            password: syncer.password_variable.as_ref().map(read).transpose()?,
            password_file: syncer.password_file.clone(),
            ca_file: None,
        };
        let mut store = open(&syncer.url(), credentials).context("cannot use redis-syncer")?;
        store.state_ttl = syncer.state_ttl.unwrap_or_default();
        Ok(Some(store))
    }
}

/// Omits the URL, which may hold a password.
impl fmt::Debug for SharingFlags {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("SharingFlags").finish_non_exhaustive()
    }
}
