//! The three ports, bound before any other work starts so that one in use fails at once.

use std::{io, net::SocketAddr, sync::Arc};

use tokio::net::TcpListener;

use super::{
    flags::{ListenFlags, ServeFlags},
    health::Health,
    server::{Protocol, Server},
    workers::Workers,
};
use crate::admin::Pages;
use crate::extproc;
use crate::support::{
    process::{listen, vital},
    tls::ServerConfig,
};

pub struct Ports {
    grpc: TcpListener,
    health: TcpListener,
    metrics: TcpListener,
}

impl Ports {
    pub fn bind(flags: &ListenFlags) -> anyhow::Result<Self> {
        let bind = |port, flag| listen::bind(flags.bind_address, port, flag);
        Ok(Self {
            grpc: bind(flags.grpc_port, "--grpc-port")?,
            health: bind(flags.grpc_health_port, "--grpc-health-port")?,
            metrics: bind(flags.metrics_port, "--metrics-port")?,
        })
    }

    pub fn addresses(&self) -> io::Result<[SocketAddr; 3]> {
        Ok([self.grpc.local_addr()?, self.health.local_addr()?, self.metrics.local_addr()?])
    }

    /// Starts a server on each port, and returns the one that gateways call.
    pub fn serve(
        self,
        flags: &ServeFlags,
        [grpc_tls, metrics_tls]: [Option<ServerConfig>; 2],
        health: &Health,
        pages: Pages,
        tasks: &mut Vec<vital::Task>,
    ) -> io::Result<Arc<Server>> {
        let router = Arc::clone(&pages.router);
        let routes =
            extproc::routes(Arc::clone(&router), flags.routing.settings(flags.listen.shadow));
        let errors = &router.metrics.connection_errors;
        let mut gateways =
            Server::new(health.routes().merge(routes), Protocol::Grpc, &errors.ext_proc);
        gateways.tls = grpc_tls.map(Arc::new);
        gateways.workers =
            Workers::start(flags.listen.worker_threads, flags.routing.token_batch_window)?;
        gateways.is_superseded = health.supersessions();
        let gateways = Arc::new(gateways);
        let probes = Server::new(health.routes(), Protocol::Grpc, &errors.health);
        let mut pages = Server::new(pages.into_router(), Protocol::Http1, &errors.metrics);
        pages.tls = metrics_tls.map(Arc::new);
        tasks.push(vital::spawn("the ext_proc port", gateways.clone().accept(self.grpc)));
        tasks.push(vital::spawn("the health port", Arc::new(probes).accept(self.health)));
        tasks.push(vital::spawn("the metrics port", Arc::new(pages).accept(self.metrics)));
        Ok(gateways)
    }
}
