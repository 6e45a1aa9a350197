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
fn atom_and_tokenspeed_are_read_by_the_names_that_router_has_for_them() {
    let atom = "atom:requests_waiting 1\natom:requests_running 2\natom:kv_cache_usage_ratio 0.5\n\
                atom:cache_config_info{block_size=\"16\",num_gpu_blocks=\"10\"} 1";
    assert_eq!(summary(atom), "atom 1 2 0.50 160 - -");
    let tokenspeed = "tokenspeed:num_requests_waiting 3\ntokenspeed:num_requests_running 4\n\
                      tokenspeed:kv_cache_usage_perc 0.25";
    assert_eq!(summary(tokenspeed), "tokenspeed 3 4 0.25 - - -");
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
    assert_eq!(summary(triton_trtllm), "triton-tensorrt-llm 10 - 0.25 - - -");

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

fn reading(page: &str) -> Reading {
    read_page(page).unwrap().1
}

#[test]
fn vllm_is_halted_while_it_sleeps_or_changes_state() {
    for (series, value, expected) in [
        (r#"engine_sleep_state{sleep_state="awake"}"#, "1", None),
        (r#"engine_sleep_state{sleep_state="awake"}"#, "NaN", None),
        (r#"engine_sleep_state{sleep_state="awake"}"#, "0.0", Some("is asleep")),
        (r#"engine_sleep_state{sleep_state="discard_all"}"#, "0", None),
        ("sleep_mode_operations_in_flight", "0", None),
        ("sleep_mode_operations_in_flight", "1", Some("is going to sleep or waking")),
        ("rl_weight_update_operations_in_flight", "1", Some("is updating its weights")),
    ] {
        assert_eq!(reading(&format!("vllm:{series} {value}")).halted, expected, "{series} {value}");
    }
}

#[test]
fn every_queue_counts_as_waiting_and_none_twice() {
    let sglang = r#"
        sglang:num_queue_reqs 1
        sglang:num_grammar_queue_reqs{tp_rank="0"} 2
        sglang:num_grammar_queue_reqs{tp_rank="1"} 2
        sglang:num_prefill_bootstrap_queue_reqs 4
        sglang:num_prefill_prealloc_queue_reqs 4
        sglang:num_prefill_inflight_queue_reqs 8
        sglang:num_decode_prealloc_queue_reqs{priority=""} 16
        sglang:num_decode_prealloc_queue_reqs{priority="3"} 16
        sglang:num_decode_transfer_queue_reqs 32
        sglang:num_decode_host_receive_queue_reqs 32
        sglang:num_paused_reqs 64
        sglang:num_retracted_reqs 1"#;
    assert_eq!(summary(sglang), "sglang 127 - - - - -");
    let vllm = "vllm:num_requests_waiting 1\nvllm:num_requests_swapped 2\n\
                vllm:num_requests_kv_fetch_by_stage 1";
    assert_eq!(summary(vllm), "vllm 3 - - - - -");
    let trtllm = "trtllm_num_requests_waiting 1\ntrtllm_num_requests_running 6\ntrtllm_num_paused_requests 2";
    assert_eq!(summary(trtllm), "trtllm-serve 3 4 - - - -");
}

#[test]
fn sglang_counters_are_summed_over_priorities() {
    let page = r#"
        sglang:prompt_tokens_total{priority="5"} 100000
        sglang:prompt_tokens_total{priority=""} 7
        sglang:cached_tokens_total{priority="5"} 80000
        sglang:cached_tokens_total{priority=""} 2"#;
    assert_eq!(summary(page), "sglang - - - - 80002 100007");
}

#[test]
fn host_hits_are_part_of_the_hits_and_transfers_from_other_servers_are_not() {
    let vllm = "vllm:prefix_cache_hits_total 100\nvllm:external_prefix_cache_hits_total 70\n";
    let by_source = r#"
        vllm:prompt_tokens_cached_by_source_total{source="device"} 100
        vllm:prompt_tokens_cached_by_source_total{source="host"} 10
        vllm:prompt_tokens_cached_by_source_total{source="p2p"} 20
        vllm:prompt_tokens_cached_by_source_total{source="external_unspecified"} 40"#;
    let nixl = "vllm:nixl_bytes_transferred_count 1\n";
    let sglang = r#"
        sglang:cached_tokens_total{cache_source="device"} 100
        sglang:cached_tokens_total{cache_source="host"} 20
        sglang:cached_tokens_total{cache_source="storage"} 3"#;
    let trtllm = r#"
        trtllm_prompt_cached_tokens_total 120
        trtllm_prompt_cache_hit_tokens_total{cache_tier="gpu"} 100
        trtllm_prompt_cache_hit_tokens_total{cache_tier="host"} 20"#;
    for (parts, hits, host_hits) in [
        (&[vllm][..], 170, Some(70)),
        (&[vllm, by_source], 150, Some(50)),
        (&[vllm, nixl], 100, None),
        (&[vllm, nixl, by_source], 110, Some(10)),
        (&[sglang], 123, Some(23)),
        (&["sglang:cached_tokens_total 5"], 5, Some(0)),
        (&[trtllm], 120, Some(20)),
    ] {
        let reading = reading(&parts.concat());
        assert_eq!((reading.prefix_hits, reading.host_hits), (Some(hits), host_hits), "{parts:?}");
    }
}

#[test]
fn a_host_tier_has_a_size_only_where_it_is_stated() {
    let config = "vllm:cache_config_info{block_size=\"16\",num_cpu_blocks=\"9\"} 1\n";
    let offload = format!("{config}vllm:simple_kv_offload_info{{capacity_blocks=\"10\"}} 1");
    let sizes = [config, &offload, "sglang:hicache_host_total_tokens 500"];
    assert_eq!(sizes.map(|page| reading(page).host_capacity_tokens), [None, Some(160), Some(500)]);
}

/// Each rank's two ids, waiting count, capacity and hits.
fn ranks(page: &str) -> Vec<(u16, u16, [Option<u64>; 3])> {
    let ranks = reading(page).ranks.into_iter();
    let counts = |r: Reading| [r.waiting, r.capacity_tokens, r.prefix_hits];
    ranks.map(|rank| (rank.id, rank.global_id, counts(rank.reading))).collect()
}

#[test]
fn vllm_ranks_are_named_by_their_place_behind_the_port() {
    let engine = |number: u16| {
        format!(
            "vllm:num_requests_waiting{{engine=\"{number}\"}} {number}\n\
             vllm:prefix_cache_hits_total{{engine=\"{number}\"}} 7\n\
             vllm:cache_config_info{{engine=\"{number}\",num_gpu_blocks=\"40\",block_size=\"32\"}} 1\n"
        )
    };
    let expected = [(0, 9, [Some(9), Some(640), Some(7)]), (1, 10, [Some(10), Some(640), Some(7)])];
    assert_eq!(ranks(&[10, 9].map(engine).concat()), expected);
    assert_eq!(reading(&engine(3)).ranks.capacity(), 0);
    assert_eq!(ranks(&String::from_iter((0..257).map(engine))), []);
}

#[test]
fn sglang_ranks_are_named_by_their_label_and_have_no_hit_counters() {
    let page = r#"
        sglang:num_queue_reqs{dp_rank="2",tp_rank="4"} 5
        sglang:num_queue_reqs{dp_rank="2",tp_rank="5"} 5
        sglang:num_queue_reqs{dp_rank="3",tp_rank="6"} 1
        sglang:max_total_num_tokens{dp_rank="2",tp_rank="4"} 100
        sglang:max_total_num_tokens{dp_rank="3",tp_rank="6"} 200
        sglang:cached_tokens_total 7"#;
    let expected = [(2, 2, [Some(5), Some(100), None]), (3, 3, [Some(1), Some(200), None])];
    assert_eq!(ranks(page), expected);
}

#[test]
fn a_page_leaves_a_bounded_list_of_adapters() {
    let names = format!("{},{}", "x".repeat(2000), "a,".repeat(2000));
    let page = format!("vllm:lora_requests_info{{running_lora_adapters=\"{names}\"}} 1");
    assert_eq!(reading(&page).lora.unwrap().running, vec!["a"; 1024]);
}

#[test]
fn a_series_is_read_after_one_whose_name_begins_alike() {
    for name in [
        "vllm:num_requests_waiting",
        "ray_vllm_num_requests_waiting",
        "ray_nv_inference_pending_request_count",
        "tgi_queue_size",
    ] {
        let page = format!("{name}_by_reason_and_more 1\n{name} 2");
        assert_eq!(read_page(&page).unwrap().1.waiting, Some(2), "{name}");
    }
}
