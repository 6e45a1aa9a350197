//! The plugins that say where each endpoint's list of models is read.

use super::{
    data_layer::read_source,
    declarations::Declarations,
    kinds::{MODELS_EXTRACTOR, MODELS_SOURCE},
};
use crate::core::plugins::MODELS_RESPONDER;
use crate::sources::scrape::Overrides;

/// `None` if the config names none of them.
pub fn read(declared: &mut Declarations) -> Option<Overrides> {
    let mut source = None;
    for declaration in declared.all.iter_mut().filter(|d| d.is(MODELS_SOURCE)) {
        let overrides = read_source(&mut declaration.parameters);
        if source.is_some() {
            let message = format!("{} has no effect: only one list is read", declaration.name);
            declared.report.note(declaration.line, message);
        }
        source.get_or_insert(overrides);
    }
    let is_wanted = declared.all.iter().any(|d| d.is(MODELS_EXTRACTOR) || d.is(MODELS_RESPONDER));
    source.or(is_wanted.then(Overrides::default))
}
