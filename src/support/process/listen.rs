//! Opens listening sockets.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use anyhow::Context as _;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

/// With no `ip`, listens on every interface of both families. `flag` is named in an error.
pub fn bind(ip: Option<IpAddr>, port: u16, flag: &str) -> anyhow::Result<TcpListener> {
    // A host may have no IPv6 at all.
    let has_ipv6 = || Socket::new(Domain::IPV6, Type::STREAM, None).is_ok();
    let everywhere =
        || if has_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let listener = bind_to(SocketAddr::new(ip.unwrap_or_else(everywhere), port));
    let address = ip.map_or(format!("port {port}"), |ip| SocketAddr::new(ip, port).to_string());
    listener.with_context(|| format!("cannot listen on {address} ({flag})"))
}

fn bind_to(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    TcpListener::from_std(socket.into())
}
