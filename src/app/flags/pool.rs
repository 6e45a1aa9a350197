//! The flags that say where the endpoints come from.

use std::path::PathBuf;

use anyhow::{bail, ensure};

use super::{
    election::ElectionFlags,
    values::{self, Servers},
};
use crate::sources::kubernetes::{POOL_GROUP, PodQuery, PoolSource};
use crate::support::address::HostPort;

const MAX_TARGET_PORTS: usize = 8;

#[derive(Debug, clap::Args)]
pub struct PoolFlags {
    /// The model servers, in place of a cluster. Each address of a host name becomes an endpoint
    #[arg(long, value_name = "HOST:PORT,...", value_parser = values::servers)]
    pub endpoints: Vec<Servers>,
    /// The InferencePool to serve. Without one, this names the pool in metrics and shared state
    /// [default: the workload that $POD_NAME belongs to, or default]
    #[arg(long, value_name = "NAME")]
    pool_name: Option<String>,
    /// The pool's namespace [default: $NAMESPACE, or default]
    #[arg(long, value_name = "NAME")]
    pool_namespace: Option<String>,
    /// The API group by which InferenceObjectives and InferenceModelRewrites refer to the pool
    #[arg(long, value_name = "GROUP", default_value = POOL_GROUP)]
    pool_group: String,
    /// A label selector for the pods, in place of an InferencePool
    #[arg(long, value_name = "SELECTOR")]
    endpoint_selector: Option<String>,
    /// The ports on which the pods of --endpoint-selector serve
    #[arg(long, value_name = "PORT,...", value_parser = values::ports)]
    endpoint_target_ports: Vec<values::Ports>,
    /// The kubeconfig file for the cluster [default: $KUBECONFIG, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    pub election: ElectionFlags,
}

fn given(value: Option<String>) -> Option<String> {
    value.filter(|value| !value.is_empty())
}

impl PoolFlags {
    pub fn servers(&self) -> Vec<HostPort> {
        self.endpoints.iter().flat_map(|list| list.0.clone()).collect()
    }

    pub fn namespace(&self) -> String {
        let from_environment = || given(std::env::var("NAMESPACE").ok());
        given(self.pool_namespace.clone()).or_else(from_environment).unwrap_or("default".into())
    }

    pub fn pod_name(&self) -> Option<String> {
        given(std::env::var("POD_NAME").ok())
    }

    pub fn name(&self) -> String {
        let from_pod = || Some(workload_of(&self.pod_name()?).to_owned());
        given(self.pool_name.clone()).or_else(from_pod).unwrap_or("default".into())
    }

    /// The flags that were given, but have no effect on where the endpoints come from.
    pub fn idle_flags(&self, is_in_cluster: bool) -> Vec<&'static str> {
        let has_selector = given(self.endpoint_selector.clone()).is_some();
        let has_ports = self.endpoint_target_ports.iter().any(|list| !list.0.is_empty());
        let has_election = self.election.ha_enable_leader_election;
        let flags = [
            ("--endpoint-selector", has_selector && !is_in_cluster),
            ("--endpoint-target-ports", has_ports && !(has_selector && is_in_cluster)),
            ("--kubeconfig", self.kubeconfig.is_some() && !is_in_cluster),
            ("--ha-enable-leader-election", has_election && !is_in_cluster),
        ];
        flags.into_iter().filter_map(|(flag, is_idle)| is_idle.then_some(flag)).collect()
    }

    pub fn cluster_source(&self) -> anyhow::Result<PoolSource> {
        match (given(self.pool_name.clone()), given(self.endpoint_selector.clone())) {
            (Some(name), None) => Ok(PoolSource::Resource { name, group: self.pool_group.clone() }),
            (None, Some(selector)) => {
                let mut ports = Vec::new();
                for &port in self.endpoint_target_ports.iter().flat_map(|list| &list.0) {
                    if !ports.contains(&port) {
                        ports.push(port);
                    }
                }
                ensure!(
                    (1..=MAX_TARGET_PORTS).contains(&ports.len()),
                    "--endpoint-selector needs 1 to 8 --endpoint-target-ports"
                );
                Ok(PoolSource::Selector(PodQuery { selector, ports }))
            }
            (Some(_), Some(_)) => bail!("give --pool-name or --endpoint-selector, not both"),
            (None, None) => bail!(
                "no model servers were given; pass --endpoints HOST:PORT,... or, in a cluster, \
                 --pool-name or --endpoint-selector. See usher --help"
            ),
        }
    }
}

/// The Deployment or StatefulSet that a pod's name comes from, which its replicas share.
fn workload_of(pod: &str) -> &str {
    let Some((rest, last)) = pod.rsplit_once('-') else { return pod };
    match rest.rsplit_once('-') {
        // Kubernetes cuts a long name to 58 characters and appends five random ones with no dash.
        _ if pod.len() == 63 && last.len() > 5 => rest,
        Some((deployment, _hash)) if last.len() == 5 => deployment,
        _ if last.bytes().all(|byte| byte.is_ascii_digit()) => rest,
        _ => pod,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replicas_share_their_workloads_name() {
        for pod in ["my-epp-7d9f8b6c5d-x2x4z", "my-epp-12", "my-epp"] {
            assert_eq!(workload_of(pod), "my-epp");
        }
        let long = "meta-llama-3-1-70b-instruct-fp8-production-usher";
        assert_eq!(workload_of(&format!("{long}-7d9f8b6c5q79nt")), long);
    }
}
