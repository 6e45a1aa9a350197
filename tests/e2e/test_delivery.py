"""Pods that look idle but deliver nothing, and pods that say that they cannot take work."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection, HTTPException

import pytest

from fakes import TOKEN, answer_with_usage, vllm
from gateway import CHAT, chat, status
from processes import wait_for
from test_faults import EJECTED, fail, shares

DONE = b"data: [DONE]\n\n"
QUEUED = """
apiVersion: llm-d.ai/v1
kind: EndpointPickerConfig
featureGates: [flowControl]
"""


def streaming(*events, pause=0.0, hangs=False):
    def answer(handler):
        handler.begin_events()
        for event in events:
            time.sleep(pause)
            handler.chunk(event)
        if hangs:
            handler.server.release.wait(60)
        handler.chunk(b"")

    return answer


def hang(handler):
    handler.server.release.wait(60)


def is_delivered(usher, body=None, seconds=3):
    client = HTTPConnection(usher.envoy.address, timeout=seconds)
    with suppress(OSError, HTTPException):
        client.request("POST", CHAT, body or chat(stream=True))
        with client.getresponse() as reply:
            return reply.read().endswith(TOKEN + DONE)
    client.close()
    return False


def health_of(usher):
    return {each["name"]: each["health"] for each in status(usher.picker)["endpoints"]}


SOUND = streaming(*[TOKEN] * 9, DONE, pause=0.1)
BROKEN = {
    "errors_in_replies": streaming(b'data: {"error":{"code":500}}\n\n', DONE),
    "refusals": fail(404),
    "incomplete_replies": streaming(DONE),
    "stalled": hang,
    "stalled-after-headers": streaming(hangs=True),
    "stalled-mid-reply": streaming(TOKEN, TOKEN, hangs=True),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_one_broken_pod_of_four_loses_few_requests_and_says_why(fake, gateway, fault):
    broken, reason = fake(answer=BROKEN[fault]), fault.partition("-")[0]
    usher = gateway([broken, *(fake(answer=SOUND) for _ in range(3))])
    with ThreadPoolExecutor(150) as pool:
        sent = [(pool.submit(is_delivered, usher), time.sleep(1 / 40))[0] for _ in range(300)]
    assert sum(not each.result() for each in sent) == len(broken.seen) <= 15
    assert usher.metric("usher_endpoint_set_aside", reason=reason) == 1
    assert usher.metric(EJECTED) == usher.metric(EJECTED, endpoint_name=broken.address) == 1
    assert health_of(usher)[broken.address] == "ejected"
    usher.picker.expect(f"ejected, because .* while its peers deliver.*{reason}")


@pytest.mark.parametrize("fault", ["stalled", "stalled-after-headers"])
def test_a_retry_leaves_the_pod_that_has_its_prefix(fake, gateway, fault):
    servers = [fake(answer=streaming(TOKEN, DONE)) for _ in range(3)]
    usher, body = gateway(servers), chat("document " * 5000, stream=True)
    assert is_delivered(usher, body)
    next(server for server in servers if server.seen).answer = BROKEN[fault]
    assert not is_delivered(usher, body, seconds=1)
    usher.await_metric("llm_d_epp_inflight_requests", 0)
    assert all(is_delivered(usher, body) for _ in range(12))
    assert usher.metric(EJECTED) == 0


def test_a_failing_pool_is_named_and_nobody_is_ejected(fake, gateway):
    servers = [fake(answer=fail(500)) for _ in range(4)]
    usher = gateway(servers)
    assert len(shares(usher)) == 4
    assert set(health_of(usher).values()) == {"failing"}
    assert (usher.metric("usher_pool_failing"), usher.metric("usher_ejections_total")) == (1, 0)
    usher.picker.expect("the whole pool is failing")


def test_a_sleeping_engine_gets_nothing_until_it_wakes(fake, gateway):
    awake = 'vllm:engine_sleep_state{{sleep_state="awake"}} {}\n'.format
    sleeper, busy = fake(vllm() + awake(0)), fake(vllm(waiting=9))
    usher = gateway([sleeper, busy])
    usher.await_metric("usher_endpoints_set_aside", 1, reason="halted")
    assert shares(usher, 10) == {busy.address: 10}
    sleeper.metrics = vllm() + awake(1)
    usher.await_metric("usher_endpoints_set_aside", 0)
    assert shares(usher, 10) == {sleeper.address: 10}


def test_queued_requests_wait_until_a_new_pod_has_loaded(fake, gateway):
    gone = fake()
    gone.die()
    usher = gateway([gone], "--config-text", QUEUED)
    usher.picker.expect("takes no connections")
    with ThreadPoolExecutor(12) as pool:
        replies = [pool.submit(usher.send, chat()) for _ in range(12)]
        usher.await_metric("llm_d_epp_flow_control_queue_size", 12)
        server = fake(fail(503), fail(503), port=gone.port)
        wait_for(lambda: health_of(usher)[server.address] == "loading", "loading")
        server.answer, server.metrics = answer_with_usage, vllm()
    assert [reply.result().status for reply in replies] == [200] * 12


def test_a_stalled_stream_is_ended_at_its_time_out(fake, gateway):
    server = fake(answer=BROKEN["stalled-mid-reply"])
    usher = gateway([server], "--stalled-reply-timeout=500ms")
    with pytest.raises((HTTPException, ConnectionError)):
        usher.send(chat(stream=True))
    assert usher.metric("usher_request_errors_total", kind="stalled") == 1
    server.answer = SOUND
    assert is_delivered(usher)
