//! TLS for our ports and for the servers that we call.

mod client;
mod server;
mod stream;

use std::path::Path;

use anyhow::Context as _;
pub use client::Trust;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject as _};
pub use rustls_server::ServerConfig;
pub use server::{Identity, Restrictions};
pub use stream::TlsStream;

use crate::support::text;

pub const MAX_PEM_BYTES: u64 = 1 << 20;

pub fn read_pem(path: &Path) -> anyhow::Result<String> {
    text::read_file(path, MAX_PEM_BYTES).with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let certificates =
        CertificateDer::pem_slice_iter(read_pem(path)?.as_bytes()).collect::<Result<Vec<_>, _>>();
    let certificates = certificates.ok().filter(|all| !all.is_empty());
    certificates.with_context(|| format!("{} holds no PEM certificate", path.display()))
}

pub fn read_key(path: &Path) -> anyhow::Result<PrivateKeyDer<'static>> {
    let key = PrivateKeyDer::from_pem_slice(read_pem(path)?.as_bytes());
    key.ok().with_context(|| format!("{} holds no PEM private key", path.display()))
}
