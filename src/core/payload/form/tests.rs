use super::*;
use crate::core::payload::{Api, Request};

fn form(parts: &[(&str, &str)]) -> String {
    let part = |(parameters, content): &(&str, &str)| {
        format!("--b=1\r\nContent-Disposition: form-data; {parameters}\r\n\r\n{content}\r\n")
    };
    parts.iter().map(part).collect::<String>() + "--b=1--\r\n"
}

fn rewritten(content_type: &str, body: &str) -> (String, String) {
    let (format, mut bytes) = (Format::of_content_type(content_type), body.as_bytes().to_vec());
    let request = Request::scan_form(Api::ModelOnly, &format, &bytes, true).unwrap();
    request.set_model(&mut bytes, "a/b c");
    (request.model, String::from_utf8(bytes).unwrap())
}

#[test]
fn the_last_model_field_is_rewritten_and_nothing_that_looks_like_one() {
    let decoy = "x--b=1\r\n\r\n--b=10\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\nno";
    let with = |model| {
        "preamble\r\n".to_owned()
            + &form(&[
                (r#"name="model""#, "earlier"),
                (r#"filename="a; name=model"; name="file""#, decoy),
                ("NAME=model\r\nContent-Type: text/plain", model),
                (r#"name="model"; filename="m.gguf""#, "weights"),
                (r#"name="model_name""#, "no"),
            ])
    };
    for content_type in
        ["multipart/form-data; boundary=b=1", "Multipart/Form-Data;charset=utf-8;Boundary=\"b=1\""]
    {
        assert_eq!(rewritten(content_type, &with("é")), ("é".into(), with("a/b c")));
    }
}

#[test]
fn a_missing_model_becomes_the_first_field() {
    let (file, model) = (("name=file", "a"), (r#"name="model""#, "a/b c"));
    let (_, body) = rewritten("multipart/form-data; boundary=b=1", &form(&[file]));
    assert_eq!(body, form(&[model, file]));
}

#[test]
fn a_boundary_past_the_limit_is_not_searched_for() {
    let with = |bytes| format!("multipart/form-data; boundary={}", "b".repeat(bytes));
    assert_ne!(Format::of_content_type(&with(256)), Format::Other);
    assert_eq!(Format::of_content_type(&with(257)), Format::Other);
}

#[test]
fn pairs_are_decoded_and_encoded_in_forms_and_queries() {
    let rewrite = rewritten("application/x-www-form-urlencoded", "a=1&mod%65l=x%2Fy+z&amodel=2&b");
    assert_eq!(rewrite, ("x/y z".into(), "a=1&mod%65l=a%2Fb+c&amodel=2&b".into()));
    assert_eq!(query_with_model("/p?model=a&model=b&c", "t").unwrap(), "/p?model=a&model=t&c");
    assert_eq!(["/p", "/p?", "/p?model=", "/model=a"].map(find_query_model), [const { None }; 4]);
}
