use super::*;
use crate::core::pool::LoraSlots;

/// The engine, then waiting, running, KV usage, capacity, hits and queries; `-` is unknown.
fn summary(page: &str) -> String {
    let (engine, r) = read_page(page).unwrap();
    let count = |n: Option<u64>| n.map_or("-".into(), |n| n.to_string());
    let kv = r.kv_usage.map_or("-".into(), |share| format!("{share:.2}"));
    let [waiting, running, capacity, hits, queries] =
        [r.waiting, r.running, r.capacity_tokens, r.prefix_hits, r.prefix_queries].map(count);
    format!("{} {waiting} {running} {kv} {capacity} {hits} {queries}", engine.name())
}

#[test]
fn r07_vllm_engines_are_combined_in_either_order() {
    let lines = [
        r#"vllm:num_requests_waiting{engine="0"} 0"#,
        r#"vllm:num_requests_waiting{engine="1"} 40"#,
        r#"vllm:num_requests_waiting_by_reason{engine="1",reason="capacity"} 40"#,
        r#"vllm:kv_cache_usage_perc{engine="0"} 0.6"#,
        r#"vllm:kv_cache_usage_perc{engine="1"} 0.8"#,
        r#"vllm:cache_config_info{engine="0",num_gpu_blocks="40",block_size="32"} 1"#,
        r#"vllm:cache_config_info{engine="1",num_gpu_blocks="40",block_size="32"} 1"#,
    ];
    let reversed: Vec<_> = lines.into_iter().rev().collect();
    for page in [lines.join("\n"), reversed.join("\n")] {
        assert_eq!(summary(&page), "vllm 40 - 0.70 1280 - -");
    }
}

#[test]
fn old_vllm_names_count_only_without_the_new() {
    let old = "ray_vllm:gpu_cache_usage_perc 0.5\nvllm_gpu_prefix_cache_hits_total 3\n";
    assert_eq!(summary(old), "vllm - - 0.50 - 3 -");
    let both = format!("{old}vllm:kv_cache_usage_perc 0.25\nvllm:prefix_cache_hits_total 4");
    assert_eq!(summary(&both), "vllm - - 0.25 - 4 -");
}

#[test]
fn nonsense_is_unknown() {
    for value in ["NaN", "-1", "+Inf", "many"] {
        let page = format!(
            "vllm:num_requests_waiting{{engine=\"0\"}} 1\n\
             vllm:num_requests_waiting{{engine=\"1\"}} {value}\n\
             vllm:num_requests_running 2\nvllm:kv_cache_usage_perc {value}"
        );
        assert_eq!(summary(&page), "vllm - 2 - - - -");
    }
    assert_eq!(summary("vllm:kv_cache_usage_perc 38"), "vllm - - - - - -");
    assert_eq!(read_page("go_goroutines 8\nvllmish 1\n<html>"), None);
}

#[test]
fn the_latest_lora_series_counts() {
    let page = r#"vllm:lora_requests_info{max_lora="2",running_lora_adapters="a, b"} 1.8e9
                  vllm:lora_requests_info{max_lora="2",running_lora_adapters="old"} 1.7e9"#;
    let expected =
        LoraSlots { max: Some(2), running: vec!["a".into(), "b".into()], waiting: vec![] };
    assert_eq!(read_page(page).unwrap().1.lora, Some(expected));
}

#[test]
fn r08_sglang_ranks_and_priorities_are_not_counted_twice() {
    let page = r#"
        sglang:num_queue_reqs{dp_rank="0",tp_rank="0",priority=""} 5
        sglang:num_queue_reqs{dp_rank="0",tp_rank="1",priority=""} 6
        sglang:num_queue_reqs{dp_rank="0",tp_rank="0",priority="1"} 5
        sglang:num_queue_reqs{dp_rank="1",tp_rank="2",priority=""} 24
        sglang_token_usage{dp_rank="0",tp_rank="0"} 0.8
        sglang_token_usage{dp_rank="0",tp_rank="1"} 0.8
        sglang_token_usage{dp_rank="1",tp_rank="2"} 1.0
        sglang:max_total_num_tokens{dp_rank="0",tp_rank="0"} 100
        sglang:max_total_num_tokens{dp_rank="0",tp_rank="1"} 100
        sglang:max_total_num_tokens{dp_rank="1",tp_rank="2"} 100
        sglang:cached_tokens_total{cache_source="device"} 7
        sglang:cached_tokens_total{cache_source="host"} 2
        sglang:prompt_tokens_total{is_streaming="true"} 10
        sglang:prompt_tokens_total{is_streaming="false"} 10"#;
    assert_eq!(summary(page), "sglang 30 - 0.90 200 9 20");
}

#[test]
fn reads_tensorrt_triton_and_tgi() {
    let trtllm_serve = r#"
        trtllm_num_requests_waiting 1
        trtllm_num_requests_running 2
        trtllm_kv_cache_utilization 0.5
        trtllm_kv_cache_max_blocks{dp_rank="0"} 10
        trtllm_kv_cache_max_blocks{dp_rank="1"} 10
        trtllm_kv_cache_tokens_per_block{dp_rank="0"} 32
        trtllm_kv_cache_tokens_per_block{dp_rank="1"} 32
        trtllm_prompt_cached_tokens_total 3
        trtllm_prompt_tokens_total 4"#;
    assert_eq!(summary(trtllm_serve), "trtllm-serve 1 2 0.50 640 3 4");

    let triton_trtllm = r#"
        nv_inference_pending_request_count 9
        nv_trt_llm_request_metrics{request_type="waiting"} 1
        nv_trt_llm_request_metrics{request_type="max"} 512
        nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="used"} 25
        nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="max"} 100"#;
    assert_eq!(summary(triton_trtllm), "triton-tensorrt-llm 1 - 0.25 - - -");

    let triton_vllm = "vllm:prompt_tokens_total 5\nnv_inference_pending_request_count 9";
    assert_eq!(summary(triton_vllm), "triton 9 - - - - -");
    assert_eq!(summary("tgi_queue_size 1\ntgi_batch_current_size 2"), "tgi 1 2 - - - -");
}

#[test]
fn llama_cpp_queries_include_the_hits() {
    let page = "llamacpp:prompt_tokens_total 1\nllamacpp:prompt_tokens_cached_total 9\n";
    assert_eq!(summary(page), "llama.cpp - - - - 9 10");
    assert_eq!(summary(&format!("{page}gufo_device_lost_total 0")), "gufo - - - - 9 10");
}
