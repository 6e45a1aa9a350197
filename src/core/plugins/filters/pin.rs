//! Keeps only the endpoint that a request's header names.

use std::net::SocketAddr;

use crate::core::plugins::prelude::*;

const HEADER: &str = "x-llm-d-pin-host-port";

#[derive(Debug)]
struct Pin;

pub fn build(_: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn Filter> {
    Arc::new(Pin)
}

impl Observer for Pin {}

impl Filter for Pin {
    /// There is no fallback: another request names this endpoint, and would wait for it in vain.
    fn filter(&self, ctx: PluginContext, candidates: &mut Vec<Candidate>, _: &mut Rng) {
        let Some(pin) = ctx.headers.header(HEADER).filter(|pin| !pin.is_empty()) else { return };
        let address = pin.parse::<SocketAddr>().ok();
        candidates.retain(|candidate| Some(candidate.endpoint().target.address) == address);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::scheduler::test_support::*;

    fn pinned_to(pin: &'static str) -> Result<usize, Unassigned> {
        let mut fixture = Fixture::new("[{type: endpoint-pin-screener}]", 3);
        fixture.occupy(&[0, 9, 9]);
        fixture.headers = vec![(HEADER, pin)];
        fixture.try_send(prompt(1, 0, 0)).map(|assignment| index_of(&assignment))
    }

    #[test]
    fn a_pin_is_obeyed_or_the_request_is_refused() {
        assert_eq!(["", "127.0.0.1:8002"].map(pinned_to), [Ok(0), Ok(2)]);
        for pin in
            ["127.0.0.1:8003", "127.0.0.1", "localhost:8002", "127.0.0.1:8001,127.0.0.1:8002"]
        {
            assert_eq!(pinned_to(pin), Err(Unassigned::ScreenedOut), "{pin}");
        }
    }
}
