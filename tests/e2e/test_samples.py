"""Upstream's own configs, each started and sent a request."""

import re
from pathlib import Path

import pytest

from gateway import chat
from processes import free_port
from test_kv_events import render

UPSTREAM = Path(__file__).parents[3] / "shared/upstream"
pytestmark = pytest.mark.skipif(not UPSTREAM.is_dir(), reason="../shared is absent")


def test_each_sample_of_router_v1_routes_a_request(fake, gateway, listed):
    samples = sorted((UPSTREAM / "router-v1.0.0/configs").iterdir())
    assert len(samples) == 31
    roles = "encode", "prefill", "decode"
    pods = {fake(): {"llm-d.ai/role": role, "environment": "production"} for role in roles}
    tokenizer, exporter = fake(answer=render), fake()
    for sample in samples:
        text = sample.read_text().replace("${MODEL_NAME}", "m")
        text = re.sub(r"url: \S+", f"url: http://{tokenizer.address}", text)
        text = text.replace("0.0.0.0:5557", f"127.0.0.1:{free_port()}")
        text = text.replace("port: 9400", f"port: {exporter.port}")
        with gateway(None, "--config-text", listed(text, pods)) as usher:
            usher.await_metric("llm_d_epp_ready_endpoints", len(pods))
            assert usher.send(chat()).status == 200, sample.name
            assert ": warning: " not in usher.picker.output(), sample.name
    assert tokenizer.seen and exporter.scrapes


def test_the_predicted_latency_guide_runs_unchanged(fake, gateway):
    guide = UPSTREAM / "guides/predicted-latency-routing.yaml"
    usher, body = gateway([fake(), fake()], "--config-file", guide), chat()
    assert len({usher.send(body).headers["x-server"] for _ in range(10)}) == 1
    usher.await_metric("llm_d_epp_request_predicted_ttft_seconds_count", 10)
