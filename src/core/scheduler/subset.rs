//! The endpoints that a gateway allows for one request.

use std::net::{IpAddr, SocketAddr};

use foldhash::HashSet;

/// A set of allowed addresses. An address without a port stands for all of its ports.
#[derive(Debug, Default)]
pub struct Subset(HashSet<(IpAddr, Option<u16>)>);

impl Subset {
    /// Adds a comma-separated list of `ip` and `ip:port`. Any other entry matches nothing.
    pub fn add(&mut self, list: &str) {
        let parse = |entry: &str| match entry.parse::<SocketAddr>() {
            Ok(address) => Some((address.ip(), Some(address.port()))),
            Err(_) => Some((entry.trim_matches(['[', ']']).parse().ok()?, None)),
        };
        self.0.extend(list.split(',').map(str::trim).filter_map(parse));
    }

    pub fn allows(&self, address: SocketAddr) -> bool {
        [Some(address.port()), None].iter().any(|port| self.0.contains(&(address.ip(), *port)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_count_where_they_are_given() {
        let mut subset = Subset::default();
        subset.add("127.0.0.1:1, 127.0.0.2,[::1]:1 ,[::2],0:0::3,junk");
        for allowed in ["127.0.0.1:1", "127.0.0.2:9", "[::1]:1", "[::2]:9", "[::3]:9"] {
            assert!(subset.allows(allowed.parse().unwrap()), "{allowed}");
        }
        for refused in ["127.0.0.1:2", "[::1]:2", "127.0.0.3:1"] {
            assert!(!subset.allows(refused.parse().unwrap()), "{refused}");
        }
    }
}
