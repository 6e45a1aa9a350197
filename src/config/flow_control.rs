//! Feature gates, and the `flowControl` block with its saturation detector.

use std::str::FromStr;

use super::{declarations::Declarations, kinds::*, queueing};
use crate::core::{
    flow_control::Rules,
    plugins::{THUNDER_AGENT, UTILIZATION_DETECTOR},
};
use crate::support::yaml::{Fields, suggestion};

/// Coding agents name their sessions in these.
const SESSION_HEADERS: [&str; 4] =
    ["x-claude-code-session-id", "x-session-affinity", "session-id", "session_id"];

const FLOW_CONTROL: &str = "flowControl";
const GATES: [&str; 5] = [
    FLOW_CONTROL,
    "dataLayer",
    "enableLegacyMetrics",
    "haPopulateNonLeaderDatastore",
    "prepareDataPlugins",
];

const QUEUE_SETTINGS: [&str; 10] = [
    "maxBytes",
    "maxRequests",
    "defaultRequestTTL",
    "noEndpointRequestTTL",
    "priorityBands",
    "defaultPriorityBand",
    "defaultNegativePriorityBand",
    "usageLimitPolicyPluginRef",
    "bandSelectionPolicyPluginRef",
    "enableEviction",
];

pub struct FlowControl {
    /// The saturation detector's position among the declarations.
    pub detector: usize,
    pub queueing: Option<Rules>,
    pub identity_headers: Vec<String>,
}

pub fn read<'a>(
    document: &mut Fields<'a>,
    declared: &mut Declarations<'a>,
    is_older_api: bool,
) -> FlowControl {
    let mut block = document.child("flowControl");
    for key in QUEUE_SETTINGS.into_iter().filter(|_| !declared.queues) {
        block.no_effect(key, "nothing is queued without the flowControl feature gate");
    }
    let mut identity_headers = Vec::new();
    for identity in declared.all.iter_mut().filter(|declaration| declaration.is(AGENT_IDENTITY)) {
        let added = identity.parameters.texts("additionalSessionHeaders");
        identity_headers.extend(added.iter().map(|(name, _)| name.trim().to_owned()));
        identity_headers.extend(SESSION_HEADERS.map(String::from));
    }
    for (earlier, gate) in declared.all.iter().filter(|d| d.is(THUNDER_AGENT)).enumerate() {
        let problem = match earlier {
            0 if identity_headers.is_empty() => {
                format!("{THUNDER_AGENT} needs the plugin {AGENT_IDENTITY}, which names sessions")
            }
            0 => continue,
            _ => format!("{} is a second {THUNDER_AGENT}; there can be only one", gate.name),
        };
        declared.report.error(gate.line, problem);
    }
    FlowControl {
        queueing: declared.queues.then(|| queueing::read(&mut block, declared, is_older_api)),
        detector: read_detector(document, &mut block, declared),
        identity_headers,
    }
}

fn read_detector<'a>(
    document: &mut Fields<'a>,
    block: &mut Fields<'a>,
    declared: &mut Declarations<'a>,
) -> usize {
    let mut sections = [block.child("saturationDetector"), document.child("saturationDetector")];
    let named = sections.each_mut().map(|section| {
        let what = "a saturation detector";
        section
            .has("pluginRef")
            .then(|| declared.resolve(section, "pluginRef", what, |d| d.is_detector()))?
    });
    let by_default = declared
        .position(UTILIZATION_DETECTOR)
        .filter(|&position| declared.all[position].is(UTILIZATION_DETECTOR));
    named.into_iter().flatten().next().or(by_default).unwrap_or_else(|| {
        // Older configs have the detector's thresholds in the block itself.
        let [_, older] = sections;
        let position = declared.add_default(UTILIZATION_DETECTOR);
        declared.all[position].parameters = older;
        position
    })
}

/// One entry of `featureGates` or of `--feature-gates`.
#[derive(Clone, Debug)]
pub struct FeatureGate {
    name: &'static str,
    is_on: bool,
}

impl FromStr for FeatureGate {
    type Err = String;

    fn from_str(gate: &str) -> Result<Self, String> {
        let (name, value) = gate.split_once('=').unwrap_or((gate, "true"));
        let (name, value) = (name.trim(), value.trim());
        let Some(name) = GATES.into_iter().find(|&known| known == name) else {
            return Err(format!("unknown feature gate {name:?}{}", suggestion(name, GATES)));
        };
        match &*value.to_lowercase() {
            "true" | "t" | "1" => Ok(Self { name, is_on: true }),
            "false" | "f" | "0" => Ok(Self { name, is_on: false }),
            _ => Err(format!("{name} must be true or false, not {value:?}")),
        }
    }
}

impl FeatureGate {
    pub fn has_effect(&self) -> bool {
        self.name == FLOW_CONTROL || (self.name == "haPopulateNonLeaderDatastore" && self.is_on)
    }

    pub fn name(&self) -> &'static str {
        self.name
    }
}

/// True if flow control is on. The gates of the command line come last, and so win.
pub fn read_gates(document: &mut Fields, from_flags: &[FeatureGate]) -> bool {
    let mut gates = Vec::new();
    for (text, line) in document.texts("featureGates") {
        match text.parse::<FeatureGate>() {
            Ok(gate) if gate.has_effect() => gates.push(gate),
            Ok(_) => document.report.note(line, format!("the feature gate {text} has no effect")),
            Err(problem) => document.report.error(line, problem),
        }
    }
    gates.iter().chain(from_flags).rfind(|gate| gate.name == FLOW_CONTROL).is_some_and(|g| g.is_on)
}
