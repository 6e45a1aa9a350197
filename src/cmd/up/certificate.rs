//! The certificate that Envoy shows to clients, and its renewals.

use std::{
    net::Ipv4Addr,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context as _;
use serde_json::{Value, json};
use tracing::{error, info};

use super::{
    bootstrap::{address, typed},
    envoy,
    xds::Xds,
};
use crate::support::{text::Watch, tls};

pub const NAME: &str = "certificate";

pub struct Certificate {
    chain: PathBuf,
    key: PathBuf,
    envoy: PathBuf,
    watches: [Watch; 2],
    pair: Value,
}

impl Certificate {
    pub async fn open(chain: PathBuf, key: PathBuf, envoy: &Path) -> anyhow::Result<Self> {
        let watches = [&chain, &key].map(|path| Watch::from_now(path, tls::MAX_PEM_BYTES));
        let pair = read_pair(&chain, &key, envoy).await?;
        Ok(Self { chain, key, envoy: envoy.into(), watches, pair })
    }

    pub async fn offer(&self, xds: &Xds) {
        xds.secrets.publish(json!({"name": NAME, "tls_certificate": self.pair})).await;
    }

    /// Open connections keep the certificate that they began with.
    pub async fn follow(mut self, xds: Arc<Xds>) {
        loop {
            let [chain, key] = &mut self.watches;
            tokio::select! {
                _ = chain.changed() => {}
                _ = key.changed() => {}
            }
            match read_pair(&self.chain, &self.key, &self.envoy).await {
                Ok(pair) if pair == self.pair => {}
                Ok(pair) => {
                    self.pair = pair;
                    self.offer(&xds).await;
                    info!(file = ?self.chain, "certificate reloaded");
                }
                Err(problem) => error!("keeping the old certificate: {problem:#}"),
            }
        }
    }
}

/// A listener's TLS, whose certificate is given in `field`.
pub fn transport_socket(field: &str, certificate: Value) -> Value {
    let context = json!({"alpn_protocols": ["h2", "http/1.1"], field: [certificate]});
    let context = json!({"common_tls_context": context});
    json!({
        "name": "envoy.transport_sockets.tls",
        "typed_config": typed("transport_sockets.tls.v3.DownstreamTlsContext", context),
    })
}

/// Envoy judges the pair, since it takes fewer kinds of key than usher's own TLS does.
async fn read_pair(chain: &Path, key: &Path, binary: &Path) -> anyhow::Result<Value> {
    tls::read_certificates(chain).context("--tls-cert")?;
    tls::read_key(key).context("--tls-key")?;
    let pair = json!({
        "certificate_chain": {"inline_string": tls::read_pem(chain)?},
        "private_key": {"inline_string": tls::read_pem(key)?},
    });
    let trial = json!({"static_resources": {"listeners": [{
        "address": address((Ipv4Addr::LOCALHOST, 0).into()),
        "filter_chains": [{"transport_socket": transport_socket("tls_certificates", pair.clone())}],
    }]}});
    let verdict = envoy::validate(binary, &trial).await;
    verdict
        .with_context(|| format!("Envoy cannot use {} with {}", chain.display(), key.display()))?;
    Ok(pair)
}
