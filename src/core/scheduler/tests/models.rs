//! A pool with several models.

use std::sync::atomic::Ordering::Relaxed;

use crate::core::{
    flow_control::Wait,
    health::Fault,
    pool::{LoraSlots, Model, ModelList},
    scheduler::test_support::*,
};
use crate::testing::found;

pub(super) const OWN: &str = "[]";
pub(super) const QUEUE_SCORER: &str = "[{type: queue-scorer}]";
pub(super) const LIMITED: &str = "[{type: concurrency-detector, name: d, parameters: {maxConcurrency: 1}}]\n\
    featureGates: [flowControl]\nflowControl: {saturationDetector: {pluginRef: d}}";

/// Each list is names with spaces between, where `a<m` is an adapter of `m`. `?` is never read,
/// and a list that begins with `~` comes from metrics.
pub(super) fn serving(plugins: &str, lists: &[&str]) -> Fixture {
    let fixture = Fixture::new(plugins, lists.len());
    lists.iter().enumerate().for_each(|(index, names)| list(&fixture, index, names));
    fixture
}

fn list(fixture: &Fixture, index: usize, names: &str) {
    let model = |name: &str| match name.split_once('<') {
        Some((adapter, base)) => Model::adapter(adapter, base),
        None => Model::base(name),
    };
    if names != "?" {
        let models = names.trim_start_matches('~').split(' ').map(model).collect();
        fixture.pool.members()[index]
            .publish_models(ModelList::new(models, !names.starts_with('~')));
    }
}

/// The endpoints that 60 requests for a model go to.
pub(super) fn reached(fixture: &mut Fixture, model: &'static str) -> Vec<usize> {
    fixture.model = model;
    let open = Vec::from_iter((0..60).map(|request| fixture.send(prompt(1, 0, request))));
    let mut indexes = Vec::from_iter(open.iter().map(index_of));
    open.into_iter().for_each(|assignment| fixture.finish(assignment, RAN));
    indexes.sort_unstable();
    indexes.dedup();
    indexes
}

fn refusal(fixture: &mut Fixture, model: &'static str) -> Option<Unassigned> {
    fixture.model = model;
    fixture.try_send(prompt(1, 0, 0)).err()
}

