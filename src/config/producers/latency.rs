//! `predicted-latency-producer`, which turns on the predictor in `core::latency`.

use super::{PREFIX_KEY, Producers};
use crate::config::kinds::LATENCY;
use crate::core::{
    plugins::Inputs as _,
    scheduler::{PluginInfo, PredictorRef, PredictorSpec},
};
use crate::support::yaml::Fields;

const PRODUCER_KEY: &str = "latencyPredictionInfoProducerName";

const WITHOUT_EFFECT: [(&str, &str); 6] = [
    ("samplingMean", "Router v1.0.0 ignores it too"),
    ("maxDecodeTokenSamplesForPrediction", "Router v1.0.0 ignores it too"),
    ("contextTTL", "a prediction is kept for as long as its request is open"),
    ("inFlightLoadProducerName", "usher's predictor counts the load itself"),
    ("useEncoderCacheFeatures", ONLY_FOR_SIDECARS),
    ("encoderCacheMatchInfoProducerName", ONLY_FOR_SIDECARS),
];
const ONLY_FOR_SIDECARS: &str =
    "it feeds the predictor's sidecars; usher's predictor counts media as prompt tokens";

impl Producers {
    pub(super) fn read_predictor(&mut self, name: &str, parameters: &mut Fields) -> PredictorRef {
        WITHOUT_EFFECT.into_iter().for_each(|(key, reason)| parameters.no_effect(key, reason));
        let index = self.prefix(parameters).0;
        if let Some(first) = self.predictors.first().filter(|first| first.index != index) {
            let reason = format!("there is one predictor, which reads {}'s index", first.info.name);
            parameters.no_effect(PREFIX_KEY, &reason);
        }
        let is_streaming = parameters.flag_or("streamingMode", false);
        let buffer_factor =
            parameters.number_or("sloBufferFactor", f64::MIN_POSITIVE..=f64::MAX, 1.0);
        let role_label = parameters.text("endpointRoleLabel");
        for key in ["sloBufferFactor", "endpointRoleLabel"].into_iter().filter(|_| !is_streaming) {
            parameters.no_effect(key, "the time per token counts only if streamingMode is true");
        }
        let predicts = parameters.flag_or("predictInProduce", true);
        let info =
            PluginInfo { name: name.into(), kind: LATENCY, settings: parameters.effective() };
        let spec = PredictorSpec { info, index, predicts, is_streaming, buffer_factor, role_label };
        self.predictors.push(spec);
        PredictorRef(self.predictors.len() - 1)
    }

    /// The producer that a plugin names. The default one is added if the config leaves it out.
    pub(super) fn find_predictor(&mut self, parameters: &mut Fields) -> PredictorRef {
        let name = parameters.text(PRODUCER_KEY).unwrap_or(LATENCY.into());
        if let Some(position) = self.predictors.iter().position(|spec| *spec.info.name == name) {
            return PredictorRef(position);
        }
        if name != LATENCY {
            let known = self.predictors.iter().map(|spec| &*spec.info.name).collect();
            self.report_unknown(parameters, PRODUCER_KEY, &name, known);
        }
        self.read_predictor(&name, &mut Fields::empty(parameters.line, parameters.report))
    }
}
