//! The data sources that give only attributes: a DCGM exporter, or a second page of metrics.

use http::uri::PathAndQuery;

use super::{
    data_layer::{Binding, read_extractor, read_location, read_source},
    declarations::Declarations,
    kinds::*,
};
use crate::sources::scrape::{Exporter, Extraction, Overrides};
use crate::support::yaml::Fields;

const DCGM_PORT: u16 = 9400;

/// The exporter that a binding makes, if its extractors read any attribute.
pub fn read(binding: &Binding, declared: &mut Declarations) -> Option<Exporter> {
    let extraction = binding.extractor.map(|at| read_extractor(&mut declared.all[at].parameters));
    let extraction =
        Extraction { reads_gpu: binding.gpu_extractor.is_some(), ..extraction.unwrap_or_default() };
    extraction.measured_names().next()?;
    let source = &mut declared.all[binding.source?];
    let is_dcgm = source.is(DCGM_SOURCE);
    let (overrides, is_on_node) = match is_dcgm {
        true => read_dcgm_source(&mut source.parameters),
        false if source.is(SOURCE) => (read_source(&mut source.parameters), false),
        false => return None,
    };
    let overrides = Overrides { extraction, ..overrides };
    Some(Exporter { name: source.name.clone(), overrides, is_dcgm, is_on_node })
}

/// The page's place, which owes nothing to the flags for model servers, and whether it is on the
/// endpoint's node.
pub fn read_dcgm_source(parameters: &mut Fields) -> (Overrides, bool) {
    let given = read_location(parameters);
    let is_on_node = parameters.flag_or("useNodeAddress", false);
    if is_on_node && given.port == Some(0) {
        parameters.error("port", "must not be 0 with useNodeAddress");
    }
    let overrides = Overrides {
        scheme: given.scheme.or(Some("http")),
        port: given.port.or(Some(DCGM_PORT)),
        path: given.path.or(Some(PathAndQuery::from_static("/metrics"))),
        skips_verification: given.skips_verification.or(Some(true)),
        ..given
    };
    (overrides, is_on_node)
}
