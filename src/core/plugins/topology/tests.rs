use super::*;
use crate::core::{pool::Discovered, scheduler::test_support::*};
use crate::testing::found;

pub const EXTRACTOR: &str =
    "{type: topology-extractor, parameters: {hostname: h, rack: r, zone: z, region: g}}";

/// An endpoint whose labels at the four levels are the letters of `place`, of which `-` is none.
pub fn placed(index: usize, place: &str) -> Discovered {
    let known = ["h", "r", "z", "g"].into_iter().zip(place.chars()).filter(|&(_, c)| c != '-');
    Discovered { labels: known.map(|(key, c)| (key.into(), c.into())).collect(), ..found(index) }
}

/// One endpoint at each distance from `aaaa`, and one with no labels.
pub fn fixture(plugin: &str) -> Fixture {
    let fixture = Fixture::new(&format!("[{plugin}, {EXTRACTOR}]"), 0);
    let places = ["aaaa", "baaa", "cbaa", "dcba", "edcb", "----"].into_iter().enumerate();
    fixture.pool.replace(places.map(|(index, place)| placed(index, place)));
    fixture
}

/// The places of the decode and prefill endpoints of 20 requests. `follower` has the filter.
fn pairs(handler: &str, follower: &str) -> Vec<[&'static str; 2]> {
    let profile = |role: &str| {
        let near = if role == follower { ", {pluginRef: topology-affinity-filter}" } else { "" };
        format!("{{name: {role}, plugins: [{{pluginRef: {role}-filter}}{near}]}}")
    };
    let config = format!(
        "[{EXTRACTOR}, {{type: topology-affinity-filter}}, {{type: prefill-filter}}, \
         {{type: decode-filter}}, {{type: always-disagg-pd-decider, name: always}}, \
         {{type: disagg-profile-handler, parameters: {{{handler}}}}}]\n\
         schedulingProfiles: [{}, {}]",
        profile("prefill"),
        profile("decode"),
    );
    let (mut fixture, hosts) = (Fixture::new(&config, 0), ["a", "b", "c"]);
    let member = |at: usize| placed(at, hosts[at % 3]).in_role(["decode", "prefill"][at / 3]);
    fixture.pool.replace((0..6).map(member));
    let send = |request| {
        let assignment = fixture.send(prompt(request, 0, 0));
        let profiles = Vec::from_iter(assignment.reasoning.iter().map(|why| &*why.profile));
        assert_eq!(profiles, ["decode", "prefill"]);
        [&assignment, &assignment.helpers[0]].map(|part| hosts[index_of(part) % 3])
    };
    (0..20).map(send).collect()
}

#[test]
fn the_stage_that_is_picked_second_follows_the_first() {
    let (decode_first, prefill_first) =
        ("deciders: {prefill: always}", "stageOrder: prefill-first");
    for (handler, follower, is_together) in [
        (decode_first, "prefill", true),
        (decode_first, "decode", false),
        (prefill_first, "decode", true),
        (prefill_first, "prefill", false),
    ] {
        let pairs = pairs(handler, follower);
        assert_eq!(pairs.iter().all(|[a, b]| a == b), is_together, "{handler}, {follower}");
        assert!(pairs.iter().any(|pair| *pair != pairs[0]));
    }
}

#[test]
fn a_header_is_read_whatever_its_order_and_junk() {
    assert_eq!(decode("region=g,x=1,,host=old,zone,host=h=1"), ["h=1", "", "", "g"]);
}
