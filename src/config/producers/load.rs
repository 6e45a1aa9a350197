//! `inflight-load-producer`, and `outlen-bucket`, which changes its estimate of the output.

use super::{PREFIX_KEY, Producers};
use crate::config::{
    data_layer::SHARED_BY_FLAG,
    declarations::{Declaration, Declarations},
    kinds::{LOAD, OUTPUT_BUCKETS},
};
use crate::core::{
    plugins::Inputs as _,
    scheduler::{LoadSpec, OutputEstimate},
};
use crate::support::yaml::Fields;

impl Producers {
    pub(super) fn read_loads(&mut self, declarations: &mut Declarations) {
        // Autoscalers read the gauges of the default producer, so it is there under every policy.
        if !declarations.all.iter().any(|d| d.is(LOAD) && d.name == LOAD) {
            declarations.add_default(LOAD);
        }
        let buckets_line = declarations.all.iter().find(|d| d.is(OUTPUT_BUCKETS)).map(|d| d.line);
        for Declaration { name, parameters, .. } in
            declarations.all.iter_mut().filter(|d| d.is(LOAD))
        {
            let load = self.read_load(name, parameters, buckets_line.is_some());
            self.loads.push(load);
        }
        if let Some(line) = buckets_line.filter(|_| self.loads.iter().all(|l| l.output.is_none())) {
            let message =
                format!("{OUTPUT_BUCKETS} has no effect without addEstimatedOutputTokens");
            declarations.report.note(line, message);
        }
    }

    fn read_load(&mut self, name: &str, parameters: &mut Fields, has_buckets: bool) -> LoadSpec {
        parameters.no_effect("syncCrossReplicaState", SHARED_BY_FLAG);
        let estimate = OutputEstimate {
            ratio: (!has_buckets).then(|| parameters.number_or("outputRatio", 0.0..=f64::MAX, 1.5)),
            cap: parameters.count("maxEstimatedOutputTokens"),
        };
        let adds_output = parameters.flag_or("addEstimatedOutputTokens", false);
        for key in ["outputRatio", "maxEstimatedOutputTokens"].into_iter().filter(|_| !adds_output)
        {
            parameters.no_effect(key, "addEstimatedOutputTokens is false");
        }
        if adds_output && has_buckets {
            parameters.no_effect("outputRatio", "outlen-bucket estimates the output");
        } else if adds_output && !parameters.has("outputRatio") {
            let message = "each reply is taken as 1.5 times its prompt, where Router v1.0.0 takes \
                           1,000 tokens; declare outlen-bucket for its estimates";
            parameters.report.note(parameters.line_of("addEstimatedOutputTokens"), message);
        }
        LoadSpec {
            name: name.into(),
            index: parameters.has(PREFIX_KEY).then(|| self.prefix(parameters).0),
            output: adds_output.then_some(estimate),
        }
    }
}
