//! Which servers are asked for tokens: one service, or the pool's own endpoints in turn.

use std::{fmt, net::SocketAddr, time::Duration};

use kube::core::{Selector, SelectorExt as _};

use crate::core::pool::{Endpoint, Pool};
use crate::support::tls::Trust;

#[derive(Clone, Debug, PartialEq)]
pub enum Renderers {
    /// The base URL has no trailing slash.
    Service {
        url: String,
        trust: Trust,
    },
    Pool(Discovery),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Discovery {
    /// The first that matches gives rank 0's port. With no rules, an endpoint renders on its own port.
    pub port_rules: Vec<(Selector, u16)>,
    pub attempt_timeout: Option<Duration>,
    /// The tokens that a renderer's context must hold, by its label and by its list of models.
    pub min_context: u64,
    pub context_label: Option<String>,
    pub reads_model_lists: bool,
}

impl Renderers {
    pub fn trust(&self) -> Trust {
        match self {
            Self::Service { trust, .. } => trust.clone(),
            Self::Pool(_) => Trust::default(),
        }
    }

    pub fn attempt_timeout(&self) -> Option<Duration> {
        match self {
            Self::Service { .. } => None,
            Self::Pool(discovery) => discovery.attempt_timeout,
        }
    }

    /// The base URL for this turn, and then any other to try if that one fails.
    pub fn urls(&self, pool: &Pool, model: &str, turn: usize) -> Vec<String> {
        let discovery = match self {
            Self::Service { url, .. } => return vec![url.clone()],
            Self::Pool(discovery) => discovery,
        };
        let members = pool.members();
        let can_render = |endpoint: &Endpoint| {
            endpoint.is_reachable()
                && !endpoint.is_loading()
                && discovery.has_context(endpoint, model)
        };
        let able = members.iter().filter(|endpoint| can_render(endpoint));
        let mut all = Vec::from_iter(able.filter_map(|endpoint| discovery.address_of(endpoint)));
        all.dedup();
        let url = |attempt| format!("http://{}", all[(turn % all.len() + attempt) % all.len()]);
        (0..all.len().min(2)).map(url).collect()
    }
}

impl Discovery {
    fn address_of(&self, endpoint: &Endpoint) -> Option<SocketAddr> {
        let (target, labels) = (&endpoint.target, endpoint.labels.load());
        if self.port_rules.is_empty() {
            return Some(target.address);
        }
        let (_, port) = self.port_rules.iter().find(|(selector, _)| selector.matches(&labels))?;
        Some(SocketAddr::new(target.address.ip(), port.checked_add(target.rank())?))
    }

    /// An endpoint that does not state a limit where one is looked for has none that will do.
    fn has_context(&self, endpoint: &Endpoint, model: &str) -> bool {
        let labelled = |key: &String| endpoint.labels.load().get(key)?.parse().ok();
        let listed = || endpoint.models()?.find(model)?.context_tokens;
        let limits =
            [self.context_label.as_ref().map(labelled), self.reads_model_lists.then(listed)];
        limits.into_iter().flatten().all(|tokens| tokens >= Some(self.min_context.max(1)))
    }
}

impl fmt::Display for Renderers {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Service { url, .. } => f.write_str(url),
            Self::Pool(_) => f.write_str("the pool's endpoints in turn"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use crate::config::{Config, PolicyChoice};
    use crate::core::pool::{Model, ModelList, Pool};
    use crate::support::yaml::Report;
    use crate::testing::found;

    fn ports(discovery: &str, pool: &Pool, turn: usize) -> String {
        let text = format!(
            "apiVersion: llm-d.ai/v1\nkind: EndpointPickerConfig\nplugins: [{{type: token-producer, \
             parameters: {{modelName: m, vllm: {{endpointDiscovery: {{{discovery}}}}}}}}}]"
        );
        let config = Config::load(&text, PolicyChoice::Config, None, &Report::default());
        let urls = config.unwrap().tokenizer.unwrap().renderers.urls(pool, "m", turn);
        urls.join(" ").replace("http://127.0.0.1:", "")
    }

    #[test]
    fn the_endpoints_that_can_render_take_turns() {
        let pool = Pool::default();
        let mut all = [0, 1, 2].map(found);
        for (rank, (one, context)) in all.iter_mut().zip(["4096", "8192", "many"]).enumerate() {
            one.labels.insert("context".into(), context.into());
            one.target.rank_index = Some(rank as u16);
        }
        pool.replace(all);
        for (at, tokens) in [(0, 9000), (2, 100)] {
            let model = Model { context_tokens: Some(tokens), ..Model::base("m") };
            pool.members()[at].publish_models(ModelList::new(vec![model], true));
        }
        let rule = "{selector: {matchLabels: {context: many}}, basePort: 9000}";
        for (discovery, turn, expected) in [
            ("", 0, "8000 8001"),
            ("", 5, "8002 8000"),
            (&*format!("portRules: [{rule}]"), 0, "9002"),
            (&*format!("portRules: [{rule}, {{basePort: 65535}}]"), 0, "65535 9002"),
            ("contextLimitLabel: context", 1, "8001 8000"),
            ("contextLimitLabel: context, minModelLen: 8192", 0, "8001"),
            ("discoverModelLimits: true", 0, "8000 8002"),
            ("discoverModelLimits: true, minModelLen: 101", 0, "8000"),
            ("discoverModelLimits: true, contextLimitLabel: context, minModelLen: 5000", 0, ""),
        ] {
            assert_eq!(ports(discovery, &pool, turn), expected, "{discovery}");
        }
        pool.members()[0].is_refusing.store(true, Relaxed);
        assert_eq!(ports("", &pool, 0), "8001 8002");
    }
}
