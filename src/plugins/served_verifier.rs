//! Echoes the gateway's served-endpoint report, for the conformance suite.

use super::prelude::*;
use crate::pool::Target;

#[derive(Debug)]
struct ServedVerifier;

pub fn build(_: &mut Fields, _: &mut dyn Inputs) -> Built {
    Arc::new(ServedVerifier)
}

impl Plugin for ServedVerifier {
    fn reply_header(&self, _: &Target, served: Result<&str, &str>) -> Option<(&str, String)> {
        let value = served.map_or_else(|reason| format!("fail: {reason}"), str::to_owned);
        Some(("x-conformance-test-served-endpoint", value))
    }
}
