//! TLS on our own ports, with certificates that can change while we serve.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context as _, ensure};
use arc_swap::ArcSwap;
use rustls_aws_lc_rs::{DEFAULT_PROVIDER, DEFAULT_TLS13_PROVIDER};
use rustls_server::{
    RootCertStore, ServerConfig, Tls12CipherSuite,
    crypto::{self, Credentials, SelectedCredential},
    error::PeerIncompatible,
    pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer},
    server::{ClientHello, InvalidSniPolicy, ServerCredentialResolver, WebPkiClientVerifier},
};
use tracing::{error, info, warn};

use super::{MAX_PEM_BYTES, read_certificates, read_key};
use crate::support::text::Watch;

const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";

#[derive(Debug)]
pub struct Identity {
    /// The folder with the certificate and key. `None` if the certificate is self-signed.
    folder: Option<PathBuf>,
    current: ArcSwap<Credentials>,
}

impl Identity {
    /// From `tls.crt` and `tls.key` in `folder`, or else self-signed.
    pub fn open(folder: Option<&Path>) -> anyhow::Result<Arc<Self>> {
        let current = ArcSwap::from_pointee(folder.map_or_else(self_signed, read_pair)?);
        Ok(Arc::new(Self { folder: folder.map(Into::into), current }))
    }

    /// Takes up new files as they appear. A pair that does not match changes nothing.
    pub async fn follow(self: Arc<Self>) {
        let Some(folder) = &self.folder else { return };
        let watch = |name| Watch::from_now(&folder.join(name), MAX_PEM_BYTES);
        let (mut certificate, mut key) = (watch(CERTIFICATE), watch(KEY));
        loop {
            tokio::select! {
                _ = certificate.changed() => {}
                _ = key.changed() => {}
            }
            match read_pair(folder) {
                Ok(pair) if pair.identity == self.current.load().identity => {}
                Ok(pair) => {
                    self.current.store(Arc::new(pair));
                    info!(?folder, "certificate reloaded");
                }
                Err(problem) => error!("keeping the old certificate: {problem:#}"),
            }
        }
    }
}

impl ServerCredentialResolver for Identity {
    fn resolve(&self, hello: &ClientHello) -> Result<SelectedCredential, rustls_server::Error> {
        let signer = self.current.load().signer(hello.signature_schemes());
        signer.ok_or(PeerIncompatible::NoSignatureSchemesInCommon.into())
    }
}

fn credentials(
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) -> Result<Credentials, rustls_server::Error> {
    Credentials::from_der(crypto::Identity::from_cert_chain(chain)?.into(), key, &DEFAULT_PROVIDER)
}

/// The key is P-256 because Envoy's default TLS settings refuse P-384 and Ed25519.
fn self_signed() -> anyhow::Result<Credentials> {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let certificate = rcgen::CertificateParams::new(["localhost".to_owned()])?.self_signed(&key)?;
    let key = PrivatePkcs8KeyDer::from(key.serialize_der());
    Ok(credentials(vec![certificate.into()], key.into())?)
}

fn read_pair(folder: &Path) -> anyhow::Result<Credentials> {
    let chain = read_certificates(&folder.join(CERTIFICATE))?;
    let key = read_key(&folder.join(KEY))?;
    credentials(chain, key).with_context(|| {
        format!("{CERTIFICATE} and {KEY} in {} are not a usable pair", folder.display())
    })
}

#[derive(Debug, Default)]
pub struct Restrictions {
    pub needs_tls13: bool,
    /// The allowed TLS 1.2 suites, by Go's names. Empty allows all.
    pub cipher_suites: Vec<String>,
}

impl Restrictions {
    /// With `client_ca`, a client must show a certificate that it signed.
    pub fn server_config(
        &self,
        identity: Arc<Identity>,
        protocol: &str,
        client_ca: Option<&Path>,
    ) -> anyhow::Result<ServerConfig> {
        let mut provider = if self.needs_tls13 { DEFAULT_TLS13_PROVIDER } else { DEFAULT_PROVIDER };
        if !self.cipher_suites.is_empty() && !self.needs_tls13 {
            self.restrict(provider.tls12_cipher_suites.to_mut(), identity.folder.is_none())?;
        }
        let verifier = match client_ca {
            Some(path) => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(read_certificates(path)?);
                Arc::new(WebPkiClientVerifier::builder(roots.into(), &provider).build()?)
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let builder = ServerConfig::builder(provider.into()).with_client_cert_verifier(verifier);
        let mut config = builder.with_server_credential_resolver(identity)?;
        config.alpn_protocols = vec![protocol.as_bytes().to_vec().into()];
        // Istio sends its cluster's name. We have one certificate, so no name would choose it.
        config.invalid_sni_policy = InvalidSniPolicy::IgnoreAll;
        Ok(config)
    }

    fn restrict(
        &self,
        suites: &mut Vec<&Tls12CipherSuite>,
        is_self_signed: bool,
    ) -> anyhow::Result<()> {
        // Lists were written for the Go picker, whose self-signed key is RSA while ours is ECDSA.
        let plain = |name: &str| {
            let name = name.replace("POLY1305_SHA256", "POLY1305");
            if is_self_signed { name.replace("ECDHE_RSA", "ECDHE_ECDSA") } else { name }
        };
        let is_named = |suite: &Tls12CipherSuite, name: &str| {
            plain(&format!("{:?}", suite.common.suite)) == plain(name)
        };
        let is_offered = |name: &&String| suites.iter().any(|suite| is_named(suite, name));
        for name in self.cipher_suites.iter().filter(|name| !is_offered(name)) {
            warn!(name, "--tls-cipher-suites names no TLS 1.2 suite that usher offers");
        }
        suites.retain(|suite| self.cipher_suites.iter().any(|name| is_named(suite, name)));
        ensure!(
            !suites.is_empty(),
            "--tls-cipher-suites leaves none; usher has the ECDHE suites with GCM or ChaCha20"
        );
        Ok(())
    }
}
