//! Follows a pool's InferenceObjectives and InferenceModelRewrites, in each group and version.

use std::sync::Arc;

use futures_util::future::join_all;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, Time};
use kube::{
    api::DynamicObject,
    core::{Selector, SelectorExt as _},
};
use parking_lot::Mutex;
use serde::Deserialize;

use super::{
    Cluster, POOL_GROUP,
    objects::part_of,
    watch::{Objects, Watch},
};
use crate::core::pool::{Labels, Pool, Rewrite, Rules};

const OBJECTIVE: &str = "InferenceObjective";
const REWRITE: &str = "InferenceModelRewrite";
const OLD_GROUP: &str = "inference.networking.x-k8s.io";

/// Kind, group and version. Where two objects share a kind and a name, the later one is in force.
const SOURCES: [(&str, &str, &str); 5] = [
    (OBJECTIVE, OLD_GROUP, "v1alpha2"),
    (OBJECTIVE, "llm-d.ai", "v1alpha2"),
    (OBJECTIVE, "llm-d.ai", "v1"),
    (REWRITE, OLD_GROUP, "v1alpha2"),
    (REWRITE, "llm-d.ai", "v1alpha2"),
];

/// The spec of either kind.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
pub(super) struct Spec {
    pool_ref: Option<PoolRef>,
    #[serde(default)]
    pool_refs: Vec<PoolRef>,
    /// Over the InferencePool's own labels.
    #[cfg_attr(test, schemars(schema_with = "super::schemas::any_object"))]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pool_selector: Option<LabelSelector>,
    priority: Option<i64>,
    #[serde(default)]
    rules: Vec<Rule>,
    #[serde(skip)]
    created_at: Option<Time>,
    #[serde(skip)]
    names_our_pool: bool,
}

impl Spec {
    /// `pool_labels` is `None` while there is no pool.
    fn applies_to(&self, pool_labels: Option<&Labels>) -> bool {
        let selector = || Selector::try_from(self.pool_selector.clone()?).ok();
        self.names_our_pool
            || pool_labels.zip(selector()).is_some_and(|(labels, s)| s.matches(labels))
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct PoolRef {
    name: String,
    group: Option<String>,
    kind: Option<String>,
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

/// Keeps a pool's rules in step with the objects, and with the labels that their selectors match.
pub struct RuleSet<'a> {
    pool: &'a Pool,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// The objects of each of the [`SOURCES`], once it has been listed.
    objects: [Option<Objects<Spec>>; SOURCES.len()],
    pool_labels: Option<Labels>,
}

impl<'a> RuleSet<'a> {
    pub fn new(pool: &'a Pool) -> Self {
        Self { pool, known: Mutex::default() }
    }

    pub fn set_pool_labels(&self, labels: Option<Labels>) {
        self.update(|known| known.pool_labels = labels);
    }

    pub async fn follow(&self, cluster: &Cluster, name: &str, group: &str, on_known: impl Fn()) {
        let follow_source = |(index, (kind, api_group, version)): (usize, (&str, &str, &str))| {
            let (name, group, on_known) = (name.to_owned(), group.to_owned(), &on_known);
            let watch = Watch {
                what: match version {
                    "v1alpha2" => format!("{kind}.{api_group}"),
                    _ => format!("{kind}.{version}.{api_group}"),
                },
                api: cluster.api(api_group, version, kind),
                config: Default::default(),
                is_optional: true,
                digest: Box::new(move |object| spec_for(object, &name, &group)),
            };
            watch.run(move |objects| {
                self.update(|known| known.objects[index] = Some(objects.clone()));
                if self.known.lock().objects.iter().all(Option::is_some) {
                    on_known();
                }
            })
        };
        let watches: Vec<_> = SOURCES.into_iter().enumerate().map(follow_source).collect();
        join_all(watches).await;
    }

    fn update(&self, change: impl FnOnce(&mut Known)) {
        let mut known = self.known.lock();
        change(&mut known);
        let in_force = |kind| {
            let lists = SOURCES.iter().zip(&known.objects).filter(|(source, _)| source.0 == kind);
            let objects = lists.flat_map(|(_, objects)| objects.clone().unwrap_or_default());
            objects.filter(|(_, spec)| spec.applies_to(known.pool_labels.as_ref())).collect()
        };
        self.pool.rules.store(Arc::new(compile(in_force(OBJECTIVE), in_force(REWRITE))));
    }
}

/// The object's spec, or `None` if it cannot apply to our pool, whatever the pool's labels.
fn spec_for(object: &DynamicObject, pool_name: &str, pool_group: &str) -> Option<Spec> {
    let spec: Spec = part_of(object, "spec")?;
    let is_ours = |PoolRef { name, group, .. }: &PoolRef| {
        name == pool_name && group.as_deref().unwrap_or(POOL_GROUP) == pool_group
    };
    let is_pool =
        |entry: &&PoolRef| matches!(entry.kind.as_deref(), None | Some("" | "InferencePool"));
    let names_our_pool =
        spec.pool_ref.iter().chain(spec.pool_refs.iter().filter(is_pool)).any(is_ours);
    let created_at = object.metadata.creation_timestamp.clone();
    let may_apply = names_our_pool || spec.pool_selector.is_some();
    may_apply.then_some(Spec { created_at, names_our_pool, ..spec })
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
        let other_group = json!({"name": "pool", "group": "x"});
        let objects = [
            object("oldest", 2020, ours(), json!([catch_all, no_targets])),
            object("a-newest", 2025, ours(), json!([rule("x", "new"), rule("y", "new")])),
            object("c", 2021, ours(), json!([rule("x", "later name")])),
            object("b", 2021, ours(), json!([rule("x", "first"), rule("x", "second")])),
            object("elsewhere", 2019, json!({"name": "other"}), json!([rule("x", "other pool")])),
            object("regrouped", 2019, other_group, json!([rule("x", "other group")])),
        ];
        let rules = compile(Objects::new(), objects.into_iter().flatten().collect());
        let targets = |model| rules.rewrite_of(model).unwrap().targets.clone();
        assert_eq!([targets("x"), targets("y")], [[("first".into(), 1)], [("new".into(), 1)]]);
        assert_eq!(targets("z"), [("any".into(), 1), ("never".into(), 0)]);
    }
}
