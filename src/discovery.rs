//! Turns the addresses that the user gave into the pool's endpoints, and keeps them current.

use std::{fmt, io, net::SocketAddr, str::FromStr, sync::Arc, time::Duration};

use futures_util::future::join_all;
use http::Uri;
use parking_lot::Mutex;
use tracing::{info, warn};

use crate::pool::{Pool, Target};

const RESOLVE_INTERVAL: Duration = Duration::from_secs(2);

/// A model server's `host:port`, from that text or from its base URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort(String);

impl FromStr for HostPort {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const EXPECTED: &str = "expected HOST:PORT, such as 127.0.0.1:8000 or [::1]:8000";
        let text = text.trim();
        let has_scheme = text.contains("://");
        let url = if has_scheme { text.to_owned() } else { format!("http://{text}") };
        let uri: Uri = url.parse().map_err(|_| EXPECTED)?;
        if uri.scheme_str() != Some("http") {
            return Err("only http:// servers can be routed to".into());
        }
        if !matches!(uri.path().trim_end_matches('/'), "" | "/v1") || uri.query().is_some() {
            return Err("requests keep their own path, so give the address without one".into());
        }
        let host = uri.host().filter(|host| !host.is_empty()).ok_or(EXPECTED)?;
        let address = match uri.port_u16() {
            Some(port @ 1..) => format!("{host}:{port}"),
            _ if has_scheme && uri.authority().is_some_and(|all| all == host) => {
                return Ok(Self(format!("{host}:80")));
            }
            _ => return Err(EXPECTED.into()),
        };
        let has_credentials = uri.authority().is_some_and(|all| all.as_str().contains('@'));
        if has_credentials { Err(EXPECTED.into()) } else { Ok(Self(address)) }
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl HostPort {
    /// Each address of a name is an endpoint. IPv4 is preferred, so that a server which has both
    /// kinds, as `localhost` does, counts once.
    async fn resolve(self) -> io::Result<Vec<SocketAddr>> {
        let mut addresses: Vec<_> = tokio::net::lookup_host(self.0).await?.collect();
        if addresses.iter().any(SocketAddr::is_ipv4) {
            addresses.retain(SocketAddr::is_ipv4);
        }
        addresses.sort();
        Ok(addresses)
    }
}

/// Keeps `pool` equal to what `servers` resolve to. A slow name delays no other.
pub async fn follow(pool: Arc<Pool>, servers: Vec<HostPort>) {
    follow_with(&pool, &servers, HostPort::resolve).await;
}

async fn follow_with<F>(pool: &Pool, servers: &[HostPort], resolve: impl Fn(HostPort) -> F)
where
    F: Future<Output = io::Result<Vec<SocketAddr>>>,
{
    let known = Mutex::new(vec![Vec::new(); servers.len()]);
    let (known, resolve) = (&known, &resolve);
    let follow_one = async |(index, server): (usize, &HostPort)| {
        let mut is_failing = false;
        loop {
            match resolve(server.clone()).await {
                Ok(addresses) => {
                    is_failing = false;
                    let mut known = known.lock();
                    if known[index] != addresses {
                        info!(%server, ?addresses, "endpoint found");
                        known[index] = addresses;
                        pool.replace(known.iter().flatten().copied().map(Target::from));
                    }
                }
                // A resolver that is down cannot be told from a name that is gone.
                Err(error) if !std::mem::replace(&mut is_failing, true) => {
                    warn!(%server, %error, "cannot resolve; keeping its last addresses and retrying");
                }
                Err(_) => {}
            }
            if server.0.parse::<SocketAddr>().is_ok() {
                return;
            }
            tokio::time::sleep(RESOLVE_INTERVAL).await;
        }
    };
    join_all(servers.iter().enumerate().map(follow_one)).await;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::target;

    #[test]
    fn reads_addresses_as_people_write_them() {
        for (text, expected) in [
            (" gpu-1:8000", "gpu-1:8000"),
            ("[::1]:8000", "[::1]:8000"),
            ("http://localhost:8000/v1/", "localhost:8000"),
            ("http://gpu-1", "gpu-1:80"),
        ] {
            assert_eq!(text.parse::<HostPort>().unwrap().to_string(), expected);
        }
        let bad =
            ["gpu-1", "::1:80", ":80", "a:0", "http://a:99999", "https://a:1", "a:1/x", "u@a:1"];
        for text in bad {
            assert!(text.parse::<HostPort>().is_err(), "{text}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn names_are_resolved_again_and_outlast_a_failing_resolver() {
        let pool = Pool::default();
        let answer = Mutex::new(None);
        let resolve = async |server: HostPort| {
            if server.0 == "hangs:1" {
                std::future::pending::<()>().await;
            }
            answer.lock().clone().ok_or(io::Error::other("no such host"))
        };
        let script = async {
            for (indexes, expected) in [
                (None, vec![]),
                (Some(vec![0, 1]), vec![0, 1]),
                (None, vec![0, 1]),
                (Some(vec![2]), vec![2]),
            ] {
                *answer.lock() =
                    indexes.map(|i| i.into_iter().map(|i| target(i).address).collect());
                tokio::time::sleep(RESOLVE_INTERVAL * 2).await;
                let members: Vec<_> = pool.members().iter().map(|e| e.target.clone()).collect();
                assert_eq!(members, expected.into_iter().map(target).collect::<Vec<_>>());
            }
        };
        let servers = ["hangs:1".parse().unwrap(), "pods:1".parse().unwrap()];
        tokio::select! {
            () = follow_with(&pool, &servers, resolve) => unreachable!(),
            () = script => {}
        }
    }
}
