//! Says in a reply where its endpoint is, so that a later request can be placed near it.

use super::{
    prelude::*,
    topology::{PEER_HEADER, TopologyLabels, names_peer_header},
};

#[derive(Debug)]
struct Stamp {
    labels: Option<TopologyLabels>,
    /// The profile whose pick is described, if not whichever picks the destination.
    profile: Option<String>,
}

pub fn build(parameters: &mut Fields, inputs: &mut dyn Inputs) -> Arc<dyn Observer> {
    names_peer_header(parameters, "headerName");
    let profile = parameters.text("profileName");
    Arc::new(Stamp { labels: TopologyLabels::named_by(parameters, inputs), profile })
}

impl Observer for Stamp {
    fn reply_headers(&self, assignment: &Assignment, _: Served, add: &mut dyn FnMut(&str, &str)) {
        let described = match self.profile.as_deref() {
            Some(name) if assignment.profile.as_deref() != Some(name) => {
                let stage = assignment.features.policy.helper_stage(name);
                assignment.helpers.iter().find(|helper| Some(helper.stage) == stage)
            }
            _ => Some(assignment),
        };
        let Some((labels, part)) = self.labels.as_ref().zip(described) else { return };
        let location = labels.encode(&part.endpoint);
        if !location.is_empty() {
            add(PEER_HEADER, &location);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::core::{
        plugins::topology::tests::{EXTRACTOR, placed},
        pool::Discovered,
        scheduler::test_support::*,
    };

    const BY_HEADER: &str = "{type: header-profile-handler}";
    const STAGED: &str = "{type: disagg-profile-handler, parameters: {stageOrder: prefill-first}}";

    /// The stamp on the reply to a request that names the profile `asked`.
    fn stamp(handler: &str, profile: &str, asked: &'static str, decode: Discovered) -> Vec<String> {
        let config = format!(
            "[{EXTRACTOR}, {handler}, {{type: prefill-filter}}, {{type: decode-filter}}, \
             {{type: topology-stamp-handler, parameters: {{profileName: '{profile}'}}}}]\n\
             schedulingProfiles: [{{name: prefill, plugins: [{{pluginRef: prefill-filter}}]}}, \
             {{name: decode, plugins: [{{pluginRef: decode-filter}}]}}]"
        );
        let mut fixture = Fixture::new(&config, 0);
        fixture.pool.replace([decode, placed(1, "p-z-").in_role("prefill")]);
        fixture.headers = vec![("x-llm-d-epp-profile", asked)];
        let (assignment, mut added) = (fixture.send(prompt(1, 0, 0)), Vec::new());
        for observer in fixture.policy.observers() {
            observer
                .reply_headers(&assignment, Err(""), &mut |k, v| added.push(format!("{k}: {v}")));
        }
        added
    }

    #[test]
    fn the_named_profiles_pick_is_described_if_that_profile_ran() {
        let decode = ["x-peer-topology: host=d,rack=r,zone=z,region=g"];
        let prefill = ["x-peer-topology: host=p,zone=z"];
        for (handler, profile, asked, expected) in [
            (STAGED, "", "", &decode[..]),
            (STAGED, "decode", "", &decode),
            (STAGED, "prefill", "", &prefill),
            (BY_HEADER, "", "prefill", &prefill),
            (BY_HEADER, "prefill", "prefill", &prefill),
            (BY_HEADER, "prefill", "decode", &[]),
        ] {
            assert_eq!(stamp(handler, profile, asked, placed(0, "drzg")), expected, "{profile}");
        }
    }

    #[test]
    fn the_node_stands_in_for_a_host_label_and_unfit_values_are_left_out() {
        let mut decode = placed(0, "-,\n=");
        assert!(stamp(BY_HEADER, "", "decode", decode.clone()).is_empty());
        decode.target.node.name = Some("node-1".into());
        assert_eq!(stamp(BY_HEADER, "", "decode", decode), ["x-peer-topology: host=node-1"]);
    }
}
