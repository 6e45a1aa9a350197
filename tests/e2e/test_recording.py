"""`--record-trace`, in the picker and in a shadow."""

import json
import os
import signal
import time
from urllib.request import Request

import pytest

from envoy_proxy import Envoy, EnvoyConfig, ShadowConfig
from gateway import CHAT, chat
from load import send_load
from processes import Mock, Picker, direct, wait_for
from test_config import run
from test_lab import saved
from test_lab import usher as run_usher

DROPPED = "usher_recorded_trace_dropped_total"
SYSTEM = "secret rules " * 650


def call_a_tool(handler):
    """Counts three bytes as a token, where usher's estimate is four."""
    text = json.loads(handler.body)["messages"][0]["content"]
    usage = {"prompt_tokens": len(text) // 3, "completion_tokens": 5}
    reply = {"choices": [{"text": "secret", "finish_reason": "tool_calls"}], "usage": usage}
    handler.whole(500 if "fail" in text else 200, json.dumps(reply), "application/json")


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("is_shadow", [False, True])
def test_sessions_are_recorded_with_no_text(own, fake, tmp_path, is_shadow):
    path, endpoints = tmp_path / "trace.jsonl", f"--endpoints={fake(answer=call_a_tool).address}"
    recorder = own(Picker(endpoints, f"--record-trace={path}", f"--shadow={is_shadow}"))
    config = EnvoyConfig(recorder.port)
    if is_shadow:
        config = ShadowConfig(own(Picker(endpoints)).port, recorder.port)
    envoy = own(Envoy(config))

    prompts = [SYSTEM + f"secret {user}" * 450 * turn for turn in (1, 2, 3) for user in "ab"]
    for number, prompt in enumerate(prompts, 1):
        direct.open(Request(f"http://{envoy.address}{CHAT}", chat(prompt)), timeout=30).read()
        wait_for(lambda number=number: path.read_text().count("\n") == number, "a line")
        time.sleep(0.1)

    lines = lines_of(path)
    assert "secret" not in path.read_text()
    sessions = [line["session_id"] for line in lines]
    assert sessions == sessions[:2] * 3 and sessions[0] != sessions[1]
    assert [line["input_length"] for line in lines] == [len(prompt) // 3 for prompt in prompts]
    assert {(line["output_length"], line["finish_reason"]) for line in lines} == {(5, "tool_calls")}
    assert [line["delay"] >= 200 for line in lines] == [False] * 2 + [True] * 4
    a1, b1, a2, *_ = (set(line["hash_ids"]) for line in lines)
    assert (len(a1 & b1), len(a1 & a2), len(a1)) == (5, 7, 8)


def test_the_simulator_plays_a_recording_as_it_plays_the_original(own, gateway, tmp_path):
    """Three sessions share 4 of their first 12 blocks, and each turn adds 2."""
    turns = [
        {
            "session_id": session,
            "delay": 100,
            "input_length": 512 * blocks,
            "output_length": 8,
            "hash_ids": [block + 100 * session * (block >= 4) for block in range(blocks)],
        }
        for session in (1, 2, 3)
        for blocks in range(12, 24, 2)
    ]
    original, recorded = saved(tmp_path / "original.jsonl", turns), tmp_path / "recorded.jsonl"
    usher = gateway([own(Mock()), own(Mock())], f"--record-trace={recorded}")
    sessions = ["--sessions=3", "--from-first-turn"]
    send_load(usher.envoy.address, "--trace", original, *sessions, "--duration=4s")
    usher.picker.stop()

    lengths = {}
    for line in lines_of(recorded):
        lengths.setdefault(line["session_id"], []).append(line["input_length"] // 512)
    assert all(blocks == [*range(12, 24, 2)][: len(blocks)] for blocks in lengths.values())

    def simulate(trace, *flags):
        done = run_usher("simulate", "--trace", trace, "--pods=2", "--json", *flags)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["results"][0]

    rates = [
        simulate(trace, *sessions, "--duration=60s")["hit_rate"] for trace in (original, recorded)
    ]
    assert rates[1] == pytest.approx(rates[0], abs=0.1) and rates[0] > 0.6
    assert simulate(recorded)["hit_rate"] > 0.5


def test_only_completed_inference_is_recorded(fake, gateway, tmp_path):
    path, server = tmp_path / "trace.jsonl", fake()
    usher = gateway([server], f"--record-trace={path}")
    assert usher.send(path="/v1/models", method="GET").status == 200
    server.answer = call_a_tool
    assert [usher.send(body).status for body in (b"{", chat("fail"), chat())] == [400, 500, 200]
    wait_for(path.read_text, "a line")
    usher.picker.stop()
    assert len(lines_of(path)) == 1

    refused = run("--endpoints=127.0.0.1:1", f"--record-trace={tmp_path}/no/such")
    assert "cannot open --record-trace" in refused.stderr


def test_recording_stops_at_the_limit_until_the_file_is_rotated(fake, gateway, tmp_path):
    path = tmp_path / "trace.jsonl"
    usher = gateway([fake()], f"--record-trace={path}", "--record-trace-limit=400B")
    assert {usher.send(chat()).status for _ in range(10)} == {200}
    usher.await_metric(DROPPED, 7)
    assert len(lines_of(path)) == 3 and path.stat().st_size <= 400
    usher.picker.expect("recording stops")

    path.unlink()
    usher.picker.popen.send_signal(signal.SIGHUP)
    wait_for(path.exists, "a new file")
    usher.send(chat())
    wait_for(path.read_text, "a line")


def test_a_file_that_blocks_holds_up_neither_requests_nor_the_exit(fake, gateway, tmp_path):
    os.mkfifo(path := tmp_path / "trace.jsonl")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb"):
        usher = gateway([fake(answer=call_a_tool)], f"--record-trace={path}")
        assert {usher.send(chat("x" * 500_000)).status for _ in range(25)} == {200}
        usher.picker.stop()
    assert usher.picker.popen.returncode == 0
