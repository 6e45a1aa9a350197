//! Lets the conformance suite, and so any client, choose the endpoints with a header.

use crate::core::plugins::prelude::*;

const HEADER: &str = "test-epp-endpoint-selection";

#[derive(Debug)]
struct TestingHeader {
    requires_header: bool,
}

pub fn build(parameters: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Filter> {
    Arc::new(TestingHeader { requires_header: parameters.flag_or("requireHeader", true) })
}

impl Observer for TestingHeader {}

impl Filter for TestingHeader {
    fn filter(&self, ctx: PluginContext, candidates: &mut Vec<Candidate>, _: &mut Rng) {
        let mut allowed = Subset::default();
        match ctx.headers.header(HEADER).filter(|list| !list.trim().is_empty()) {
            Some(list) => allowed.add(&list),
            None if self.requires_header && ctx.features.has_body => {}
            None => return,
        }
        candidates.retain(|candidate| allowed.allows(candidate.endpoint().target.address));
    }
}

#[cfg(test)]
mod tests {
    use crate::core::scheduler::test_support::*;

    #[test]
    fn a_worked_example() {
        let mut fixture = Fixture::new("[{type: header-based-testing-filter}]", 3);
        assert!(fixture.kept(prompt(1, 0, 0)).is_empty());
        for (list, kept) in
            [("127.0.0.1:8000, 127.0.0.1:8002,192.0.2.1", &[0, 2][..]), ("127.0.0.1", &[0, 1, 2])]
        {
            fixture.headers = vec![(super::HEADER, list)];
            assert_eq!(fixture.kept(prompt(1, 0, 0)), kept);
        }
    }
}
