//! Requests that span several endpoints.

use super::*;
use crate::core::health::Fault;

const ROLES: [&str; 3] = ["encode", "prefill", "decode"];
pub(super) const ALWAYS: &str = "{type: always-disagg-pd-decider, name: d}";
pub(super) const HANDLER: &str =
    "{type: disagg-profile-handler, parameters: {deciders: {prefill: d, encode: d}}}";

pub(super) fn staged(plugins: &str, roles: &str) -> Fixture {
    let profile = |role| {
        let steps = format!("{{pluginRef: {role}-filter}}, {{pluginRef: usher-cost-scorer}}");
        format!("{{name: {role}, plugins: [{steps}]}}")
    };
    let profiles = ROLES.map(profile).join(", ");
    let filters = ROLES.map(|role| format!("{{type: {role}-filter}}")).join(", ");
    let config = format!(
        "[{plugins}, {filters}, {{type: usher-cost-scorer}}]\nschedulingProfiles: [{profiles}]"
    );
    let fixture = Fixture::new(&config, roles.len());
    let role = |letter| ROLES.into_iter().find(|role| role.starts_with(letter)).unwrap();
    let members = roles.chars().enumerate().map(|(at, letter)| found(at).in_role(role(letter)));
    fixture.pool.replace(members);
    fixture
}

pub(super) fn parts(assignment: &Assignment) -> Vec<usize> {
    assignment.parts().map(index_of).collect()
}

/// Fails the requests that involve `broken`. Returns their number and every endpoint ejected.
fn run_with_broken(roles: &str, broken: usize, shares_prefix: bool) -> (usize, Vec<usize>) {
    let mut fixture = staged(&format!("{ALWAYS}, {HANDLER}"), roles);
    // Without a cached prefix there, the requests might never reach the broken endpoint.
    fixture.warm(broken, prompt(1, 50, 0));
    let (mut failures, mut ejected) = (0, Vec::new());
    for request in 1..100 {
        let group = if shares_prefix { 1 } else { request + 1 };
        let assignment = fixture.send(prompt(group, 50, request));
        let has_failed = parts(&assignment).contains(&broken);
        failures += usize::from(has_failed);
        let fault = has_failed.then_some(Fault::Status(500));
        end(&mut fixture.scheduler, assignment, fault, fixture.now);
        for (endpoint, _) in fixture.scheduler.health_news(fixture.now).endpoints {
            ejected.push(usize::from(endpoint.target.address.port() - 8000));
        }
    }
    (failures, ejected)
}

#[test]
fn a_prefiller_counts_until_the_first_token_and_the_decoder_to_the_end() {
    let mut fixture = staged(&format!("{ALWAYS}, {HANDLER}"), "pd");
    let mut assignment = fixture.send(prompt(1, 9, 0));
    assert_eq!((parts(&assignment), fixture.in_flight()), (vec![1, 0], vec![1, 1]));
    let backlogs = |fixture: &Fixture| {
        Vec::from_iter(fixture.scheduler.endpoints.iter().map(|l| l.load.backlog_tokens))
    };
    assert_eq!(backlogs(&fixture), [640, 0]);
    fixture.scheduler.first_token(&mut assignment, fixture.now);
    assert_eq!((fixture.in_flight(), backlogs(&fixture)), (vec![0, 1], vec![0, 0]));
    fixture.finish(assignment, RAN);
    assert_eq!((fixture.in_flight(), fixture.indexed_blocks()), (vec![0, 0], vec![20]));
}

#[test]
fn the_prefix_decider_splits_only_what_the_decoder_lacks() {
    let decider = "{type: prefix-based-pd-decider, name: d, parameters: {nonCachedTokens: 65, promptTokens: 200}}";
    let mut fixture = staged(&format!("{decider}, {HANDLER}"), "pd");
    for (prompt, expected) in [(prompt(1, 2, 0), 1), (prompt(2, 9, 0), 2), (prompt(2, 9, 1), 1)] {
        let assignment = fixture.send(prompt);
        assert_eq!(assignment.parts().count(), expected);
        assert_eq!(assignment.stage, if expected == 1 { Stage::Whole } else { Stage::Decode });
        fixture.finish(assignment, RAN);
    }
}

#[test]
fn with_no_prefiller_the_decoder_serves_alone_and_with_no_decoder_nobody_does() {
    let plugins = format!("{ALWAYS}, {HANDLER}");
    assert_eq!(parts(&staged(&plugins, "d").send(prompt(1, 0, 0))), [0]);
    let refused = staged(&plugins, "p").try_send(prompt(1, 0, 0));
    assert_eq!(refused.unwrap_err(), Unassigned::FilteredOut);
}

