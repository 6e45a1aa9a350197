"""`usher up` and `hack/demo`, with the official OpenAI client."""

import json
import os
import re
import signal
import socket
import subprocess
from pathlib import Path
from urllib.request import Request

import openai
import pytest

from gateway import metric
from processes import Llama, Mock, Up, direct, usher_binary, wait_for

HELLO = [{"role": "user", "content": "What is the capital of France?"}]
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def client_of(up):
    return openai.OpenAI(base_url=f"http://{up.address}/v1", api_key="none", max_retries=0)


def await_metric(up, name, value):
    wait_for(lambda: metric(up.metrics_address, name) == value, f"{name} of {value}")


def test_every_api_works_streamed_and_not(own, tmp_path):
    log = "--decision-log"
    up = own(Up(f"http://{own(Mock()).address}/v1", own(Mock()).address, log, cwd=tmp_path))
    client = client_of(up).with_options(default_headers={"x-llm-d-model-name-rewrite": "mock"})
    assert [model.id for model in client.models.list()] == ["mock"]

    chunks = list(client.chat.completions.create(model="mine", messages=HELLO, **WITH_USAGE))
    whole = client.chat.completions.create(model="mine", messages=HELLO)
    up.expect(f'"request_id":"{whole._request_id}"')
    streamed_text = "".join(chunk.choices[0].delta.content for chunk in chunks[:-1])
    assert streamed_text == whole.choices[0].message.content
    with client.responses.stream(model="mine", input="Hello") as stream:
        response = stream.get_final_response()
    replies = [
        chunks[-1],
        whole,
        response,
        client.responses.create(model="mine", input="Hello"),
        client.completions.create(model="mine", prompt=[1, 2, 3]),
        list(client.completions.create(model="mine", prompt="Hello", **WITH_USAGE))[-1],
        client.embeddings.create(model="mine", input="Hello", encoding_format="float"),
    ]
    assert {reply.model for reply in [*chunks, *replies]} == {"mine"}
    usages = [reply.usage.to_dict() for reply in replies]
    total = sum(usage.get("prompt_tokens") or usage["input_tokens"] for usage in usages)
    await_metric(up, "inference_objective_input_tokens_sum", total)

    for stream in (False, True):
        body = json.dumps({"model": "mock", "messages": HELLO, "stream": stream}).encode()
        assert (
            b"max_tokens" in direct.open(Request(f"http://{up.address}/v1/messages", body)).read()
        )
    await_metric(up, "inference_objective_input_tokens_count", len(replies) + 2)

    list(client.chat.completions.create(model="mine", messages=HELLO, stream=True))
    await_metric(up, "inference_objective_input_tokens_count", len(replies) + 3)
    up.expect('"outcome":"completed"')
    assert b"<title>" in direct.open(re.search(r"http://\S+/status", up.greeting)[0]).read()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_names_the_models_and_stops_envoy_too(own, stop):
    a, b = own(Mock("--model=a")).address, own(Mock("--model=b")).address
    up = own(Up(a, b))
    assert f'"a" is on {a}\n  "b" is on {b}\n' in up.greeting
    up.popen.send_signal(stop)
    assert up.popen.wait(30) == 0
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(up.address.split(":"))


def test_says_how_to_get_envoy():
    command = [usher_binary(), "up", "127.0.0.1:1", "--envoy=absent"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert result.returncode == 1 and "install envoy" in result.stderr


def test_the_demo_beats_round_robin_on_hit_rate():
    demo = Path(__file__).parents[2] / "hack/demo"
    output = subprocess.check_output([demo, "--once"], text=True, timeout=300)
    round_robin, usher = map(int, re.findall(r"(\d+)%", output))
    assert usher > round_robin
    assert "B  no-hold" in output


@pytest.mark.skipif("USHER_LLAMA_SERVER" not in os.environ, reason="llama.cpp is not installed")
class TestLlamaCpp:
    def test_conversations_return_to_the_server_that_has_them(self, own):
        up = own(Up(*(own(Llama("--metrics")).address for _ in range(2))))
        create = client_of(up).chat.completions.with_raw_response.create
        options = {"model": "smol", "max_tokens": 8, "temperature": 0}
        messages = [{"role": "system", "content": "Answer briefly and truly. " * 30}, *HELLO]

        first = create(messages=messages, **options)
        assert "Paris" in first.parse().choices[0].message.content
        prompt_tokens = first.parse().usage.prompt_tokens
        for _ in range(4):
            # With no include_usage, only llama.cpp's timings hold the counts.
            again = create(messages=messages, stream=True, **options)
            assert again.headers["x-usher-endpoint"] == first.headers["x-usher-endpoint"]
            assert "Paris" in "".join(c.choices[0].delta.content or "" for c in again.parse())
        await_metric(up, "llm_d_epp_request_input_tokens_sum", 5 * prompt_tokens)
        await_metric(up, "llm_d_epp_request_cached_tokens_sum", 4 * (prompt_tokens - 1))
        assert up.output().count('engine="llama.cpp"') >= 2

    def test_a_server_without_metrics_still_serves(self, own):
        up = own(Up(own(Llama()).address))
        up.expect("start llama.cpp with --metrics")
        reply = client_of(up).completions.create(model="smol", prompt="One, two,", max_tokens=2)
        assert reply.usage.completion_tokens == 2
