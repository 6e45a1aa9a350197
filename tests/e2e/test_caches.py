"""Ranks, learned sizes and the hold, behind a real Envoy."""

import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fakes import vllm
from gateway import chat, status
from processes import wait_for
from test_config import STOCK

RANK = "x-data-parallel-rank"
CACHE = vllm() + 'vllm:cache_config_info{block_size="16",num_gpu_blocks="4000"} 1\n'


def counting(bytes_per_token):
    def answer(handler):
        usage = {"prompt_tokens": len(handler.body) // bytes_per_token, "completion_tokens": 1}
        handler.whole(200, json.dumps({"usage": usage}), "application/json")

    return answer


def turn(session):
    """About 19,000 tokens, so that three sessions fill the cache."""
    return chat(f"{session:<8}" * 9500)


@pytest.mark.parametrize("text", ["", STOCK], ids=["own", "stock"])
def test_a_session_stays_on_its_rank_and_a_client_cannot_name_one(fake, gateway, text):
    series = 'vllm:num_requests_waiting{{engine="{}"}} 0\n'
    server, single = fake("".join(map(series.format, range(4)))), fake()
    usher = gateway([server], "--config-text", text)
    usher.await_metric("usher_rank_inflight_requests", 0, rank=3)
    for session in "abcdddcba":
        usher.send(turn(session), headers={RANK: "7"})
    ranks = [seen.headers.get_all(RANK) for seen in server.seen]
    assert sorted(ranks[:4]) == [["0"], ["1"], ["2"], ["3"]]
    assert ranks[5:] == ranks[:4][::-1]

    gateway([single]).send(chat(), headers={RANK: "7"})
    assert RANK not in single.seen[0].headers


@pytest.mark.parametrize("bytes_per_token", [3, 5])
def test_bytes_per_token_are_learned_and_shown(fake, gateway, bytes_per_token):
    usher = gateway([fake(CACHE, counting(bytes_per_token))])
    usher.await_metric("llm_d_epp_ready_endpoints", 1)
    usher.send(turn("a"))
    learned = wait_for(lambda: usher.metric("usher_bytes_per_token", target_model="m"), "a ratio")
    assert learned == pytest.approx(bytes_per_token, rel=0.01)
    assert status(usher.picker)["endpoints"][0]["cache_tokens"] == 64_000


@pytest.fixture
def crowded(fake, gateway):
    """Starts a gateway whose one cache is filled by three sessions, until `done` is set."""
    done = threading.Event()

    def keep_going(usher):
        while not done.wait(0.1):
            for session in "abc":
                usher.send(turn(session))

    def start(*flags):
        server = fake(CACHE, counting(4))
        server.answer = lambda handler: (time.sleep(0.1), counting(4)(handler))
        usher = gateway([server], *flags)
        pool.submit(keep_going, usher)
        wait_for(lambda: len(server.seen) > 12, "four rounds")
        return usher

    with ThreadPoolExecutor() as pool:
        start.done, start.submit = done, pool.submit
        yield start
        done.set()


def test_a_fourth_session_is_held_in_view_until_the_others_end(crowded):
    usher = crowded()
    reply = crowded.submit(usher.send, turn("d"), headers={"x-request-id": "fourth"})
    usher.await_metric("usher_held_requests", 1)
    usher.picker.expect("holding requests")
    hold = status(usher.picker)["hold"]
    assert hold["held"][0]["prompt_tokens"] > 19_000 and 1 < hold["endpoints_needed"] < 1.4
    assert usher.send(chat()).status == 200 and not reply.done()
    crowded.done.set()
    assert reply.result().status == 200
    assert [pick["hold"] for pick in status(usher.picker)["picks"] if pick["hold"]] == ["room"]


QUEUED = "{apiVersion: llm-d.ai/v1, kind: EndpointPickerConfig, featureGates: [flowControl], "


@pytest.mark.parametrize(
    "flags, headers, end",
    [
        (["--max-hold=1s"], {}, "time_limit"),
        ([], {"x-stainless-timeout": "4"}, "time_limit"),
        (["--config-text", QUEUED + "flowControl: {defaultRequestTTL: 1s}}"], {}, "expiry"),
        (["--config-text", QUEUED + "flowControl: {maxBytes: 1k}}"], {}, "no_space"),
    ],
)
def test_a_hold_never_ends_in_a_refusal(crowded, flags, headers, end):
    usher = crowded(*flags)
    assert usher.send(turn("d"), headers=headers).status == 200
    assert usher.metric("usher_holds_total", end=end) >= 1


def test_sigterm_lets_a_held_request_go(crowded):
    usher = crowded("--drain-timeout=20s")
    reply = crowded.submit(usher.send, turn("d"))
    usher.await_metric("usher_held_requests", 1)
    usher.picker.popen.send_signal(signal.SIGTERM)
    assert reply.result().status == 200
    assert usher.metric("usher_holds_total", end="drain") == 1
