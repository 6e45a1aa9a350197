//! The part of Envoy's config that never changes, made from one of the shipped configs.

use std::{net::SocketAddr, path::Path};

use anyhow::Context as _;
use serde_json::{Value, json};

use super::{certificate, envoy, routes, xds};
use crate::router::headers;

const PLAIN_CONFIG: &str = include_str!("../../../manifests/envoy.yaml");
const FALLBACK_CONFIG: &str = include_str!("../../../manifests/envoy-fallback.yaml");
/// The name of the shipped configs' first cluster.
pub const SERVERS: &str = "model_servers";
const MAX_SHARED_CONNECTIONS: u32 = 20_000;

/// What older releases of Envoy lack.
#[derive(Clone, Copy)]
pub struct Abilities {
    /// Whether it can retry along the picker's list.
    pub takes_lists: bool,
    /// False too where no keys can ever come.
    pub checks_keys: bool,
}

impl Abilities {
    pub async fn probe(binary: &Path, may_need_keys: bool) -> Self {
        let accepts = async |config: anyhow::Result<Value>| match config {
            Ok(config) => envoy::validate(binary, &config).await.is_ok(),
            Err(_) => false,
        };
        let with_keys = shipped(false).map(|mut config| {
            add_key_filters(manager_of(&mut config));
            config
        });
        let (takes_lists, checks_keys) = tokio::join!(accepts(shipped(true)), async {
            may_need_keys && accepts(with_keys).await
        });
        Self { takes_lists, checks_keys }
    }
}

pub struct Bootstrap {
    pub address: SocketAddr,
    pub picker: SocketAddr,
    pub abilities: Abilities,
    pub retries: u8,
    pub has_tls: bool,
    /// Whether clients are other people, who must not steer their own requests.
    pub is_shared: bool,
}

impl Bootstrap {
    /// The config, and the routes that were taken out of it for xDS to serve.
    pub fn build(&self, xds: SocketAddr, password: &str) -> anyhow::Result<(Value, Value)> {
        let mut config = shipped(self.abilities.takes_lists)?;
        config["node"] = json!({"id": password, "cluster": "usher"});
        // There is no admin port at which to read them.
        config["stats_config"] = json!({"stats_matcher": {"reject_all": true}});
        config["stats_flush_on_admin"] = json!(true);
        if self.is_shared {
            guard_against_clients(&mut config);
        }
        self.place_listener(&mut config["static_resources"]["listeners"][0]);
        let routes = self.edit_manager(manager_of(&mut config))?;

        let clusters = &mut config["static_resources"]["clusters"];
        if self.abilities.takes_lists {
            self.follow_the_picker_alone(&mut clusters[0]);
        }
        clusters[1]["load_assignment"] = assignment("usher", [self.picker]);
        // The picker is this process, on loopback.
        remove(&mut clusters[1], &["transport_socket", "health_checks"]);
        let load_assignment = assignment(xds::CLUSTER, [xds]);
        push(clusters, json!({"name": xds::CLUSTER, "load_assignment": load_assignment}));
        Ok((config, routes))
    }

    fn place_listener(&self, listener: &mut Value) {
        listener["address"] = address(self.address);
        if self.address.is_ipv6() && self.address.ip().is_unspecified() {
            listener["address"]["socket_address"]["ipv4_compat"] = json!(true);
        }
        // A second `usher up` must not quietly share the port.
        listener["enable_reuse_port"] = json!(false);
        if self.has_tls {
            let chain = &mut listener["filter_chains"][0];
            let secret = json!({"name": certificate::NAME, "sds_config": xds::source()});
            chain["transport_socket"] =
                certificate::transport_socket("tls_certificate_sds_secret_configs", secret);
            chain["transport_socket_connect_timeout"] = json!("10s");
        }
    }

