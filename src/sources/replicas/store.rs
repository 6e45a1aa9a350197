//! The commands that are sent to Valkey or Redis.

use std::{fmt, path::PathBuf, time::Duration};

use anyhow::{Context as _, anyhow};
use redis::{
    AsyncConnectionConfig, Client, ConnectionInfo, IntoConnectionInfo as _, RedisResult,
    TlsCertificates,
    aio::MultiplexedConnection,
    cmd,
    io::tcp::TcpSettings,
    streams::{StreamId, StreamRangeReply, StreamReadReply},
};

use super::prefix_history::LEAST_ENTRY_BYTES;
use crate::support::text;

const TIMEOUT: Duration = Duration::from_secs(2);
const BLOCK_MILLISECONDS: u32 = 500;
pub const PAGE_ENTRIES: usize = 64;
const FIELD: &str = "b";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct EntryId {
    /// Since 1970, by the store's clock.
    pub milliseconds: u64,
    pub number: u64,
}

impl EntryId {
    fn of(entry: &StreamId) -> Option<Self> {
        let (milliseconds, number) = entry.id.split_once('-')?;
        Some(Self { milliseconds: milliseconds.parse().ok()?, number: number.parse().ok()? })
    }
}

impl fmt::Display for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}", self.milliseconds, self.number)
    }
}

/// The store's connection settings. They hold the password, so there is no `Debug`.
pub struct Store {
    info: ConnectionInfo,
    password_file: Option<PathBuf>,
    ca: Option<Vec<u8>>,
    pub key: String,
    pub size: u64,
    /// How long a silent replica's requests count, if that is longer than usual.
    pub state_ttl: Duration,
}

pub struct Credentials {
    pub password: Option<String>,
    pub password_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
}

impl Store {
    /// No error repeats the URL, which may hold a password.
    pub fn new(
        url: &str,
        credentials: Credentials,
        key: String,
        size: u64,
    ) -> anyhow::Result<Self> {
        let Credentials { password, password_file, ca_file } = credentials;
        let info = url.into_connection_info();
        let info = info.map_err(|_| {
            anyhow!("--shared-state must be redis://HOST:PORT or rediss://HOST:PORT")
        })?;
        let read_ca = |path: PathBuf| {
            let pem = text::read_file(&path, 1 << 20).map(String::into_bytes);
            pem.with_context(|| format!("cannot read --shared-state-ca-file {}", path.display()))
        };
        // An ACL then needs no more commands than the stream does.
        let settings = info.redis_settings().clone().set_skip_set_lib_name();
        let info = with_password(info.set_redis_settings(settings), password)
            .set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let store = Self {
            info,
            password_file,
            ca: ca_file.map(read_ca).transpose()?,
            key,
            size,
            state_ttl: Duration::ZERO,
        };
        store.client()?;
        Ok(store)
    }

    pub fn address(&self) -> String {
        self.info.addr().to_string()
    }

    pub async fn connect(&self) -> anyhow::Result<Connection<'_>> {
        let config = AsyncConnectionConfig::new().set_connection_timeout(Some(TIMEOUT));
        let config = config.set_response_timeout(Some(TIMEOUT));
        let link = self.client()?.get_multiplexed_async_connection_with_config(&config).await?;
        Ok(Connection { store: self, link })
    }

    /// The password is read anew, since it may have been rotated.
    fn client(&self) -> anyhow::Result<Client> {
        let read = |path: &PathBuf| {
            let password = text::read_file(path, 64 << 10).map(|text| text.trim().to_owned());
            password.with_context(|| {
                format!("cannot read the shared state's password file {}", path.display())
            })
        };
        let info =
            with_password(self.info.clone(), self.password_file.as_ref().map(read).transpose()?);
        match self.ca.clone() {
            None => Ok(Client::open(info)?),
            root_cert => {
                Client::build_with_tls(info, TlsCertificates { client_tls: None, root_cert })
                    .context("--shared-state-ca-file needs PEM certificates, and a rediss:// URL")
            }
        }
    }
}

fn with_password(info: ConnectionInfo, password: Option<String>) -> ConnectionInfo {
    let Some(password) = password.filter(|password| !password.is_empty()) else { return info };
    let settings = info.redis_settings().clone().set_password(password);
    info.set_redis_settings(settings)
}

pub struct Connection<'a> {
    store: &'a Store,
    link: MultiplexedConnection,
}

impl Connection<'_> {
    pub async fn milliseconds(&mut self) -> RedisResult<u64> {
        let (seconds, micros): (u64, u64) = cmd("TIME").query_async(&mut self.link).await?;
        Ok(seconds * 1000 + micros / 1000)
    }

    pub async fn append(&mut self, entries: &[Vec<u8>]) -> RedisResult<()> {
        let (key, most) = (&self.store.key, self.store.size / LEAST_ENTRY_BYTES);
        let mut pipe = redis::pipe();
        for entry in entries {
            pipe.cmd("XADD").arg((key, "MAXLEN", "~", most, "*", FIELD, entry));
        }
        pipe.exec_async(&mut self.link).await
    }

    /// Reads a page of entries. One that another program wrote reads as empty.
    pub async fn read(
        &mut self,
        after: EntryId,
        waits: bool,
    ) -> RedisResult<Vec<(EntryId, Vec<u8>)>> {
        let mut read = cmd("XREAD");
        read.arg(("COUNT", PAGE_ENTRIES)).arg(waits.then_some(("BLOCK", BLOCK_MILLISECONDS)));
        read.arg(("STREAMS", &self.store.key, after.to_string()));
        let reply: Option<StreamReadReply> = read.query_async(&mut self.link).await?;
        let entries = reply.into_iter().flat_map(|reply| reply.keys).flat_map(|key| key.ids);
        let parse = |e: StreamId| Some((EntryId::of(&e)?, e.get(FIELD).unwrap_or_default()));
        Ok(entries.filter_map(parse).collect())
    }

    /// Drops the entries before `keep_from`, and returns the first that is left.
    pub async fn trim(&mut self, keep_from: EntryId) -> RedisResult<Option<EntryId>> {
        let (key, mut pipe) = (&self.store.key, redis::pipe());
        pipe.cmd("XTRIM").arg((key, "MINID", "~", keep_from.to_string())).ignore();
        pipe.cmd("XRANGE").arg((key, "-", "+", "COUNT", 1));
        let (first,): (StreamRangeReply,) = pipe.query_async(&mut self.link).await?;
        Ok(first.ids.first().and_then(EntryId::of))
    }

    /// A store that is out of memory refuses the very command that would trim the stream.
    pub async fn make_room(&mut self) -> RedisResult<()> {
        let length: u64 = cmd("XLEN").arg(&self.store.key).query_async(&mut self.link).await?;
        cmd("XTRIM").arg((&self.store.key, "MAXLEN", length / 2)).exec_async(&mut self.link).await
    }
}
