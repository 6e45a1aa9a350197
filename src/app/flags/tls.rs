//! The flags for TLS on usher's own ports.

use anyhow::{Context as _, ensure};
use tracing::warn;

use super::values::{GoBool as _, given_path};
use crate::support::{
    process::vital,
    tls::{Identity, Restrictions, ServerConfig},
};

#[derive(Debug, clap::Args)]
pub struct TlsFlags {
    /// Serve ext_proc over TLS
    #[arg(long, go_bool = true)]
    pub secure_serving: bool,
    /// A folder with tls.crt and tls.key for the ext_proc port [default: a self-signed certificate]
    #[arg(long, value_name = "DIR")]
    cert_path: Option<String>,
    /// Reload the files in --cert-path when they change
    #[arg(long, go_bool = false)]
    enable_cert_reload: bool,
    /// Serve /metrics over TLS, with the tls.crt and tls.key in this folder, which are reloaded
    /// when they change
    #[arg(long, value_name = "DIR")]
    metrics_cert_dir: Option<String>,
    /// Require client certificates from this CA for /metrics
    #[arg(long, value_name = "FILE")]
    metrics_client_ca_file: Option<String>,
    /// The lowest version of TLS to accept, as VersionTLS12 or VersionTLS13 [default: VersionTLS12]
    #[arg(long, value_name = "VERSION", hide_possible_values = true)]
    #[arg(value_parser = ["", "VersionTLS10", "VersionTLS11", "VersionTLS12", "VersionTLS13"])]
    tls_min_version: Option<String>,
    /// The TLS 1.2 cipher suites to allow, by Go's names
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    tls_cipher_suites: Vec<String>,
}

impl TlsFlags {
    /// TLS for the ext_proc port and for the metrics port. Reloading runs in `tasks`.
    pub fn open(&self, tasks: &mut Vec<vital::Task>) -> anyhow::Result<[Option<ServerConfig>; 2]> {
        let folder = given_path(&self.cert_path);
        let metrics_folder = given_path(&self.metrics_cert_dir);
        let client_ca = given_path(&self.metrics_client_ca_file);
        ensure!(
            client_ca.is_none() || metrics_folder.is_some(),
            "--metrics-client-ca-file needs --metrics-cert-dir"
        );
        if self.enable_cert_reload && folder.is_none() {
            warn!("--enable-cert-reload has no effect without --cert-path");
        } else if folder.is_some() && !self.secure_serving {
            warn!("--cert-path has no effect with --secure-serving=false");
        }
        if let Some("VersionTLS10" | "VersionTLS11") = self.tls_min_version.as_deref() {
            warn!("--tls-min-version has no effect below VersionTLS12");
        }

        let suites = self.tls_cipher_suites.iter().map(|name| name.trim().to_owned());
        let restrictions = Restrictions {
            needs_tls13: self.tls_min_version.as_deref() == Some("VersionTLS13"),
            cipher_suites: suites.filter(|name| !name.is_empty()).collect(),
        };
        let mut open = |folder: Option<_>, reloads, protocol, client_ca| {
            let identity = Identity::open(folder)?;
            if reloads && folder.is_some() {
                tasks.push(vital::spawn("the certificate's reloading", identity.clone().follow()));
            }
            restrictions.server_config(identity, protocol, client_ca)
        };
        let grpc = self.secure_serving.then(|| open(folder, self.enable_cert_reload, "h2", None));
        let metrics = metrics_folder.map(|folder| open(Some(folder), true, "http/1.1", client_ca));
        Ok([
            grpc.transpose().context("cannot serve ext_proc over TLS")?,
            metrics.transpose().context("cannot serve /metrics over TLS")?,
        ])
    }
}