    fn edit_manager(&self, manager: &mut Value) -> anyhow::Result<Value> {
        // With it, a client can find its request on the status page.
        manager["always_set_request_id_in_response"] = json!(true);
        for filters in filter_lists(manager) {
            let router = filters.last_mut().context("the shipped config has no router")?;
            router["typed_config"]["dynamic_stats"] = json!(false);
        }
        if self.abilities.checks_keys {
            add_key_filters(manager);
            manager["local_reply_config"] = routes::key_refusal();
        }
        let mut routes = manager["route_config"].take();
        remove(manager, &["route_config"]);
        manager["rds"] = json!({"route_config_name": "routes", "config_source": xds::source()});
        routes["name"] = json!("routes");
        if self.abilities.takes_lists {
            routes["virtual_hosts"][0]["routes"][0]["route"]["retry_policy"]["num_retries"] =
                json!(self.retries);
        }
        Ok(routes)
    }

    /// Left to itself, Envoy would try any server if it knows none on the picker's list, and that
    /// one may have another model.
    fn follow_the_picker_alone(&self, cluster: &mut Value) {
        remove(cluster, &["load_assignment", "dns_lookup_family", "typed_dns_resolver_config"]);
        cluster["type"] = json!("EDS");
        cluster["eds_cluster_config"] = json!({"eds_config": xds::source()});
        let policy = &mut cluster["load_balancing_policy"]["policies"][0];
        let policy = &mut policy["typed_extension_config"]["typed_config"];
        // Envoy joins its sources' lists, so a short list begins again.
        let list = policy["override_host_sources"][0].take();
        policy["override_host_sources"] = vec![list; usize::from(self.retries) + 1].into();
        // No request asks for a subset, so this policy never finds a server.
        policy["fallback_policy"] = json!({"policies": [{"typed_extension_config": {
            "name": "envoy.load_balancing_policies.subset",
            "typed_config": typed("load_balancing_policies.subset.v3.Subset", json!({
                "fallback_policy": "NO_FALLBACK",
                "subset_selectors": [{"keys": ["none"]}],
                "subset_lb_policy": policy["fallback_policy"].take(),
            })),
        }}]});
    }
}

fn guard_against_clients(config: &mut Value) {
    config["overload_manager"] = json!({"resource_monitors": [{
        "name": "envoy.resource_monitors.global_downstream_max_connections",
        "typed_config": typed(
            "resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig",
            json!({"max_active_downstream_connections": MAX_SHARED_CONNECTIONS}),
        ),
    }]});
    let manager = manager_of(config);
    manager["request_headers_timeout"] = json!("30s");
    manager["early_header_mutation_extensions"][0]["typed_config"]["mutations"] =
        headers::steering().map(|name| json!({"remove": name})).collect();
}

fn add_key_filters(manager: &mut Value) {
    filter_lists(manager).for_each(|filters| drop(filters.splice(..0, routes::key_filters())));
}

/// The filters of ordinary requests, and those of WebSockets.
fn filter_lists(manager: &mut Value) -> impl Iterator<Item = &mut Vec<Value>> {
    let fields = manager.as_object_mut().into_iter().flatten();
    fields.filter_map(|(name, value)| match &**name {
        "http_filters" => value.as_array_mut(),
        "upgrade_configs" => value[0]["filters"].as_array_mut(),
        _ => None,
    })
}

fn shipped(takes_lists: bool) -> anyhow::Result<Value> {
    Ok(serde_saphyr::from_str(if takes_lists { FALLBACK_CONFIG } else { PLAIN_CONFIG })?)
}

fn manager_of(config: &mut Value) -> &mut Value {
    &mut config["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]
}

fn remove(object: &mut Value, names: &[&str]) {
    object.as_object_mut().into_iter().for_each(|o| o.retain(|key, _| !names.contains(&&**key)));
}

fn push(list: &mut Value, item: Value) {
    if let Some(list) = list.as_array_mut() {
        list.push(item);
    }
}

/// Marks `fields` as the config of one of Envoy's extensions.
pub fn typed(extension: &str, mut fields: Value) -> Value {
    fields["@type"] = format!("type.googleapis.com/envoy.extensions.{extension}").into();
    fields
}

pub fn address(at: SocketAddr) -> Value {
    json!({"socket_address": {"address": at.ip(), "port_value": at.port()}})
}

pub fn assignment(cluster: &str, servers: impl IntoIterator<Item = SocketAddr>) -> Value {
    let listed = servers.into_iter().map(|at| json!({"endpoint": {"address": address(at)}}));
    json!({"cluster_name": cluster, "endpoints": [{"lb_endpoints": Value::from_iter(listed)}]})
}
