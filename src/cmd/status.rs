//! `usher status`: the status page's summary, in a terminal.

use std::{
    fmt::Write as _,
    io::{self, Write as _},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context as _, anyhow, bail, ensure};
use bytes::Bytes;
use http::{HeaderValue, Request, StatusCode, Uri, header};
use http_body_util::{BodyExt as _, Empty, Limited};
use serde::Deserialize;

use crate::admin::{Level, Summary};
use crate::support::{
    address::{origin_of, url_of},
    http_client::{self, root_cause},
    tls::Trust,
};

/// The exit status when usher cannot be asked. 1 means that it says that the pool is not well.
pub const UNKNOWN: u8 = 2;
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 64 << 20;

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Exits with 0 if the pool is well, 1 if it is not, and 2 if usher cannot be asked."
)]
pub struct Args {
    /// usher's metrics port, or the address of its status page
    #[arg(default_value = "localhost:9090")]
    url: String,
    /// A file with the token that the status page needs in a cluster; or set USHER_TOKEN
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Print the summary as one JSON object
    #[arg(long)]
    json: bool,
    /// Trust these authorities for an https URL, and not the system's
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Accept any certificate
    #[arg(long, conflicts_with = "ca_file")]
    insecure_skip_verify: bool,
    /// A client certificate, for a port with --metrics-client-ca-file
    #[arg(long, value_name = "FILE", requires = "key_file")]
    cert_file: Option<PathBuf>,
    /// The key of --cert-file
    #[arg(long, value_name = "FILE", requires = "cert_file")]
    key_file: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Status {
    pool: String,
    summary: Option<Summary>,
}

pub async fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let url = data_url(&args.url)?;
    let reply = tokio::time::timeout(TIMEOUT, fetch(&url, args)).await;
    let reply = reply.unwrap_or_else(|_| Err(anyhow!("it did not answer within {TIMEOUT:?}")));
    let (pool, summary) = reply
        .and_then(|body| read(&body))
        .map_err(|error| anyhow!(printable(&format!("{error:#}"), "\n")))
        .with_context(|| format!("cannot ask usher at {}", origin_of(&url)))?;
    let text =
        if args.json { serde_json::to_string(&summary)? + "\n" } else { report(&pool, &summary) };
    match io::stdout().write_all(text.as_bytes()) {
        // The verdict stands, though a reader such as `head` has had enough.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(if summary.well { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
    }
}

/// Takes `HOST:PORT`, or the URL of any page on that port. A proxy's prefix is kept.
fn data_url(text: &str) -> anyhow::Result<Uri> {
    let url = url_of(text.trim())
        .context("expected HOST:PORT, or a URL such as http://HOST:PORT/status")?;
    ensure!(
        !origin_of(&url).contains('@'),
        "give the token by --token-file or USHER_TOKEN, not in the URL"
    );
    let path = url.path().trim_end_matches('/');
    let pages = ["/status", "/status.json", "/metrics"];
    let prefix = pages.iter().find_map(|page| path.strip_suffix(page)).unwrap_or(path);
    Ok(format!("{}{prefix}/status.json?picks=0", origin_of(&url)).parse()?)
}

async fn fetch(url: &Uri, args: &Args) -> anyhow::Result<Bytes> {
    let (mut request, token) = (Request::get(url), args.token()?);
    if let Some(token) = &token {
        request = request.header(header::AUTHORIZATION, token);
    }
    let trust = Trust {
        verifies: !args.insecure_skip_verify,
        ca_file: args.ca_file.clone(),
        identity: args.cert_file.clone().zip(args.key_file.clone()),
    };
    let client = http_client::new(trust.client_config()?);
    let reply = client.request(request.body(Empty::<Bytes>::new())?).await;
    let (head, body) = reply.map_err(|error| anyhow!(root_cause(&error)))?.into_parts();
    let body =
        Limited::new(body, MAX_REPLY_BYTES).collect().await.map_err(|e| anyhow!(e))?.to_bytes();
    match head.status {
        StatusCode::OK => Ok(body),
        StatusCode::UNAUTHORIZED if token.is_none() => {
            bail!("it needs a token that may get /metrics; give one by --token-file or USHER_TOKEN")
        }
        StatusCode::NOT_FOUND => bail!("it has no /status.json; is that usher's --metrics-port?"),
        status => {
            let start = String::from_utf8_lossy(&body[..body.len().min(1024)]);
            bail!("HTTP {}: {}", status.as_u16(), start.trim())
        }
    }
}

