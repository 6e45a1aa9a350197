//! Echoes the gateway's served-endpoint report, for the conformance suite.

use super::prelude::*;

#[derive(Debug)]
struct ServedVerifier;

pub fn build(_: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Observer> {
    Arc::new(ServedVerifier)
}

impl Observer for ServedVerifier {
    fn reply_headers(&self, _: &Assignment, served: Served, add: &mut dyn FnMut(&str, &str)) {
        let value = served.map_or_else(|reason| format!("fail: {reason}"), str::to_owned);
        add("x-conformance-test-served-endpoint", &value);
    }
}
