//! `redis-syncer`: names the server through which the replicas share their state.

use std::{fmt, path::PathBuf, time::Duration};

use super::{declarations::Declarations, kinds::REDIS_SYNCER};
use crate::support::{address::HostPort, yaml::Fields};

const AT_ONCE: &str = "usher publishes each event at once, away from the request's path";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RedisSyncer {
    address: String,
    database: u64,
    pub password_variable: Option<String>,
    pub password_file: Option<PathBuf>,
    /// How long the requests of a replica that has fallen silent still count.
    pub state_ttl: Option<Duration>,
}

impl RedisSyncer {
    pub fn url(&self) -> String {
        format!("redis://{}/{}", self.address, self.database)
    }
}

impl fmt::Display for RedisSyncer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "through {}, unless --shared-state is given", self.url())
    }
}

/// Reads the syncer that the `dataLayer` block names, or else the first.
pub fn read(block: &mut Fields, declared: &mut Declarations) -> Option<RedisSyncer> {
    let mut nested = block.child("crossReplica");
    nested.no_effect("syncInterval", AT_ONCE);
    nested.no_effect("publishTimeout", AT_ONCE);
    nested.ignore_the_rest();
    block.no_effect("crossReplicaSyncInterval", AT_ONCE);
    block.no_effect("crossReplicaPublishTimeout", AT_ONCE);

    let mut chosen = declared.all.iter().position(|d| d.is(REDIS_SYNCER));
    for (fields, key) in [(block, "crossReplicaSyncerPluginRef"), (&mut nested, "syncerPluginRef")]
    {
        if chosen.is_none() {
            fields.no_effect(key, "no redis-syncer is declared");
        } else if fields.text(key).is_some() {
            chosen =
                declared.resolve(fields, key, "a redis-syncer", |d| d.is(REDIS_SYNCER)).or(chosen);
        }
    }
    super::data_layer::read_one(
        declared,
        REDIS_SYNCER,
        &[],
        |at| chosen == Some(at),
        read_parameters,
    )
}

fn read_parameters(parameters: &mut Fields) -> RedisSyncer {
    // No error repeats the address, in which a password may have been put.
    let address = parameters.text("address").unwrap_or("localhost:6379".into());
    let parsed = address.parse::<HostPort>().ok().filter(|_| !address.contains('/'));
    if parsed.is_none() {
        parameters.error("address", "must be HOST:PORT; for TLS or a user, pass --shared-state");
    }
    if parameters.text("password").is_some() {
        parameters.error("password", "is refused; use passwordEnv or passwordFile");
    }
    parameters.no_effect("coordinationTTL", "no plugin of usher's agrees a value between replicas");
    let syncer = RedisSyncer {
        address: parsed.map(|address| address.to_string()).unwrap_or_default(),
        database: parameters.count("db").unwrap_or(0),
        password_variable: parameters.text("passwordEnv"),
        password_file: parameters.text("passwordFile").map(PathBuf::from),
        state_ttl: parameters.duration("stateTTL"),
    };
    if syncer.password_variable.is_some() && syncer.password_file.is_some() {
        parameters.error("passwordEnv", "and passwordFile cannot both be given");
    }
    syncer
}
