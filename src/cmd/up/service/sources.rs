//! Reads and watches the service file and the servers' own key, and refuses what would be unsafe.

use std::{
    future::pending,
    os::unix::fs::PermissionsExt as _,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, anyhow, ensure};
use tracing::warn;

use super::super::{bootstrap::Abilities, file::ServiceFile, flags::DoorFlags};
use crate::config::MAX_BYTES;
use crate::support::{
    address::HostPort,
    http_client::read_token,
    text::{self, Watch},
};

type Watched = Option<(PathBuf, Watch)>;

pub struct Sources {
    file: ServiceFile,
    authorization: Option<String>,
    file_watch: Watched,
    key_watch: Watched,
    is_open: bool,
    has_tls: bool,
    allows_no_keys: bool,
    checks_keys: bool,
    scrapes_have_token: bool,
}

impl Sources {
    /// `servers` count if there is no file.
    pub fn open(
        servers: Vec<HostPort>,
        path: Option<PathBuf>,
        door: &DoorFlags,
        abilities: Abilities,
        scrapes_have_token: bool,
    ) -> anyhow::Result<Self> {
        let key_path = door.server_key_file.as_deref();
        let mut sources = Self {
            file: ServiceFile::default(),
            key_watch: key_path.map(|path| (path.into(), Watch::from_now(path, MAX_BYTES))),
            authorization: key_path.map(read_authorization).transpose()?,
            file_watch: None,
            is_open: door.is_open(),
            has_tls: door.tls_cert.is_some(),
            allows_no_keys: door.allow_no_keys,
            checks_keys: abilities.checks_keys,
            scrapes_have_token,
        };
        match path {
            Some(path) => {
                let text = text::read_file(&path, MAX_BYTES)
                    .with_context(|| format!("cannot read --file {}", path.display()))?;
                sources.take_text(&path, &text)?;
                sources.file_watch = Watch::new(&path, MAX_BYTES, text).map(|watch| (path, watch));
            }
            None => sources.take(ServiceFile { servers, ..ServiceFile::default() })?,
        }
        Ok(sources)
    }

    /// The last good one.
    pub fn file(&self) -> &ServiceFile {
        &self.file
    }

    /// The header that the servers want.
    pub fn authorization(&self) -> Option<&str> {
        self.authorization.as_deref()
    }

    /// Waits for an edit and names its file. A bad one changes nothing.
    pub async fn next_edit(&mut self) -> anyhow::Result<String> {
        let path = tokio::select! {
            (path, text) = changed(&mut self.file_watch) => {
                let text = text.map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
                self.take_text(&path, &text)?;
                path
            }
            (path, _) = changed(&mut self.key_watch) => {
                self.authorization = Some(read_authorization(&path)?);
                path
            }
        };
        Ok(path.display().to_string())
    }

    fn take_text(&mut self, path: &Path, text: &str) -> anyhow::Result<()> {
        let (name, (file, report)) = (path.display().to_string(), ServiceFile::parse(text));
        self.take(report.conclude(&name, file)?).with_context(|| name.clone())?;
        let is_public = path.metadata().is_ok_and(|file| file.permissions().mode() & 0o004 != 0);
        if is_public && self.file.keys.is_some() {
            warn!("every user of this machine may read the keys in {name}; run chmod o-r on it");
        }
        Ok(())
    }

    fn take(&mut self, file: ServiceFile) -> anyhow::Result<()> {
        let had_keys = self.file.keys.is_some();
        if file.keys.is_some() {
            ensure!(
                self.checks_keys,
                "this Envoy is too old to check keys and name their tenants; 1.36 and later can"
            );
        } else if !self.allows_no_keys {
            // A file that is cut short has lost its keys, and must not open the door.
            ensure!(
                !had_keys,
                "`keys` is gone, which would let everyone in; write `keys: []` to let nobody in, \
                 or restart to go without keys"
            );
            ensure!(
                !self.is_open,
                "with no keys, anyone who can reach --host could use the servers; list `keys` in \
                 a --file, or pass --allow-no-keys"
            );
        }
        self.file = file;
        self.warn_of_risks(had_keys);
        Ok(())
    }

    fn warn_of_risks(&self, had_keys: bool) {
        match &self.file.keys {
            None if self.is_open => warn!("there are no keys, so anyone who can connect is served"),
            None => {}
            Some(keys) if keys.is_empty() => warn!("`keys` is empty, so every request is refused"),
            Some(_) if had_keys => {}
            Some(_) => {
                if self.is_open && !self.has_tls {
                    warn!("keys cross the network in the clear; pass --tls-cert and --tls-key");
                }
                if self.scrapes_have_token && self.authorization.is_none() {
                    warn!(
                        "clients' keys stop here; if the servers need one, pass --server-key-file"
                    );
                }
            }
        }
    }
}

async fn changed(watched: &mut Watched) -> (PathBuf, Result<String, String>) {
    match watched {
        Some((path, watch)) => (path.clone(), watch.changed().await),
        None => pending().await,
    }
}

fn read_authorization(path: &Path) -> anyhow::Result<String> {
    let header = read_token(path).and_then(|header| Ok(header.to_str()?.to_owned()));
    header.with_context(|| format!("cannot use --server-key-file {}", path.display()))
}
