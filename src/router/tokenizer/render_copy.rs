//! The copy of a request that goes to the tokenizer. The engine still gets the client's bytes.

use super::TokenizerSpec;
use crate::core::payload::{Change, values_of, with_members};

/// Without these, the reply holds each image's pixels. Some vLLM builds read only the second.
const NO_TENSORS: [Change; 2] =
    [("mm_payload", Some(br#""none""#)), ("return_mm_kwargs", Some(b"false"))];

/// `None` unless the body is a JSON object.
pub fn of(body: &[u8], spec: &TokenizerSpec, has_media: bool) -> Option<Vec<u8>> {
    let model = serde_json::to_vec(&spec.model).ok()?;
    let mut changes = vec![("model", Some(&*model))];
    changes.extend(NO_TENSORS.into_iter().filter(|_| has_media));
    if spec.asks_for_one_token {
        changes.extend(least_output(body));
    }
    with_members(body, &changes)
}

/// A renderer may refuse a prompt that leaves too little of its context for the output that is asked for.
fn least_output(body: &[u8]) -> Vec<Change<'static>> {
    let limits = ["max_completion_tokens", "max_output_tokens", "min_tokens"];
    let [completion, output, least, truncate, truncation] =
        values_of(body, [limits[0], limits[1], limits[2], "truncate_prompt_tokens", "truncation"]);
    // How much of a prompt is cut off depends on the output's limit.
    if truncate.is_some_and(|tokens| tokens != b"null") {
        return Vec::new();
    }
    let output = output.filter(|_| truncation.is_none_or(|mode| mode == br#""disabled""#));
    let given = limits.into_iter().zip([(completion, b"1"), (output, b"1"), (least, b"0")]);
    let changes = given.filter_map(|(key, (old, new))| old.map(|_| (key, Some(&new[..]))));
    changes.chain([("max_tokens", Some(&b"1"[..]))]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_output_is_one_token_unless_the_prompts_truncation_depends_on_it() {
        for (body, expected) in [
            (r#"{"max_tokens":9,"a":1}"#, r#"{"a":1,"max_tokens":1}"#),
            (
                r#"{"min_tokens":5,"max_completion_tokens":9}"#,
                r#"{"max_completion_tokens":1,"min_tokens":0,"max_tokens":1}"#,
            ),
            (r#"{"max_output_tokens":9}"#, r#"{"max_output_tokens":1,"max_tokens":1}"#),
            (
                r#"{"max_output_tokens":9,"truncation":null}"#,
                r#"{"max_output_tokens":9,"truncation":null,"max_tokens":1}"#,
            ),
            (r#"{"truncate_prompt_tokens":-1}"#, r#"{"truncate_prompt_tokens":-1}"#),
        ] {
            let copy = with_members(body.as_bytes(), &least_output(body.as_bytes())).unwrap();
            assert_eq!(String::from_utf8(copy).unwrap(), expected);
        }
    }
}
