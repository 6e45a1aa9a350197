//! The parts of pools and pods that usher reads.

use std::net::{IpAddr, SocketAddr};

use kube::{ResourceExt as _, api::DynamicObject};
use serde::{Deserialize, de::DeserializeOwned};
use tracing::warn;

use crate::core::pool::{Discovered, Labels, Node, Target};

pub const POOL_GROUP: &str = "inference.networking.k8s.io";

/// The annotations that list a pod's active ports. The first wins whenever it is present.
const ACTIVE_PORTS: [&str; 2] =
    ["llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports"];

/// Parses an object's `spec` or `status`. A bad object is skipped, so its list does not fail.
pub(super) fn part_of<T: DeserializeOwned>(object: &DynamicObject, part: &str) -> Option<T> {
    let parsed = T::deserialize(object.data.get(part)?);
    if let Err(error) = &parsed {
        warn!(name = object.name_any(), %error, "skipping an object with a bad {part}");
    }
    parsed.ok()
}

/// Which pods, and which of their ports, are endpoints.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodQuery {
    pub selector: String,
    pub ports: Vec<u16>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub(super) struct PoolSpec {
    selector: PoolSelector,
    target_ports: Vec<Port>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
struct PoolSelector {
    match_labels: Labels,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct Port {
    number: u16,
}

#[derive(Deserialize)]
struct PodStatus {
    #[serde(rename = "podIP")]
    ip: Option<IpAddr>,
    #[serde(rename = "hostIP")]
    host_ip: Option<String>,
    #[serde(default)]
    conditions: Vec<Condition>,
}

#[derive(Deserialize)]
struct Condition {
    r#type: String,
    status: String,
}

impl PodQuery {
    /// The pool's pod query. `None` for an empty selector, which would match every pod.
    pub(super) fn of_pool(pool: &DynamicObject) -> Option<Self> {
        let PoolSpec { selector, target_ports } = part_of(pool, "spec")?;
        let terms: Vec<_> =
            selector.match_labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let ports = target_ports.iter().map(|port| port.number).collect();
        (!terms.is_empty()).then(|| Self { selector: terms.join(","), ports })
    }

    /// A ready pod has one endpoint for each active port, named by that port's index in the pool.
    pub(super) fn endpoints_of(&self, pod: &DynamicObject) -> Option<Vec<Discovered>> {
        let PodStatus { ip, host_ip, conditions } = part_of(pod, "status")?;
        let is_ready = conditions.iter().any(|c| c.r#type == "Ready" && c.status == "True");
        let ip = ip.filter(|_| is_ready)?;
        let node = Node {
            name: pod.data["spec"]["nodeName"].as_str().map(String::from),
            address: host_ip.and_then(|text| text.parse().ok()),
        };
        let listed = ACTIVE_PORTS.iter().find_map(|&key| pod.annotations().get(key));
        let is_active = |port| {
            listed.is_none_or(|list| list.split(',').any(|item| item.trim().parse() == Ok(port)))
        };
        let endpoint = |(rank, &port): (usize, &u16)| Discovered {
            target: Target {
                name: format!("{}-rank-{rank}", pod.name_any()),
                namespace: pod.namespace().unwrap_or_default(),
                address: SocketAddr::new(ip, port),
                node: node.clone(),
                rank_index: None,
            },
            labels: pod.labels().clone(),
        };
        let active = self.ports.iter().enumerate().filter(|&(_, &port)| is_active(port));
        Some(active.map(endpoint).collect())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn endpoints(ready: &str, annotations: Value) -> Vec<String> {
        let status =
            json!({"podIP": "fd00::1", "conditions": [{"type": "Ready", "status": ready}]});
        let pod = json!({"metadata": {"name": "p", "annotations": annotations}, "status": status});
        let query = PodQuery { selector: String::new(), ports: vec![8000, 8001] };
        let found = query.endpoints_of(&serde_json::from_value(pod).unwrap()).unwrap_or_default();
        found.iter().map(|e| format!("{} {}", e.target.name, e.target.address)).collect()
    }

    #[test]
    fn an_endpoint_knows_its_node() {
        let ready = json!([{"type": "Ready", "status": "True"}]);
        let status = json!({"podIP": "192.0.2.1", "hostIP": "192.0.2.9", "conditions": ready});
        let pod = json!({"metadata": {"name": "p"}, "spec": {"nodeName": "n"}, "status": status});
        let query = PodQuery { selector: String::new(), ports: vec![8000] };
        let found = query.endpoints_of(&serde_json::from_value(pod).unwrap()).unwrap();
        let expected = Node { name: Some("n".into()), address: "192.0.2.9".parse().ok() };
        assert_eq!(found[0].target.node, expected);
    }

    #[test]
    fn ready_pods_give_their_active_ports() {
        let [new, old] = ACTIVE_PORTS;
        let (first, second) = ("p-rank-0 [fd00::1]:8000", "p-rank-1 [fd00::1]:8001");
        assert_eq!(endpoints("True", json!({})), [first, second]);
        assert_eq!(endpoints("True", json!({old: "junk, 8001 ,9000"})), [second]);
        assert_eq!(endpoints("True", json!({old: "8001", new: "8000"})), [first]);
        assert!(endpoints("True", json!({old: "8001", new: ""})).is_empty());
        assert!(endpoints("False", json!({})).is_empty());
    }
}
