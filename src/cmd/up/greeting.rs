//! What `usher up` prints once it serves: its addresses, the models, and a request to try.

use std::{collections::BTreeMap, net::SocketAddr};

use futures_util::future::join_all;
use tracing::warn;

use crate::sources::scrape::{Access, Fetcher, read_model_list};
use crate::support::address::{HostPort, local_address_of};

const MOST_NAMED: usize = 20;

pub struct Greeting {
    pub address: SocketAddr,
    pub has_tls: bool,
    pub needs_key: bool,
    pub metrics: SocketAddr,
    pub servers: Vec<HostPort>,
    pub aliases: BTreeMap<String, String>,
    pub routes_by_model: bool,
}

impl Greeting {
    pub async fn text(&self, access: &Access) -> String {
        let lists = join_all(self.servers.iter().map(|server| list(server, access))).await;
        let first = lists.iter().flatten().next();
        if !self.routes_by_model && lists.iter().flatten().any(|list| Some(list) != first) {
            warn!("the servers have different models, but --route-by-model is off");
        }
        let scheme = if self.has_tls { "https" } else { "http" };
        let (address, mut advice) = (local_address_of(self.address), String::new());
        if address != self.address {
            advice += "It listens on every interface, so others use this machine's name.\n";
        }
        if self.has_tls {
            advice += "If curl does not trust the certificate, add --cacert and its file.\n";
        }
        let (url, metrics) = (format!("{scheme}://{address}/v1"), self.metrics);
        let key = if self.needs_key { r#" -H "authorization: Bearer $KEY""# } else { "" };
        let model = first.and_then(|list| list.first()).map_or("MODEL", String::as_str);
        let model = serde_json::Value::from(model);
        let body =
            format!(r#"{{"model": {model}, "messages": [{{"role": "user", "content": "Hi"}}]}}"#);
        let (body, models) = (body.replace('\'', r"'\''"), self.describe(&lists));
        format!(
            "\nusher is ready at {url}\n\n{models}\n  \
             curl {url}/chat/completions{key} -H 'content-type: application/json' -d '{body}'\n\n\
             {advice}The reply's x-usher-endpoint header names the server that answered.\n\
             The status page is at http://{metrics}/status\n\
             Metrics are at http://{metrics}/metrics. Press Ctrl-C to stop.\n"
        )
    }

    /// A line for each model and alias, and one for the servers that gave no list.
    fn describe(&self, lists: &[Option<Vec<String>>]) -> String {
        let (mut models, mut unread) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (server, list) in self.servers.iter().zip(lists) {
            unread.extend(list.is_none().then(|| server.to_string()));
            for model in list.iter().flatten() {
                models.entry(model).or_default().push(server.to_string());
            }
        }
        let served = models.iter().map(|(model, at)| format!("{model:?} is on {}", at.join(", ")));
        let aliased =
            self.aliases.iter().map(|(alias, model)| format!("{alias:?} means {model:?}"));
        let mut lines = Vec::from_iter(served.chain(aliased));
        if lines.len() > MOST_NAMED {
            lines.splice(MOST_NAMED.., ["/v1/models has the rest".into()]);
        }
        if !unread.is_empty() {
            lines.push(format!("No list of models has come yet from {}", unread.join(", ")));
        }
        lines.iter().map(|line| format!("  {line}\n")).collect()
    }
}

/// `None` for a server that cannot be reached; its scraper says why.
async fn list(server: &HostPort, access: &Access) -> Option<Vec<String>> {
    let url: http::Uri = format!("http://{server}/v1/models").parse().ok()?;
    let body = Fetcher::new(url.clone(), access).get(url, "application/json").await.ok()?;
    Some(read_model_list(&body)?.names().map(String::from).collect())
}
