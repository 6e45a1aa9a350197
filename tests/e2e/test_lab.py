"""`usher load`, `usher simulate`, and the scripts that measure."""

import json
import os
import subprocess
import sys

import pytest

from fakes import TOKEN, USAGE
from load import send_load
from processes import Mock, usher_binary

SMALL = ["--prefixes=2", "--prefix-tokens=1600", "--question-tokens=400", "--spread=0"]


def usher(*arguments):
    command = [usher_binary(), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_load_reports_what_the_picker_and_the_server_counted(own, gateway):
    front = gateway([own(Mock("--speed=20"))])
    flags = [*SMALL, "--output-tokens=5", "--requests=20", "--concurrency=1"]
    report = send_load(front.envoy.address, *flags)
    assert (report["succeeded"], report["failed"]) == (20, 0)
    front.await_metric("inference_objective_input_tokens_sum", 20 * 2001)
    assert report["cached_share"] == pytest.approx(18 * 1600 / (20 * 2001))
    assert report["output_tokens_per_second"] * report["seconds"] == pytest.approx(100)
    assert 0 < report["first_token_ms"]["p50"] <= report["request_ms"]["p50"]

    table = usher("load", front.envoy.address, *flags).stdout
    assert "20 succeeded and 0 failed" in table and "per token" in table


def test_load_is_open_loop_and_replays_a_trace(fake, tmp_path):
    def when_all_have_come(handler):
        if len(handler.server.seen) == 3:
            handler.server.release.set()
        handler.server.release.wait(30)
        handler.whole(200, json.dumps({"usage": USAGE}), "application/json")

    lengths = {"input_length": 1024, "output_length": 7}
    lines = [{"timestamp": 10 * n, **lengths, "hash_ids": [0, n + 1]} for n in range(3)]
    trace = tmp_path / "trace.jsonl"
    trace.write_text("\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    server = fake(answer=when_all_have_come)
    report = send_load(server.address, "--trace", trace, "--completions", "--timeout=20s")
    assert (report["succeeded"], report["cached_share"]) == (3, None)
    prompts = [json.loads(seen.body)["prompt"] for seen in server.seen]
    assert [len({prompt[part] for prompt in prompts}) for part in (slice(2048), slice(4096))] == [
        1,
        3,
    ]


def test_load_names_each_kind_of_failure(fake):
    def answer(handler):
        match len(handler.server.seen):
            case 1:
                return handler.whole(503, '{"error": {"message": "no\\u001b pod"}}')
            case 2:
                return handler.whole(200, "<html>", "text/html")
            case number:
                handler.begin_events()
                handler.chunk(TOKEN if number == 3 else b'data: {"error": {"message": "oom"}}\n\n')
                handler.chunk(b"")

    flags = ["--model=m", "--requests=4", "--concurrency=1", "--json"]
    done = usher("load", fake(answer=answer).address, *flags)
    assert done.returncode == 1
    assert list(json.loads(done.stdout)["errors"]) == [
        "HTTP 503: no  pod",
        "error event: oom",
        "the reply is neither JSON nor an event stream",
        "the reply was cut: its stream ended without [DONE]",
    ]


def test_simulate_prints_a_table_and_refuses_a_bad_config(tmp_path):
    done = usher("simulate", "hack/peers/stock.yaml", "--requests=200", "--pods=2")
    assert "Simulated" in done.stdout and "geometric mean" in done.stdout
    bad = tmp_path / "bad.yaml"
    bad.write_text("{apiVersion: llm-d.ai/v1, kind: EndpointPickerConfig, plugins: [{type: q}]}")
    done = usher("simulate", bad)
    assert done.returncode == 1 and "bad.yaml:1" in done.stderr


@pytest.mark.parametrize(
    "arguments, expected",
    [
        (["bench", "prompt", "--repeats=1", "--seconds=0.3", "--only=usher"], "CPU ms/request"),
        (["soak", "--seconds=1", "--only=usher", "--fault=pod-killed"], "pod-killed"),
    ],
)
def test_the_measuring_scripts_run(arguments, expected):
    environment = {**os.environ, "PYTHONPATH": "hack/py"}
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert expected in done.stdout, done.stderr
