"""Metrics pages for the benchmark's servers."""

LABELS = 'engine="0",model_name="mock"'
GAUGES = ["num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"]
TINY_PAGE = "".join(f"# TYPE vllm:{name} gauge\nvllm:{name}{{{LABELS}}} 0.0\n" for name in GAUGES)
CACHE_CONFIG = 'vllm:cache_config_info{block_size="16",engine="0",num_gpu_blocks="25000"} 1.0\n'
VLLM_PAGE_BYTES = 58_000


def full_page() -> str:
    """As large as vLLM's page, and like it mostly histograms."""
    page, number = TINY_PAGE + "# TYPE vllm:cache_config_info gauge\n" + CACHE_CONFIG, 0
    while len(page) < VLLM_PAGE_BYTES:
        name, number = f"vllm:request_phase_{number}_time_seconds", number + 1
        page += f"# HELP {name} Histogram of time spent in a phase.\n# TYPE {name} histogram\n"
        for bound in [*(float(2**power) for power in range(20)), "+Inf"]:
            page += f'{name}_bucket{{{LABELS},le="{bound}"}} 0.0\n'
        page += f"{name}_count{{{LABELS}}} 0.0\n{name}_sum{{{LABELS}}} 0.0\n"
    return page
