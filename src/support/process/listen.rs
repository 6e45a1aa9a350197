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
    let listener = match ip {
        Some(ip) => bind_to((ip, port).into()),
        None => bind_to((Ipv6Addr::UNSPECIFIED, port).into())
            .or_else(|_| bind_to((Ipv4Addr::UNSPECIFIED, port).into())),
    };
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