/// Sends requests, of which those that reach `broken` end with `status`.
pub(super) fn run(fixture: &mut Fixture, models: &[&'static str], broken: &[usize], status: u16) {
    for (request, model) in (0..300).zip(models.iter().cycle()) {
        fixture.model = model;
        fixture.now += std::time::Duration::from_millis(1);
        let assignment = fixture.send(prompt(request, 0, request));
        let fault = broken.contains(&index_of(&assignment)).then_some(Fault::Status(status));
        end(&mut fixture.scheduler, assignment, fault, fixture.now);
    }
}

#[test]
fn a_request_goes_only_where_its_model_is_or_may_be() {
    for plugins in [OWN, QUEUE_SCORER] {
        let mut fixture = serving(plugins, &["chat big", "chat", "coder", "?", "~chat"]);
        assert_eq!(reached(&mut fixture, "chat"), [0, 1, 3, 4]);
        assert_eq!(reached(&mut fixture, "big"), [0, 3, 4]);
        assert_eq!(reached(&mut fixture, "coder"), [2, 3]);
        assert_eq!(reached(&mut fixture, "unknown"), [0, 1, 2, 3, 4]);
        assert_eq!(reached(&mut fixture, ""), [0, 1, 2, 3, 4]);
        list(&fixture, 1, "coder");
        fixture.pool.members()[3].is_unconfirmed.store(true, Relaxed);
        assert_eq!(reached(&mut fixture, "coder"), [1, 2]);
        fixture.scheduler.settings.routes_by_model = false;
        assert_eq!(reached(&mut fixture, "coder"), [0, 1, 2, 3, 4]);
    }
}

#[test]
fn a_newcomer_is_not_taken_to_have_the_only_model() {
    let mut fixture = serving(OWN, &["chat", "?"]);
    fixture.pool.members()[1].is_unconfirmed.store(true, Relaxed);
    assert_eq!(reached(&mut fixture, "chat"), [0]);
}

#[test]
fn an_unknown_name_is_refused_only_if_every_list_has_been_read() {
    let mut fixture = serving(OWN, &["chat", "?"]);
    fixture.scheduler.settings.rejects_unknown_models = true;
    assert_eq!(reached(&mut fixture, "coder"), [1]);
    list(&fixture, 1, "chat");
    assert_eq!(refusal(&mut fixture, "coder"), Some(Unassigned::UnknownModel));
    assert!(fixture.pool.members()[0].models_wanted.load(Relaxed));
    assert_eq!(reached(&mut fixture, ""), [0, 1]);
}

#[test]
fn a_model_that_is_down_is_not_answered_by_another() {
    let mut fixture = serving(OWN, &["chat", "coder"]);
    fixture.scheduler.settings.remembers_departed_models = true;
    fixture.pool.members()[1].is_refusing.store(true, Relaxed);
    assert_eq!(refusal(&mut fixture, "coder"), Some(Unassigned::ModelDown));
    fixture.pool.replace([found(0)]);
    assert_eq!(refusal(&mut fixture, "coder"), Some(Unassigned::ModelDown));
    assert_eq!(reached(&mut fixture, "chat"), [0]);
    fixture.now += std::time::Duration::from_secs(3601);
    assert_eq!(reached(&mut fixture, "coder"), [0]);
}

#[test]
fn a_model_that_is_full_or_down_holds_up_no_other() {
    let mut fixture = serving(LIMITED, &["chat sql<chat", "chat", "coder", "embed"]);
    fixture.pool.members()[3].is_refusing.store(true, Relaxed);
    fixture.occupy(&[1, 0, 1, 0]);
    let mut reach_of = |model| match refusal(&mut fixture, model) {
        Some(Unassigned::MustWait(Wait::NoRoom(Some(reach)))) => reach,
        other => panic!("{model}: {other:?}"),
    };
    let mut reaches = ["sql", "coder", "embed"].map(&mut reach_of).to_vec();
    assert_eq!(refusal(&mut fixture, "chat"), None);
    let Some(Unassigned::MustWait(Wait::NoRoom(Some(chat)))) = refusal(&mut fixture, "chat") else {
        panic!("the chat model is full");
    };
    reaches.push(chat);
    reaches.sort_unstable();
    assert!(reaches.windows(2).all(|pair| pair[0] != pair[1]));
}

#[test]
fn only_ushers_own_policy_avoids_an_endpoint_that_lacks_the_adapter() {
    let lists = ["m sql<m", "m", "m sql<m", "other"];
    assert_eq!(reached(&mut serving(QUEUE_SCORER, &lists), "sql"), [0, 1, 2]);
    assert_eq!(reached(&mut serving("[{type: models-responder}]", &lists), "sql"), [0, 2]);
    let mut fixture = serving(OWN, &lists);
    assert_eq!(reached(&mut fixture, "sql"), [0, 2]);
    assert_eq!(reached(&mut fixture, "m:sql"), [0, 2]);

    for (index, running) in [(0, "x"), (2, "sql")] {
        let lora = Some(LoraSlots { running: vec![running.into()], ..LoraSlots::default() });
        fixture.report(index, Reading { lora, ..waiting(0) });
    }
    fixture.model = "sql";
    assert!((100..120).all(|request| fixture.serve(prompt(request, 0, request)) == 2));
    [0, 2].iter().for_each(|&at| fixture.pool.members()[at].is_refusing.store(true, Relaxed));
    assert_eq!(reached(&mut fixture, "sql"), [1]);
}

#[test]
fn the_responder_screens_even_if_routing_by_model_is_off() {
    let mut fixture = serving("[{type: models-responder}]", &["m sql<m", "other", "?"]);
    fixture.scheduler.settings.routes_by_model = false;
    assert_eq!(reached(&mut fixture, "m"), [0, 2]);
    assert_eq!(reached(&mut fixture, "sql"), [0]);
    assert_eq!(reached(&mut fixture, "unknown"), [2]);
}

#[test]
fn an_endpoint_is_compared_only_with_those_of_its_model() {
    let lists = ["chat", "chat", "coder", "coder"];
    let mut fixture = serving(OWN, &lists);
    run(&mut fixture, &["chat", "coder"], &[2, 3], 500);
    assert_eq!(states(&mut fixture), ["healthy", "healthy", "failing", "failing"]);
    assert!(fixture.scheduler.is_pool_failing());

    let mut fixture = serving(OWN, &lists);
    run(&mut fixture, &["chat", "coder"], &[2], 500);
    assert_eq!(states(&mut fixture), ["healthy", "healthy", "ejected", "healthy"]);
}

#[test]
fn refusing_a_name_that_it_does_not_list_is_no_fault_but_failing_on_it_is() {
    for (lists, model, status, expected) in [
        (["m", "m sql<m", "m sql<m"], "sql", 404, "healthy"),
        (["chat", "embed", "embed"], "text-embedding", 501, "healthy"),
        (["a.gguf", "b.gguf", "c.gguf"], "gpt-4", 500, "ejected"),
        (["m", "m", "m"], "gpt-4", 404, "ejected"),
    ] {
        let mut fixture = serving(QUEUE_SCORER, &lists);
        (0..10).for_each(|_| {
            run(&mut fixture, &[model], &[0], status);
            fixture.now += std::time::Duration::from_secs(1);
            (0..3).for_each(|index| fixture.report(index, waiting(0)));
        });
        assert_eq!(states(&mut fixture)[0], expected, "{lists:?}");
    }
}

#[test]
fn speed_and_saturation_are_those_of_one_model() {
    let mut fixture = serving(LIMITED, &["chat", "chat", "coder"]);
    for (index, seconds) in [(0, 1), (1, 1), (2, 9)] {
        let mut assignment = fixture.send_to(index, prompt(1, 1000, 0));
        let first_token_at = fixture.now + std::time::Duration::from_secs(seconds);
        fixture.scheduler.first_token(&mut assignment, first_token_at);
        fixture.finish(assignment, RAN);
    }
    let overview = fixture.scheduler.overview(fixture.now);
    assert!(overview.iter().all(|endpoint| endpoint.slowness == 1.0));
    fixture.occupy(&[0, 0, 1]);
    assert_eq!(fixture.scheduler.saturation(&fixture.policy, fixture.now).effective, Some(1.0));
}
