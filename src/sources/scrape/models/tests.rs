use serde_json::json;

use super::*;
use crate::sources::scrape::read_page;

fn names(list: &ModelList) -> Vec<(&str, Option<&str>)> {
    list.models().iter().map(|model| (&*model.name, model.parent.as_deref())).collect()
}

fn list(document: serde_json::Value) -> Option<ModelList> {
    read_model_list(document.to_string().as_bytes())
}

#[test]
fn adapters_and_aliases_are_names_too() {
    let vllm = json!({"data": [{"id": "m", "parent": null}, {"id": "sql", "parent": "m"}]});
    assert_eq!(names(&list(vllm).unwrap()), [("m", None), ("sql", Some("m"))]);
    let llama =
        json!({"models": [{"name": "one"}], "data": [{"id": "one", "aliases": ["one", "two"]}]});
    let llama = list(llama).unwrap();
    assert_eq!((names(&llama), llama.ollama_cards.len()), (vec![("one", None), ("two", None)], 1));
}

#[test]
fn a_page_that_lists_nothing_or_too_much_is_no_list() {
    let many =
        |count| json!({"data": Vec::from_iter((0..count).map(|n| json!({"id": format!("m{n}")})))});
    assert_eq!(list(many(4096)).unwrap().models().len(), 4096);
    let others = [json!({"model": "m"}), json!([]), json!({"data": [{"id": ""}, {"id": 1}]})];
    for document in [many(0), many(4097)].into_iter().chain(others) {
        assert_eq!(list(document), None);
    }
}

#[test]
fn a_new_time_is_no_change() {
    let at = |created, length| {
        list(json!({"data": [{"id": "m", "created": created, "max_model_len": length}]})).unwrap()
    };
    assert!(document::is_same(&at(1, 8), &at(2, 8)) && !document::is_same(&at(1, 8), &at(1, 9)));
}

#[test]
fn metrics_give_the_model_and_each_adapter_that_was_seen() {
    let showing = |adapter: &str| {
        let page = format!(
            "vllm:num_requests_running{{model_name=\"m\"}} 1\n\
             vllm:lora_requests_info{{running_lora_adapters=\"{adapter}\"}} 1\n"
        );
        read_page(&page).unwrap().1
    };
    let first = shown_by(&showing("a"), None).unwrap();
    let second = shown_by(&showing("b"), Some(&first)).unwrap();
    assert_eq!(names(&second), [("a", Some("m")), ("b", Some("m")), ("m", None)]);
    let sglang = read_page("sglang:num_running_reqs{model_name=\"other\"} 0\n").unwrap().1;
    assert_eq!(names(&shown_by(&sglang, Some(&second)).unwrap()), [("other", None)]);
}

#[test]
fn a_large_pool_is_asked_seldom_and_a_server_with_no_list_ever_less() {
    let (pool, start) = (Pool::numbered(1), Instant::now());
    let mut lister = Lister::new(&ListSource::BesideMetrics, &pool.members()[0], &pool, None);
    assert_eq!(lister.url, "http://127.0.0.1:8000/v1/models");
    assert!(lister.is_due(100, false, start));
    lister.asked_at = Some(start);
    let mut wait = |failures, size, is_wanted| {
        lister.failures = failures;
        (1..).find(|&s| lister.is_due(size, is_wanted, start + Duration::from_secs(s))).unwrap()
    };
    assert_eq!([wait(0, 2, false), wait(0, 100, false), wait(0, 1000, false)], [2, 50, 60]);
    assert_eq!([wait(0, 2, true), wait(0, 100, true)], [1, 7]);
    assert_eq!([wait(1, 2, true), wait(4, 2, true), wait(99, 2, true)], [1, 4, 60]);
}
