//! Session affinity, as a scorer or a filter: by a token that names the endpoint, or by a session
//! id that usher remembers.

use std::{
    borrow::Cow,
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use base64::{Engine as _, engine::general_purpose::STANDARD as BASE64};
use lru::LruCache;
use parking_lot::Mutex;
use twox_hash::XxHash3_64;

use super::{SESSION_ID_ATTRIBUTE, prelude::*};
use crate::core::pool::{EndpointId, Target};

/// Clients choose the ids, so only their hashes are kept, and only this many.
const MAX_SESSIONS: NonZeroUsize = NonZeroUsize::new(200_000).unwrap();

#[derive(Debug)]
struct Session {
    strategy: Strategy,
    /// The profile whose picks the session follows, if not the one that picks the destination.
    profile: Option<String>,
}

#[derive(Debug)]
enum Strategy {
    Token { header: String },
    Id(Bindings),
}

#[derive(Debug)]
enum IdSource {
    Header(String),
    AgentIdentity,
    /// It is found by name for each request, since a reload may replace it and keep the bindings.
    Producer(String),
    /// An attribute that no plugin produces.
    Absent,
}

#[derive(Debug)]
struct Bindings {
    sources: Vec<IdSource>,
    lifetime: Duration,
    bound: Mutex<LruCache<u64, (EndpointId, Instant)>>,
}

pub fn build_filter(parameters: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Filter> {
    build(parameters)
}

pub fn build_scorer(parameters: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Scorer> {
    build(parameters)
}

fn build(parameters: &mut Fields) -> Arc<Session> {
    let profile = parameters.text("profileName");
    Arc::new(Session { profile, strategy: read_strategy(parameters) })
}

fn read_strategy(parameters: &mut Fields) -> Strategy {
    let strategies = [("encoded_endpoint_header", false), ("session_id", true)];
    if parameters.choice("strategy", &strategies) == Some(true) {
        parameters.no_effect("encodedEndpointHeaderConfig", "the strategy is session_id");
        return Strategy::Id(parameters.section("sessionIdConfig", read_bindings));
    }
    parameters.no_effect("sessionIdConfig", "the strategy is not session_id");
    let header = parameters.section("encodedEndpointHeaderConfig", |c| c.header_name("header"));
    Strategy::Token { header: header.unwrap_or("x-session-token".into()) }
}

fn read_bindings(config: &mut Fields) -> Bindings {
    let mut sources = config.sections("sources", IdSource::read);
    if sources.is_empty() {
        sources.push(IdSource::Header("x-session-id".into()));
    }
    config.no_effect("evictionSweepSeconds", "a session expires at exactly its lifetime");
    let seconds = config.number("evictionTtlSeconds", 0.0..=1e9).filter(|&s| s > 0.0);
    let lifetime = Duration::from_secs_f64(seconds.unwrap_or(300.0));
    Bindings { sources, lifetime, bound: Mutex::new(LruCache::sparse(MAX_SESSIONS)) }
}

impl IdSource {
    fn read(source: &mut Fields) -> Option<Self> {
        let [header, attribute, producer] =
            ["header", "attribute", "producer"].map(|key| source.text(key));
        Some(match (header, attribute.as_deref(), producer) {
            (Some(header), None, _) => Self::Header(header.trim().into()),
            (None, Some("agent-identity"), None) => Self::AgentIdentity,
            (None, Some(SESSION_ID_ATTRIBUTE), Some(producer)) => Self::Producer(producer),
            (None, Some(_), _) => Self::Absent,
            _ => {
                source.error("header", "or attribute is required, and not both");
                return None;
            }
        })
    }

    fn id<'a>(
        &self,
        PluginContext { features, headers, .. }: PluginContext<'a>,
    ) -> Option<Cow<'a, str>> {
        match self {
            Self::Header(name) => headers.header(name),
            Self::AgentIdentity => {
                let names = features.policy.identity_headers.iter();
                names.filter_map(|name| headers.header(name)).find(|id| !id.trim().is_empty())
            }
            Self::Producer(name) => {
                let step = features.policy.plugins.iter().find(|step| *step.info.name == **name)?;
                let Plugin::SessionNamer(producer) = &*step.plugin else { return None };
                producer.session_id(headers)
            }
            Self::Absent => None,
        }
    }
}

impl Bindings {
    fn key(&self, ctx: PluginContext) -> Option<u64> {
        let mut ids = self.sources.iter().filter_map(|source| source.id(ctx));
        Some(XxHash3_64::oneshot(ids.find(|id| !id.trim().is_empty())?.trim().as_bytes()))
    }
}

impl Session {
    fn helper_stage(&self, features: &RequestFeatures) -> Option<Stage> {
        features.policy.helper_stage(self.profile.as_ref()?)
    }

    /// The session's endpoint, if it is among the candidates.
    fn bound_endpoint(&self, ctx: PluginContext, candidates: &[Candidate]) -> Option<EndpointId> {
        let mut endpoints = candidates.iter().map(Candidate::endpoint);
        let found = match &self.strategy {
            Strategy::Token { header } => {
                let token = BASE64.decode(&*ctx.headers.header(header)?).ok()?;
                let (namespace, name) = str::from_utf8(&token).ok()?.split_once('/')?;
                endpoints.find(|e| e.target.name == name && e.target.namespace == namespace)
            }
            Strategy::Id(bindings) => {
                let (id, last_seen) = *bindings.bound.lock().peek(&bindings.key(ctx)?)?;
                endpoints.find(|e| e.id == id).filter(|_| ctx.now <= last_seen + bindings.lifetime)
            }
        };
        found.map(|endpoint| endpoint.id)
    }
}

impl Filter for Session {
    fn narrowing(&self) -> Narrowing {
        Narrowing::Preference
    }

    fn filter(&self, ctx: PluginContext, candidates: &mut Vec<Candidate>, _: &mut Rng) {
        if let Some(home) = self.bound_endpoint(ctx, candidates) {
            candidates.retain(|candidate| candidate.endpoint().id == home);
        }
    }
}

impl Scorer for Session {
    fn score(&self, ctx: PluginContext, candidates: &[Candidate], scores: &mut [f64]) {
        let home = self.bound_endpoint(ctx, candidates);
        score_each(candidates, scores, |c| Some(f64::from(Some(c.endpoint().id) == home)));
    }
}

impl Observer for Session {
    /// Binds or renews a session. It moves only if its endpoint is gone, not if it was outscored.
    fn picked(&self, ctx: PluginContext, candidates: &[Candidate], chosen: &Candidate) {
        let chosen = chosen.endpoint().id;
        let follows = self.helper_stage(ctx.features);
        if let Strategy::Id(bindings) = &self.strategy
            && follows == ctx.features.policy.helper_stage(&ctx.profile.name)
            && let Some(key) = bindings.key(ctx)
            && self.bound_endpoint(ctx, candidates).is_none_or(|home| home == chosen)
        {
            bindings.bound.lock().put(key, (chosen, ctx.now));
        }
    }

    fn reply_headers(&self, assignment: &Assignment, _: Served, add: &mut dyn FnMut(&str, &str)) {
        let Strategy::Token { header } = &self.strategy else { return };
        let followed = match self.helper_stage(&assignment.features) {
            Some(stage) => assignment.helpers.iter().find(|helper| helper.stage == stage),
            None => Some(assignment),
        };
        if let Some(Target { namespace, name, .. }) = followed.map(|part| &part.endpoint.target) {
            add(header, &BASE64.encode(format!("{namespace}/{name}")));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::scheduler::test_support::*;
    use crate::testing::found;

    #[test]
    fn a_token_leads_back_to_its_endpoint() {
        let mut scorer = Fixture::new("[{type: session-affinity-scorer}]", 3);
        let mut filter = Fixture::new("[{type: session-affinity-filter}]", 3);
        let (assignment, mut token) = (scorer.send_to(1, prompt(9, 0, 0)), String::new());
        let session = scorer.policy.observers().next().unwrap();
        session.reply_headers(&assignment, Err(""), &mut |_, value| token = value.into());
        assert_eq!(BASE64.decode(&token).unwrap(), b"default/127.0.0.1:8001");
        for (token, scores, kept) in
            [(&*token.leak(), [0.0, 1.0, 0.0], &[1][..]), ("!", [0.0; 3], &[0, 1, 2])]
        {
            scorer.headers = vec![("x-session-token", token)];
            filter.headers = scorer.headers.clone();
            assert_eq!(scorer.scores(prompt(1, 0, 0)), scores);
            assert_eq!(filter.kept(prompt(1, 0, 0)), kept);
        }
    }

    #[test]
    fn an_id_is_bound_until_its_endpoint_leaves_or_it_expires() {
        let plugins = "[{type: session-affinity-filter, parameters: {strategy: session_id}}]";
        let mut fixture = Fixture::new(plugins, 3);
        fixture.headers = vec![("x-session-id", "s")];
        let home = fixture.serve(prompt(1, 0, 0));
        assert_eq!(fixture.kept(prompt(1, 0, 0)), [home]);

        fixture.pool.replace((0..3).filter(|&index| index != home).map(found));
        let new_home = fixture.serve(prompt(1, 0, 0));
        fixture.now += Duration::from_secs(299);
        assert!((0..10).all(|_| fixture.serve(prompt(1, 0, 0)) == new_home));
        fixture.now += Duration::from_secs(301);
        assert_eq!(fixture.kept(prompt(1, 0, 0)).len(), 2);
    }
}
