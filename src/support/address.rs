//! Addresses and URLs, as users write them.

use std::{
    fmt, io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    str::FromStr,
};

use http::Uri;

/// Text with no scheme is taken for an HTTP address.
fn parse(text: &str) -> Option<Uri> {
    if text.contains("://") { text.parse().ok() } else { format!("http://{text}").parse().ok() }
}

/// Takes `HOST:PORT` as well as HTTP and HTTPS URLs.
pub fn url_of(text: &str) -> Option<Uri> {
    let is_http = |url: &Uri| matches!(url.scheme_str(), Some("http" | "https"));
    parse(text).filter(is_http).filter(|url| text.contains("://") || url.port().is_some())
}

pub fn origin_of(url: &Uri) -> String {
    let authority = url.authority().map_or("", |authority| authority.as_str());
    format!("{}://{authority}", url.scheme_str().unwrap_or("http"))
}

/// Where this machine reaches a listener that is bound to `address`.
pub fn local_address_of(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(match address {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        });
    }
    address
}

/// Takes `HOST:PORT` and base URLs as well as the metrics URL itself.
pub fn metrics_url(source: &str) -> Option<Uri> {
    let url = url_of(source)?;
    match url.path().trim_end_matches('/') {
        "" | "/v1" => (origin_of(&url) + "/metrics").parse().ok(),
        _ => Some(url),
    }
}

/// A model server's `host:port`, from that text or from its base URL.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort(String);

impl FromStr for HostPort {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const EXPECTED: &str = "expected HOST:PORT, such as 127.0.0.1:8000 or [::1]:8000";
        let text = text.trim();
        let has_scheme = text.contains("://");
        let uri = parse(text).ok_or(EXPECTED)?;
        if uri.scheme_str() != Some("http") {
            return Err("only http:// servers can be routed to".into());
        }
        if !matches!(uri.path().trim_end_matches('/'), "" | "/v1") || uri.query().is_some() {
            return Err("requests keep their own path, so give the address without one".into());
        }
        // `Uri` lets brackets stand anywhere, and cuts such a host at its first colon.
        let is_whole = |host: &&str| match host.strip_prefix('[') {
            Some(rest) => rest.ends_with(']'),
            None => {
                !host.is_empty() && uri.authority().is_some_and(|all| !all.as_str().contains('['))
            }
        };
        let host = uri.host().filter(is_whole).ok_or(EXPECTED)?;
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
    /// `host` is a name, or an IP address with or without brackets.
    pub fn new(host: &str, port: u16) -> Option<Self> {
        match host.parse() {
            Ok(ip) => Some(Self(SocketAddr::new(ip, port).to_string())),
            Err(_) => format!("{host}:{port}").parse().ok().filter(|_| !host.contains('/')),
        }
    }

    /// The address itself, if there is no name to look up.
    pub fn literal(&self) -> Option<SocketAddr> {
        self.0.parse().ok()
    }

    /// Each address of a name is an endpoint. IPv4 is preferred, so that a server which has both
    /// kinds, as `localhost` does, counts once.
    pub async fn resolve(self) -> io::Result<Vec<SocketAddr>> {
        let mut addresses: Vec<_> = tokio::net::lookup_host(self.0).await?.collect();
        if addresses.iter().any(SocketAddr::is_ipv4) {
            addresses.retain(SocketAddr::is_ipv4);
        }
        addresses.sort();
        Ok(addresses)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
}
