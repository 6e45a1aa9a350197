//! Checks that the session producers have what they need, and that something reads them.

use std::collections::BTreeSet;

use super::{
    declarations::{Declaration, Declarations},
    kinds::*,
};
use crate::core::plugins::{
    SESSION_FILTER, SESSION_ID_ATTRIBUTE, SESSION_ID_PRODUCER, SESSION_SCORER,
};

pub fn check(declared: &mut Declarations) {
    let has_identity = declared.all.iter().any(|d| d.is(AGENT_IDENTITY));
    let producers = declared.all.iter().filter(|d| d.is(SESSION_ID_PRODUCER));
    let producers = BTreeSet::from_iter(producers.map(|producer| producer.name.clone()));
    let mut read = BTreeSet::new();
    for affinity in declared.all.iter_mut().filter(|d| d.is(SESSION_SCORER) || d.is(SESSION_FILTER))
    {
        let mut config = affinity.parameters.child("sessionIdConfig");
        // The plugin reads these itself, and reports any that are unknown.
        config.ignore_the_rest();
        for mut source in config.children("sources") {
            let reason = match (source.peek("attribute"), source.peek("producer").unwrap_or("")) {
                (None | Some(""), _) => continue,
                (Some(AGENT_IDENTITY), "") if has_identity => continue,
                (Some(SESSION_ID_ATTRIBUTE), producer) if producers.contains(producer) => {
                    read.insert(producer);
                    continue;
                }
                (Some(AGENT_IDENTITY), _) => "it needs the plugin agent-identity, and no producer",
                (Some(SESSION_ID_ATTRIBUTE), _) => "producer must name a session-id-producer",
                _ => "only SessionIDDataKey and agent-identity name sessions",
            };
            source.no_effect("attribute", reason);
        }
    }
    for declaration in &mut declared.all {
        let reason = if declaration.is(SESSION_STATE) {
            check_state_producer(declaration, has_identity);
            "no plugin reads what it records, in usher or in Router v1.0.0"
        } else if declaration.is(SESSION_ID_PRODUCER) && !read.contains(&*declaration.name) {
            "no session affinity names it among its sources"
        } else {
            continue;
        };
        let note = format!("{} has no effect: {reason}", declaration.name);
        declared.report.note(declaration.line, note);
    }
}

fn check_state_producer(
    Declaration { parameters, line, .. }: &mut Declaration,
    has_identity: bool,
) {
    parameters.number("evictionTtlSeconds", 0.0..=f64::MAX);
    parameters.number("evictionSweepSeconds", f64::MIN_POSITIVE..=f64::MAX);
    if !has_identity {
        let problem =
            format!("{SESSION_STATE} needs the plugin {AGENT_IDENTITY}, which names sessions");
        parameters.report.error(*line, problem);
    }
}
