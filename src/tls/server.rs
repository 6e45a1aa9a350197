//! TLS on our own ports, with certificates that can change while we serve.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context as _, ensure};
use arc_swap::ArcSwap;
use rustls::{
    ServerConfig, SupportedCipherSuite,
    pki_types::PrivatePkcs8KeyDer,
    server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier},
    sign::CertifiedKey,
    version::{TLS12, TLS13},
};
use tracing::{error, info, warn};

use super::{MAX_PEM_BYTES, provider, read_certificates, read_key, roots};
use crate::text::Watch;

const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";

#[derive(Debug)]
pub struct Identity {
    /// `None` if it is self-signed.
    folder: Option<PathBuf>,
    current: ArcSwap<CertifiedKey>,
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
                Ok(pair) if pair.cert == self.current.load().cert => {}
                Ok(pair) => {
                    self.current.store(Arc::new(pair));
                    info!(?folder, "certificate reloaded");
                }
                Err(problem) => error!("keeping the old certificate: {problem:#}"),
            }
        }
    }
}

impl ResolvesServerCert for Identity {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(self.current.load_full())
    }
}

/// The key is P-256 because Envoy's default TLS settings refuse P-384 and Ed25519.
fn self_signed() -> anyhow::Result<CertifiedKey> {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let certificate = rcgen::CertificateParams::new(["localhost".to_owned()])?.self_signed(&key)?;
    let key = PrivatePkcs8KeyDer::from(key.serialize_der());
    Ok(CertifiedKey::from_der(vec![certificate.into()], key.into(), &provider())?)
}

fn read_pair(folder: &Path) -> anyhow::Result<CertifiedKey> {
    let (chain, key) =
        (read_certificates(&folder.join(CERTIFICATE))?, read_key(&folder.join(KEY))?);
    let pair = CertifiedKey::from_der(chain, key, &provider());
    pair.with_context(|| {
        format!("{CERTIFICATE} and {KEY} in {} are not a usable pair", folder.display())
    })
}

#[derive(Debug, Default)]
pub struct Restrictions {
    pub needs_tls13: bool,
    /// For TLS 1.2, by Go's names. Empty allows all.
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
        let mut provider = provider();
        if !self.cipher_suites.is_empty() && !self.needs_tls13 {
            self.restrict(&mut provider.cipher_suites, identity.folder.is_none())?;
        }
        let provider = Arc::new(provider);
        let versions = if self.needs_tls13 { &[&TLS13][..] } else { &[&TLS13, &TLS12] };
        let builder = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(versions)?;
        let builder = match client_ca {
            Some(path) => {
                let roots = Arc::new(roots(read_certificates(path)?));
                builder.with_client_cert_verifier(
                    WebPkiClientVerifier::builder_with_provider(roots, provider).build()?,
                )
            }
            None => builder.with_no_client_auth(),
        };
        let mut config = builder.with_cert_resolver(identity);
        config.alpn_protocols = vec![protocol.into()];
        Ok(config)
    }

    fn restrict(
        &self,
        suites: &mut Vec<SupportedCipherSuite>,
        is_self_signed: bool,
    ) -> anyhow::Result<()> {
        // Lists were written for the Go picker, whose self-signed key is RSA while ours is ECDSA.
        let plain = |name: &str| {
            let name = name.replace("POLY1305_SHA256", "POLY1305");
            if is_self_signed { name.replace("ECDHE_RSA", "ECDHE_ECDSA") } else { name }
        };
        let is_named = |suite: &SupportedCipherSuite, name: &str| {
            plain(&format!("{:?}", suite.suite())) == plain(name)
        };
        for name in self
            .cipher_suites
            .iter()
            .filter(|name| !suites.iter().any(|suite| is_named(suite, name)))
        {
            warn!(name, "--tls-cipher-suites names a suite that usher does not offer");
        }
        let is_tls12 =
            |suite: &SupportedCipherSuite| matches!(suite, SupportedCipherSuite::Tls12(_));
        suites.retain(|suite| {
            !is_tls12(suite) || self.cipher_suites.iter().any(|name| is_named(suite, name))
        });
        ensure!(
            suites.iter().any(is_tls12),
            "--tls-cipher-suites leaves none; usher has the ECDHE suites with GCM or ChaCha20"
        );
        Ok(())
    }
}
