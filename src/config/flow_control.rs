//! Feature gates, and the `flowControl` block with its saturation detector.

use super::declarations::{Declaration, Declarations};
use crate::{
    plugins::{Role, UTILIZATION_DETECTOR},
    yaml::{Fields, suggestion},
};

const GATES: [&str; 5] = [
    "flowControl",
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

/// Returns the place of the saturation detector among the declarations.
pub fn read<'a>(document: &mut Fields<'a>, declared: &mut Declarations<'a>) -> usize {
    read_gates(document);
    let mut block = document.child("flowControl");
    for key in QUEUE_SETTINGS {
        block.no_effect(key, "nothing is queued without the flowControl feature gate");
    }

    let mut places = [block.child("saturationDetector"), document.child("saturationDetector")];
    let named = places.each_mut().map(|place| {
        let is_detector = |declaration: &Declaration| declaration.role() == Some(Role::Detector);
        place
            .has("pluginRef")
            .then(|| declared.resolve(place, "pluginRef", "a saturation detector", is_detector))?
    });
    let by_default = declared
        .position(UTILIZATION_DETECTOR)
        .filter(|&place| declared.all[place].is(UTILIZATION_DETECTOR));
    named.into_iter().flatten().next().or(by_default).unwrap_or_else(|| {
        // Older configs have the detector's thresholds in the block itself.
        let [_, older] = places;
        let place = declared.add_default(UTILIZATION_DETECTOR);
        declared.all[place].parameters = older;
        place
    })
}

fn read_gates(document: &mut Fields) {
    for (gate, line) in document.texts("featureGates") {
        let (name, value) =
            gate.split_once('=').map_or((&*gate, "true"), |(n, v)| (n.trim(), v.trim()));
        let report = document.report;
        match (name, value.to_lowercase().parse()) {
            _ if !GATES.contains(&name) => {
                report.error(
                    line,
                    format!("unknown feature gate {name:?}{}", suggestion(name, GATES)),
                );
            }
            (_, Err(_)) => {
                report.error(line, format!("{name} must be true or false, not {value:?}"))
            }
            ("flowControl", Ok(true)) => report.error(
                line,
                "usher lacks flowControl; without this gate requests are routed at once, and \
                 negative priorities are shed at saturation",
            ),
            ("flowControl", Ok(false)) | ("haPopulateNonLeaderDatastore", Ok(true)) => {}
            _ => report.note(line, format!("the feature gate {gate} has no effect")),
        }
    }
}
