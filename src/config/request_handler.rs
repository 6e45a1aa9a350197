//! The parsers, from `requestHandler.parsers` or the older `parser` field.

use super::{
    declarations::{Declaration, Declarations},
    kinds::*,
};
use crate::core::payload::Parsers;
use crate::support::yaml::Fields;

const PARSERS: [&str; 5] = [OPENAI, ANTHROPIC, VLLM_HTTP, SGLANG_HTTP, PASSTHROUGH];

pub fn read(document: &mut Fields, declared: &Declarations) -> Parsers {
    let mut handler = document.child("requestHandler");
    for key in [
        "propagatePriority",
        "composeFairnessIDs",
        "requestStreamUsage",
        "forwardInputControlHeaders",
        "rejectClientPromptIDs",
        "trustCallerFields",
        "dataProducers",
    ] {
        handler.no_effect(key, "usher does not implement it");
    }

    let mut references = handler.children("parsers");
    if !references.is_empty() {
        document.no_effect("parser", "requestHandler.parsers is used");
    } else if document.has("parser") {
        references.push(document.child("parser"));
    } else {
        for Declaration { name, line, .. } in declared.all.iter().filter(|d| is_parser(d)) {
            let reason = "without requestHandler.parsers, every API is read";
            declared.report.note(*line, format!("{name} has no effect: {reason}"));
        }
        return Parsers::DEFAULT;
    }

    let mut parsers = Parsers::default();
    for mut reference in references {
        let Some(position) = declared.resolve(&mut reference, "pluginRef", "a parser", is_parser)
        else {
            continue;
        };
        let parser = &declared.all[position];
        if parsers.passthrough {
            let message = format!("{} has no effect after {PASSTHROUGH}", parser.name);
            declared.report.note(reference.line, message);
            continue;
        }
        parsers.openai |= parser.is(OPENAI);
        parsers.anthropic |= parser.is(ANTHROPIC);
        parsers.vllm_http |= parser.is(VLLM_HTTP);
        parsers.sglang_http |= parser.is(SGLANG_HTTP);
        parsers.passthrough |= parser.is(PASSTHROUGH);
    }
    parsers
}

fn is_parser(declaration: &Declaration) -> bool {
    PARSERS.iter().any(|kind| declaration.is(kind))
}
