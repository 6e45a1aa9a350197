//! Keeps Envoy and the picker agreed on the servers' addresses. Envoy hears of each one first.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{bootstrap, xds::Xds};
use crate::core::pool::Pool;
use crate::sources::discovery::resolver::{self, Listed};
use crate::support::{address::HostPort, process::vital};

/// How long Envoy knows a server that has left, for the requests that were already sent its way.
const AFTERLIFE: Duration = Duration::from_secs(60);
const LONGEST_INTRODUCTION: Duration = Duration::from_secs(3);

pub struct Roster {
    wanted: watch::Sender<Vec<Listed>>,
    _tasks: [vital::Task; 2],
}

impl Roster {
    /// Also gives the addresses that the picker may use.
    pub fn start(
        servers: &[HostPort],
        namespace: String,
        xds: Arc<Xds>,
    ) -> (Self, watch::Receiver<Vec<Listed>>) {
        let (wanted, lists) = watch::channel(listed(servers));
        let (known, usable) = watch::channel(Vec::new());
        let resolved = Arc::new(Pool::default());
        let _tasks = [
            vital::spawn("the lookup of servers", resolver::follow(resolved.clone(), lists)),
            vital::spawn("the list of Envoy's servers", announce(resolved, namespace, xds, known)),
        ];
        (Self { wanted, _tasks }, usable)
    }

    /// Adds `servers`, and waits until the picker's `pool` has looked at each, so that they can take
    /// over from any that then leave.
    pub async fn introduce(&self, servers: &[HostPort], pool: &Pool) {
        self.wanted.send_if_modified(|wanted| {
            let new = Vec::from_iter(listed(servers).into_iter().filter(|s| !wanted.contains(s)));
            wanted.extend_from_slice(&new);
            !new.is_empty()
        });
        let until_known = async |server: &HostPort| {
            for address in server.clone().resolve().await.unwrap_or_default() {
                while pool.find(address).is_none_or(|e| e.awaits_scrape() && e.is_reachable()) {
                    sleep(Duration::from_millis(10)).await;
                }
            }
        };
        _ = timeout(LONGEST_INTRODUCTION, join_all(servers.iter().map(until_known))).await;
    }

    pub fn keep_only(&self, servers: &[HostPort]) {
        self.wanted.send_replace(listed(servers));
    }
}

fn listed(servers: &[HostPort]) -> Vec<Listed> {
    servers.iter().map(|server| Listed::unnamed(server.clone(), "")).collect()
}

async fn announce(
    resolved: Arc<Pool>,
    namespace: String,
    xds: Arc<Xds>,
    usable: watch::Sender<Vec<Listed>>,
) {
    let changes = resolved.changes();
    // Each address that Envoy knows, with the time at which it left.
    let mut known = BTreeMap::new();
    loop {
        let (members, now) = (Arc::clone(&resolved.members()), Instant::now());
        known.retain(|_, left_at: &mut Option<_>| now < *left_at.get_or_insert(now) + AFTERLIFE);
        known.extend(members.iter().map(|member| (member.target.address, None)));
        xds.endpoints
            .publish(bootstrap::assignment(bootstrap::SERVERS, known.keys().copied()))
            .await;
        let literals = members.iter().filter_map(|member| {
            let server = member.target.address.to_string().parse().ok()?;
            Some(Listed::unnamed(server, &namespace))
        });
        usable.send_replace(literals.collect());
        changes.notified().await;
    }
}