#[test]
fn only_the_endpoint_that_the_failures_have_in_common_is_ejected() {
    for roles in ["pd", "ppd", "pdd", "ppdd", "ppddddd", "ppppdd", "epd", "ped", "epdd", "pedd"] {
        let has_two_decoders = roles.ends_with("dd");
        for broken in [0].into_iter().chain(has_two_decoders.then_some(roles.len() - 1)) {
            for shares_prefix in [true, false] {
                let (failures, ejected) = run_with_broken(roles, broken, shares_prefix);
                assert_eq!(ejected, [broken], "{roles}, {shares_prefix}");
                assert!(failures <= 8, "{roles}, {broken}: {failures}");
            }
        }
    }
}

#[test]
fn a_header_names_the_profile_and_may_ask_for_a_hit() {
    let mut fixture = staged("{type: header-profile-handler}", "pd");
    let mut send = |headers: &[_]| {
        fixture.headers = headers.to_vec();
        fixture.try_send(prompt(1, 5, 0)).map(|assignment| (parts(&assignment), assignment.stage))
    };
    let only_a_hit = ("prefer", "wait=1, If-Available; x");
    assert_eq!(send(&[only_a_hit]), Err(Unassigned::NotCached));
    assert_eq!(send(&[]), Ok((vec![1], Stage::Decode)));
    assert_eq!(send(&[only_a_hit]), Ok((vec![1], Stage::Decode)));
    assert_eq!(send(&[("EPP-Profile", " prefill")]), Ok((vec![0], Stage::Prefill)));
    assert_eq!(send(&[("epp-profile", "other")]), Err(Unassigned::UnknownProfile));
}

#[test]
fn a_rollout_keeps_each_request_on_one_complete_revision() {
    for (mode, share_of_new) in [("max-role", 1.0 / 4.0), ("sum", 3.0 / 7.0)] {
        let screener = format!(
            "{{type: disaggregatedset-rollout-screener, parameters: {{scope: {{labelSelector: r}}, \
             headerSelectors: [{{name: n, headerName: x-r, labelKey: r, mode: strict}}], \
             revisionGating: {{mode: {mode}, requiredRoles: [prefill, decode], revisionLabelKey: r, \
             roleLabelKey: llm-d.ai/role}}}}}}"
        );
        let mut fixture = staged(&format!("{ALWAYS}, {HANDLER}, {screener}"), "pdddppdd");
        let revisions = b"aaaabbbc";
        for (member, &revision) in fixture.pool.members().iter().zip(revisions) {
            let mut labels = (**member.labels.load()).clone();
            labels.insert("r".into(), char::from(revision).into());
            member.labels.store(Arc::new(labels));
        }
        let serve = |fixture: &mut Fixture| {
            let assignment = fixture.try_send(prompt(1, 0, 0))?;
            let [decoder, prefiller] = parts(&assignment)[..] else { panic!("it was not split") };
            assert_eq!(revisions[decoder], revisions[prefiller]);
            fixture.finish(assignment, RAN);
            Ok(revisions[decoder])
        };
        let on_new = (0..1000).filter(|_| serve(&mut fixture) == Ok(b'b')).count();
        assert!((on_new as f64 / 1000.0 - share_of_new).abs() < 0.05, "{mode}: {on_new}");
        for header in ["x-llm-d-revision-decision-id", "x-request-id"] {
            let is_on_new = |id: &u32| {
                fixture.headers = vec![(header, id.to_string().leak())];
                let first = serve(&mut fixture);
                assert!((0..3).all(|_| serve(&mut fixture) == first));
                first == Ok(b'b')
            };
            let on_new = (0..500).filter(is_on_new).count();
            assert!((on_new as f64 / 500.0 - share_of_new).abs() < 0.07, "{mode}: {on_new}");
        }
        fixture.headers = vec![("x-r", "b")];
        assert!((0..20).all(|_| serve(&mut fixture) == Ok(b'b')));
        fixture.headers = vec![("x-r", "c")];
        assert_eq!(serve(&mut fixture), Err(Unassigned::ScreenedOut));
    }
}

#[test]
fn the_admitter_sheds_more_as_queues_grow_and_only_below_priority_zero() {
    for (queue, priority, expected) in
        [(0, -1, 0..1), (1, -1, 70..125), (2, -1, 1000..1001), (9, 0, 0..1)]
    {
        let mut fixture = Fixture::reading("{type: probabilistic-admitter}", [waiting(queue)]);
        fixture.priority = priority;
        let shed = (0..1000).filter(|_| fixture.try_send(prompt(1, 0, 0)).is_err()).count();
        assert!(expected.contains(&shed), "{queue}: {shed}");
    }
}

#[test]
fn two_broken_prefillers_take_no_decoder_with_them() {
    let mut fixture = staged(&format!("{ALWAYS}, {HANDLER}"), "ppdd");
    for request in 0..100 {
        let assignment = fixture.send(prompt(1, 50, request));
        let fault = assignment.helpers.first().map(|_| Fault::Status(500));
        end(&mut fixture.scheduler, assignment, fault, fixture.now);
        assert_eq!(states(&mut fixture)[2..], ["healthy"; 2]);
    }
}