impl Args {
    fn token(&self) -> anyhow::Result<Option<HeaderValue>> {
        if let Some(path) = &self.token_file {
            let token = http_client::read_token(path);
            return token
                .map(Some)
                .with_context(|| format!("cannot read --token-file {}", path.display()));
        }
        let token = std::env::var("USHER_TOKEN").ok().filter(|token| !token.trim().is_empty());
        let header = token.map(|token| http_client::bearer(token.trim()));
        header.transpose().context("USHER_TOKEN must hold one token on one line")
    }
}

fn read(body: &[u8]) -> anyhow::Result<(String, Summary)> {
    let Status { pool, summary } = serde_json::from_slice(body)
        .context("its answer is not usher's status; is that usher's --metrics-port?")?;
    Ok((pool, summary.context("it is an older usher, which gives no summary")?))
}

fn report(pool: &str, summary: &Summary) -> String {
    let line = |text: &str| printable(text, "");
    let mut text =
        format!("{}: {}\n{}\n", line(pool), line(&summary.headline), line(&summary.detail));
    for problem in &summary.problems {
        let level = match problem.level {
            Level::Critical => "critical",
            Level::Warning => "warning",
            Level::Note => "note",
        };
        let lasted = humantime::format_duration(Duration::from_secs(problem.duration_ms / 1000));
        let since = problem.since.get(..19).unwrap_or_default().replace('T', " ");
        let (what, since) = (line(&problem.text), line(&since));
        let _ = write!(text, "\n{level:<10}{what}\n{:<10}Since {since} UTC, for {lasted}.\n", "");
    }
    text
}

/// Servers choose the names in the text, and those must not steer the terminal.
fn printable(text: &str, kept: &str) -> String {
    text.replace(|c: char| c.is_control() && !kept.contains(c), "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_page_of_the_port_leads_to_its_data() {
        for (given, base) in [
            ("localhost:9090", "http://localhost:9090"),
            ("https://[::1]:9090/metrics", "https://[::1]:9090"),
            ("http://a:1/status?request_id=b#requests", "http://a:1"),
            ("http://a/pods/b:9090/proxy/status/", "http://a/pods/b:9090/proxy"),
        ] {
            assert_eq!(data_url(given).unwrap().to_string(), format!("{base}/status.json?picks=0"));
        }
        for bad in ["", "localhost", "ftp://a:1", "http://me:secret@a:1"] {
            assert!(!data_url(bad).unwrap_err().to_string().contains("secret"), "{bad}");
        }
    }

    #[test]
    fn the_report_says_since_when_and_holds_no_control_codes() {
        let body =
            br#"{"pool": "p", "summary": {"well": false, "headline": "Bad.", "detail": "None.",
            "problems": [{"key": "k", "level": "critical", "text": "a\u001b[2J\nb", "endpoints": [],
            "models": [], "since": "2026-01-02T03:04:05.678Z", "duration_ms": 61500}]}}"#;
        let (pool, summary) = read(body).unwrap();
        let expected = "p: Bad.\nNone.\n\ncritical  a\u{fffd}[2J\u{fffd}b\n          \
                        Since 2026-01-02 03:04:05 UTC, for 1m 1s.\n";
        assert_eq!(report(&pool, &summary), expected);
        assert!(read(br#"{"pool": "p"}"#).unwrap_err().to_string().contains("older usher"));
    }
}
