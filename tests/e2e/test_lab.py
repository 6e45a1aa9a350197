"""`usher load`, `usher simulate`, and the scripts that measure."""

import gzip
import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from xml.etree import ElementTree

import pytest

from fakes import TOKEN, USAGE
from load import send_load
from processes import Mock, fetch, usher_binary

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


def test_simulate_queues_and_expires_requests_under_flow_control(tmp_path):
    def result(expiry):
        config = {
            "apiVersion": "llm-d.ai/v1",
            "kind": "EndpointPickerConfig",
            "featureGates": ["flowControl"],
            "plugins": [{"type": "concurrency-detector", "parameters": {"maxConcurrency": 1}}],
            "flowControl": {
                "saturationDetector": {"pluginRef": "concurrency-detector"},
                "defaultRequestTTL": expiry,
            },
        }
        flags = [*SMALL, "--output-tokens=100", "--pods=1", "--rate=1000", "--requests=10"]
        done = usher("simulate", saved(tmp_path / "queue.yaml", [config]), *flags, "--json")
        return json.loads(done.stdout)["results"][1]

    # A request takes a little over 0.6 s, and they run one at a time.
    patient, hasty = result("60s"), result("1s")
    assert patient["refused"] == 0 and 5400 < patient["first_token_ms"]["max"] < 6500
    assert hasty["refused"] == 8


def turns_of(sessions, turns, **first):
    """Each turn adds a block, and all sessions share their first."""
    return [
        {
            "session_id": f"s{session}",
            **(first if turn == 0 and first else {"delay": 10}),
            "input_length": 512 * (turn + 2),
            "output_length": 4,
            "hash_ids": [0, *(100 * session + block + 1 for block in range(turn + 1))],
        }
        for session in range(sessions)
        for turn in range(turns)
    ]


def saved(path, lines):
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def test_load_sends_a_turn_only_when_the_last_has_ended(own, tmp_path):
    trace = saved(tmp_path / "trace.jsonl", turns_of(1, 3, timestamp=1.7e12))
    size = "--bytes-per-token=3"
    [result] = send_load(own(Mock(size)).address, "--trace", trace, size)["results"]
    assert (result["turns"], result["failed"]) == (3, 0)
    # The mock's blocks are of 16 tokens, and a message's role takes a token.
    assert result["hit_rate"] == pytest.approx((1024 + 1536) / (1024 + 1536 + 2048), abs=0.005)
    assert result["seconds"] > 2 * 0.01 + 3 * 4 * 0.006


def test_load_names_sessions_and_goes_on_after_a_failure(fake, tmp_path):
    def answer(handler):
        status = 503 if len(handler.server.seen) == 1 else 200
        handler.whole(status, json.dumps({"usage": USAGE}), "application/json")

    server, trace = fake(answer=answer), saved(tmp_path / "trace.jsonl", turns_of(2, 3))
    flags = ["--sessions=1", "--from-first-turn", "--scale=0.1", "--session-header=x-session-id"]
    times = ["--duration=2s", "--measure-after=0s"]
    [result] = send_load(server.address, "--trace", trace, *flags, *times)["results"]
    assert result["failed"] == 1 and result["turns_per_second"] == result["turns"] / 2
    names = [seen.headers["x-session-id"] for seen in server.seen]
    assert names[:3] == [names[0]] * 3 and names[3] != names[0]


def test_simulate_reads_sessions_as_people_save_them_and_draws_a_curve(tmp_path):
    lines, svg = turns_of(3, 25), tmp_path / "curve.svg"
    floats = [{**line, "hash_ids": list(map(float, line["hash_ids"]))} for line in lines]
    array = json.dumps(floats, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    (packed := tmp_path / "array.json.gz").write_bytes(gzip.compress(array))
    flags = ["simulate", "--sessions=2,4", "--duration=6s", "--pods=2", "--trace"]
    clean = usher(*flags, saved(tmp_path / "trace.jsonl", lines), "--json").stdout
    assert usher(*flags, packed, "--json").stdout == clean
    results = json.loads(clean)["results"]
    assert [result["sessions"] for result in results] == [2, 2, 4, 4]
    assert all(result["turns_per_second"] > 0 and result["twenty_turns_ms"] for result in results)

    assert "B  round-robin" in usher(*flags, packed, "--svg", svg).stdout
    labels = [text.strip() for text in ElementTree.parse(svg).getroot().itertext()]
    assert {"usher", "round-robin", "Turns a second (simulated)"} <= set(labels)

    packed.write_bytes(packed.read_bytes()[:-20])
    done = usher(*flags, packed)
    assert done.returncode == 1 and "array.json.gz" in done.stderr


def test_simulate_finds_the_pods_that_a_recorded_trace_needs(tmp_path):
    trace = saved(tmp_path / "trace.jsonl", turns_of(40, 3, timestamp=0))
    found = [
        json.loads(usher("simulate", "--trace", trace, "--find-pods", "--json", slo).stdout)
        for slo in ["--slo-first-token=1m", "--slo-first-token=300ms", "--slo-first-token=1ms"]
    ]
    [loose, tight, impossible] = [report["results"][0]["pods"] for report in found]
    assert loose == 1 < tight and impossible is None


def test_a_mock_keeps_a_cache_and_a_host_tier_for_each_rank(own):
    mock = own(Mock("--ranks=2", "--kv-tokens=2048", "--host-tier=4", "--bytes-per-token=5"))

    def cached(letter, rank):
        body = json.dumps({"prompt": letter * 8005, "max_tokens": 1}).encode()
        headers = {"X-data-parallel-rank": rank}
        request = urllib.request.Request(f"http://{mock.address}/v1/completions", body, headers)
        with urllib.request.urlopen(request, timeout=30) as reply:
            usage = json.load(reply)["usage"]
        assert usage["prompt_tokens"] == 1601
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(*ask) for ask in ["a1", "a0", "b1", "a1"]] == [0, 0, 0, 1600]
    page = fetch(f"http://{mock.address}/metrics")
    for rank, hits in [(0, 0), (1, 1168)]:
        labels = f'engine="{rank}",model_name="mock"'
        assert f"vllm:external_prefix_cache_hits_total{{{labels}}} {hits}\n" in page
    with pytest.raises(urllib.error.HTTPError, match="400"):
        cached("a", "2")


@pytest.mark.parametrize(
    "arguments, expected",
    [
        (["bench", "prompt", "--repeats=1", "--seconds=0.3", "--only=usher"], "CPU ms/request"),
        (["bench", "path-chat", "--repeats=1", "--seconds=0.3"], "of it, Envoy"),
        (["soak", "--seconds=1", "--only=usher", "--fault=pod-killed"], "pod-killed"),
        (["soak", "--seconds=1", "--only=usher", "--fault=pod-streams-errors"], "error event"),
        (
            [
                *("sessions", "--sessions=4", "--scale=0.02", "--warm-up=0.5", "--seconds=2"),
                *("--only=usher", "--host-tier=4", "--ranks=2", "--bytes-per-token=3"),
            ],
            "hit rate %",
        ),
    ],
)
def test_the_measuring_scripts_run(arguments, expected):
    environment = {**os.environ, "PYTHONPATH": "hack/py"}
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert expected in done.stdout, done.stderr
