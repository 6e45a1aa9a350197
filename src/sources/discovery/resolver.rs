//! Turns a list of servers, by address or by name, into the pool's endpoints.

use std::{
    collections::{HashMap, HashSet},
    future::pending,
    io,
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tracing::{info, warn};

use crate::core::pool::{Discovered, Labels, Pool, Target};
use crate::support::address::HostPort;

const RESOLVE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    pub server: HostPort,
    /// The endpoint's name, which defaults to its address.
    pub name: Option<String>,
    pub namespace: String,
    pub labels: Labels,
    pub rank_index: Option<u16>,
}

impl Listed {
    pub fn unnamed(server: HostPort, namespace: &str) -> Self {
        Self {
            server,
            name: None,
            namespace: namespace.into(),
            labels: Labels::new(),
            rank_index: None,
        }
    }

    fn endpoints(&self, addresses: &[SocketAddr]) -> impl Iterator<Item = Discovered> {
        addresses.iter().map(move |&address| {
            let name = match &self.name {
                None => address.to_string(),
                Some(name) if addresses.len() == 1 => name.clone(),
                Some(name) => format!("{name}-{}", address.ip()),
            };
            let target = Target::new(name, self.namespace.clone(), address);
            let target = Target { rank_index: self.rank_index, ..target };
            Discovered { target, labels: self.labels.clone() }
        })
    }
}

/// Keeps `pool` equal to what the latest list resolves to. A slow name delays no other.
pub async fn follow(pool: Arc<Pool>, lists: watch::Receiver<Vec<Listed>>) {
    follow_with(&pool, lists, HostPort::resolve).await;
}

async fn follow_with<F>(
    pool: &Pool,
    mut lists: watch::Receiver<Vec<Listed>>,
    resolve: impl Fn(HostPort) -> F,
) where
    F: Future<Output = io::Result<Vec<SocketAddr>>>,
{
    // This outlasts a change of list, so that a name in both never drops out.
    let known = Mutex::new(HashMap::<HostPort, Vec<SocketAddr>>::new());
    loop {
        let list = lists.borrow_and_update().clone();
        let servers: HashSet<_> = list.iter().map(|listed| listed.server.clone()).collect();
        known.lock().retain(|server, _| servers.contains(server));
        known.lock().extend(servers.iter().filter_map(|s| Some((s.clone(), vec![s.literal()?]))));
        let publish = || {
            let known = known.lock();
            let resolved = list.iter().filter_map(|l| Some(l.endpoints(known.get(&l.server)?)));
            pool.replace(resolved.flatten());
        };
        publish();

        let follow_name = async |server: HostPort| {
            let mut is_failing = false;
            loop {
                match resolve(server.clone()).await {
                    Ok(addresses) => {
                        is_failing = false;
                        if known.lock().insert(server.clone(), addresses.clone()).as_ref()
                            != Some(&addresses)
                        {
                            info!(%server, ?addresses, "name resolved");
                            publish();
                        }
                    }
                    // A resolver that is down cannot be told from a name that is gone.
                    Err(error) if !std::mem::replace(&mut is_failing, true) => {
                        warn!(%server, %error, "cannot resolve; keeping its last addresses and retrying");
                    }
                    Err(_) => {}
                }
                tokio::time::sleep(RESOLVE_INTERVAL).await;
            }
        };
        let names: Vec<_> =
            servers.into_iter().filter(|server| server.literal().is_none()).collect();
        let resolving = async {
            join_all(names.into_iter().map(follow_name)).await;
            pending().await
        };
        tokio::select! {
            () = resolving => {}
            Ok(()) = lists.changed() => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::target;

    #[tokio::test(start_paused = true)]
    async fn names_are_resolved_again_and_outlast_a_failing_resolver_and_a_new_list() {
        let pool = Pool::default();
        let answer = Mutex::new(None);
        let resolve = async |server: HostPort| {
            if server.to_string() == "hangs:1" {
                pending::<()>().await;
            }
            answer.lock().clone().ok_or(io::Error::other("no such host"))
        };
        let listed = |server: &str| Listed::unnamed(server.parse().unwrap(), "default");
        let (list, lists) = watch::channel(vec![listed("hangs:1"), listed("pods:1")]);
        let script = async {
            for (indexes, expected) in [
                (None, vec![]),
                (Some(vec![0, 1]), vec![0, 1]),
                (None, vec![0, 1]),
                (Some(vec![2]), vec![2]),
            ] {
                *answer.lock() =
                    indexes.map(|i| i.into_iter().map(|i| target(i).address).collect());
                list.send_modify(|list| list.reverse());
                tokio::time::sleep(RESOLVE_INTERVAL * 2).await;
                let members: Vec<_> = pool.members().iter().map(|e| e.target.clone()).collect();
                assert_eq!(members, expected.into_iter().map(target).collect::<Vec<_>>());
            }
        };
        tokio::select! {
            () = follow_with(&pool, lists, resolve) => unreachable!(),
            () = script => {}
        }
    }
}
