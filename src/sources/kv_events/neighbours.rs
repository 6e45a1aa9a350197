//! Tells apart the publishers of several endpoints on one host.

use std::{net::SocketAddr, sync::Arc};

use super::decode::rank_of;
use crate::core::pool::{Endpoint, Pool};

/// The endpoints on this one's host, itself included, in order of port. Those whose ranks are
/// known are left out, since that says where they publish.
fn neighbours(pool: &Pool, endpoint: &Endpoint) -> Vec<Arc<Endpoint>> {
    let (members, ip) = (pool.members(), endpoint.target.address.ip());
    let from_host = &members[members.partition_point(|other| other.target.address.ip() < ip)..];
    let on_host = from_host.iter().take_while(|other| other.target.address.ip() == ip);
    on_host.filter(|other| !has_rank(endpoint) && !has_rank(other)).cloned().collect()
}

fn has_rank(endpoint: &Endpoint) -> bool {
    endpoint.target.rank_index.is_some() || endpoint.target.pod() != endpoint.target.name
}

pub fn shares_host(pool: &Pool, endpoint: &Endpoint) -> bool {
    neighbours(pool, endpoint).len() > 1
}

/// What an endpoint adds to the configured ports: its rank, or else its place on its host.
pub fn port_offset(pool: &Pool, endpoint: &Endpoint) -> u16 {
    let place = neighbours(pool, endpoint).iter().position(|other| other.id == endpoint.id);
    place.map_or(endpoint.target.rank(), |place| place as u16)
}

/// The endpoint that a message from `endpoint`'s publisher port is about. A place on a host is only
/// a guess, which the topic `kv@POD@MODEL` overrules. `None` is a server outside the pool.
pub fn sender(pool: &Pool, endpoint: &Arc<Endpoint>, frames: &[Vec<u8>]) -> Option<Arc<Endpoint>> {
    let (neighbours, own) = (neighbours(pool, endpoint), Some(Arc::clone(endpoint)));
    let [topic, _, payload] = frames else { return own };
    // The ranks of one server all give the topic of its first.
    if neighbours.len() < 2 || rank_of(payload) != Some(0) {
        return own;
    }
    let topic = String::from_utf8_lossy(topic);
    let pod = topic.split('@').nth(1).unwrap_or_default();
    let port = pod.parse().ok().map(|address: SocketAddr| address.port());
    let is_named =
        |e: &Arc<Endpoint>| e.target.name == pod || Some(e.target.address.port()) == port;
    neighbours.into_iter().find(is_named).or(own.filter(|_| port.is_none()))
}
