//! Follows a pool's InferenceObjectives and InferenceModelRewrites, in both of their API groups.

use std::sync::Arc;

use futures_util::future::join_all;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::DynamicObject;
use parking_lot::Mutex;
use serde::Deserialize;

use super::{
    Cluster, POOL_GROUP,
    objects::part_of,
    watch::{Objects, Watch},
};
use crate::pool::{Pool, Rewrite, Rules};

const OBJECTIVE: &str = "InferenceObjective";
const REWRITE: &str = "InferenceModelRewrite";

/// Where two objects share a kind and a name, the later group's is the one in force.
const GROUPS: [&str; 2] = ["inference.networking.x-k8s.io", "llm-d.ai"];

/// The spec of either kind.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub(super) struct Spec {
    pool_ref: PoolRef,
    priority: Option<i64>,
    #[serde(default)]
    rules: Vec<Rule>,
    #[serde(skip)]
    created_at: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct PoolRef {
    name: String,
    group: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default)]
struct Rule {
    matches: Vec<Match>,
    targets: Vec<RuleTarget>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct Match {
    model: ModelMatch,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct ModelMatch {
    value: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
struct RuleTarget {
    model_rewrite: String,
    weight: Option<u32>,
}

pub async fn follow(cluster: &Cluster, name: &str, group: &str, pool: &Pool, on_known: impl Fn()) {
    let kinds: Vec<_> =
        [OBJECTIVE, REWRITE].into_iter().flat_map(|k| GROUPS.map(|g| (k, g))).collect();
    let known = Mutex::new(vec![None; kinds.len()]);
    let publish = |place: usize, objects: &Objects<Spec>| {
        let mut known = known.lock();
        known[place] = Some(objects.clone());
        let merged = |lists: &[Option<Objects<Spec>>]| {
            lists.iter().flatten().flat_map(Clone::clone).collect()
        };
        let (objectives, rewrites) = known.split_at(GROUPS.len());
        pool.rules.store(Arc::new(compile(merged(objectives), merged(rewrites))));
        if known.iter().all(Option::is_some) {
            on_known();
        }
    };
    let follow_kind = |(place, (kind, api_group)): (usize, (&str, &str))| {
        let (name, group, publish) = (name.to_owned(), group.to_owned(), &publish);
        let watch = Watch {
            what: format!("{kind}.{api_group}"),
            api: cluster.api(api_group, "v1alpha2", kind),
            config: Default::default(),
            is_optional: true,
            digest: Box::new(move |object| spec_for(object, &name, &group)),
        };
        watch.run(move |objects| publish(place, objects))
    };
    let watches: Vec<_> = kinds.into_iter().enumerate().map(follow_kind).collect();
    join_all(watches).await;
}

fn spec_for(object: &DynamicObject, pool_name: &str, pool_group: &str) -> Option<Spec> {
    let spec: Spec = part_of(object, "spec")?;
    let PoolRef { name, group } = &spec.pool_ref;
    let is_ours = name == pool_name && group.as_deref().unwrap_or(POOL_GROUP) == pool_group;
    is_ours.then(|| Spec { created_at: object.metadata.creation_timestamp.clone(), ..spec })
}

/// Among rules of one sort, the oldest object wins, then the first by name, then its first rule.
fn compile(objectives: Objects<Spec>, rewrites: Objects<Spec>) -> Rules {
    let priority =
        |spec: Spec| spec.priority.unwrap_or(0).clamp(i32::MIN.into(), i32::MAX.into()) as i32;
    let priorities = objectives.into_iter().map(|(name, spec)| (name, priority(spec))).collect();
    let mut rules = Rules { priorities, ..Rules::default() };

    let mut rewrites = Vec::from_iter(rewrites);
    rewrites.sort_by(|(_, a), (_, b)| a.created_at.cmp(&b.created_at));
    for (name, spec) in rewrites {
        for Rule { matches, mut targets } in spec.rules {
            targets.retain(|target| !target.model_rewrite.is_empty());
            // With no weights the draw is even; with some, a target without one is never drawn.
            let is_weighted =
                targets.iter().any(|target| target.weight.is_some_and(|weight| weight > 0));
            let weighted = |t: RuleTarget| {
                (t.model_rewrite, if is_weighted { t.weight.unwrap_or(0) } else { 1 })
            };
            let rewrite = Rewrite {
                source: name.as_str().into(),
                targets: targets.into_iter().map(weighted).collect(),
            };
            if rewrite.targets.is_empty() {
                continue;
            }
            for Match { model } in &matches {
                rules.exact.entry(model.value.clone()).or_insert_with(|| rewrite.clone());
            }
            if matches.is_empty() {
                rules.catch_all.get_or_insert(rewrite);
            }
        }
    }
    rules
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn object(name: &str, year: u32, pool_ref: Value, rules: Value) -> Option<(String, Spec)> {
        let metadata =
            json!({"name": name, "creationTimestamp": format!("{year}-01-01T00:00:00Z")});
        let object = json!({"metadata": metadata, "spec": {"poolRef": pool_ref, "rules": rules}});
        Some((name.into(), spec_for(&serde_json::from_value(object).unwrap(), "pool", POOL_GROUP)?))
    }

    #[test]
    fn exact_beats_catch_all_then_age_name_and_order_decide() {
        let rule = |model: &str, to: &str| json!({"matches": [{"model": {"value": model}}], "targets": [{"modelRewrite": to}]});
        let catch_all =
            json!({"targets": [{"modelRewrite": "any", "weight": 1}, {"modelRewrite": "never"}]});
        let no_targets = json!({"matches": [{"model": {"value": "x"}}]});
        let ours = || json!({"name": "pool"});
        let objects = [
            object("oldest", 2020, ours(), json!([catch_all, no_targets])),
            object("a-newest", 2025, ours(), json!([rule("x", "new"), rule("y", "new")])),
            object("c", 2021, ours(), json!([rule("x", "later name")])),
            object("b", 2021, ours(), json!([rule("x", "first"), rule("x", "second")])),
            object("elsewhere", 2019, json!({"name": "other"}), json!([rule("x", "other pool")])),
            object(
                "regrouped",
                2019,
                json!({"name": "pool", "group": "x"}),
                json!([rule("x", "other group")]),
            ),
        ];
        let rules = compile(Objects::new(), objects.into_iter().flatten().collect());
        let targets = |model| rules.rewrite_of(model).unwrap().targets.clone();
        assert_eq!([targets("x"), targets("y")], [[("first".into(), 1)], [("new".into(), 1)]]);
        assert_eq!(targets("z"), [("any".into(), 1), ("never".into(), 0)]);
    }
}
