//! The gate's counters, and the series that they and the ledger make.

use super::{Class, ledger::Ledger};
use crate::core::{
    pool::Endpoint,
    scheduler::{MetricValue, PluginMetric},
};

#[derive(Debug, Default)]
pub struct Counters {
    /// By [`Class`].
    pub releases: [u64; 3],
    pub delayed: [u64; 3],
    pub pauses: u64,
    pub resumes: u64,
    pub forced: u64,
}

/// `endpoints` has each member with its capacity.
pub fn series<'e>(
    counters: &Counters,
    ledger: &Ledger,
    endpoints: impl Iterator<Item = (&'e Endpoint, u64)>,
) -> Vec<PluginMetric> {
    let mut all = Vec::new();
    let mut add = |suffix, help, label: Option<(&'static str, &str)>, value| {
        let labels = Vec::from_iter(label.map(|(name, value)| (name, value.to_owned())));
        all.push(PluginMetric { suffix, help, labels, has_type_label: false, value });
    };
    let gauge = |level: u64| MetricValue::Gauge(level as f64);

    let (mut running, mut idle, mut paused) = (0, 0, 0);
    for session in ledger.sessions() {
        match session {
            _ if session.is_paused => paused += 1,
            _ if session.is_running() => running += 1,
            _ => idle += 1,
        }
    }
    for (state, count) in [("running", running), ("idle", idle), ("paused", paused)] {
        let help = "Sessions that thunder-agent remembers.";
        add("thunder_agent_sessions", help, Some(("state", state)), gauge(count));
    }
    for (endpoint, capacity) in endpoints {
        let name = format!("{}/{}", endpoint.target.namespace, endpoint.target.name);
        let (label, held) = (Some(("endpoint", &*name)), ledger.tokens_on(endpoint.id));
        let help = "The tokens of the endpoint's running and idle sessions.";
        add("thunder_agent_endpoint_working_set_tokens", help, label, gauge(held));
        let help = "The size of the endpoint's cache, as the gate takes it.";
        add("thunder_agent_endpoint_capacity_tokens", help, label, gauge(capacity));
    }

    let mut count = |suffix, help, class: Option<&str>, count| {
        add(suffix, help, class.map(|class| ("class", class)), MetricValue::Counter(count));
    };
    for (class, name) in
        [(Class::Admitted, "admitted"), (Class::Paused, "paused"), (Class::New, "new")]
    {
        let (class, name) = (class as usize, Some(name));
        let help = "Requests that the gate let go.";
        count("thunder_agent_releases_total", help, name, counters.releases[class]);
        let help = "Requests that the gate let go after a second or more.";
        count("thunder_agent_delayed_dispatches_total", help, name, counters.delayed[class]);
    }
    let help = "Idle sessions that gave up their room to another.";
    count("thunder_agent_pauses_total", help, None, counters.pauses);
    count("thunder_agent_resumes_total", "Paused sessions that came back.", None, counters.resumes);
    let help = "Requests that went because they had waited for headWaitStarvationMs.";
    count("thunder_agent_starvation_promotions_total", help, None, counters.forced);
    all
}
