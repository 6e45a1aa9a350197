"""Where requests go, given what the servers report."""

import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fakes import TOKEN, hold, vllm
from gateway import CHAT, chat
from processes import wait_for

RUNNING = "inference_objective_running_requests"
QUEUE = "inference_pool_per_pod_queue_size"


def engines(*queues):
    return "".join(f'vllm:num_requests_waiting{{engine="{n}"}} {q}\n' for n, q in queues)


@pytest.mark.parametrize(
    "busy_page",
    [
        pytest.param(engines((0, 0), (1, 40)), id="r07"),
        pytest.param(engines((1, 40), (0, 0)), id="r07-reversed"),
        pytest.param("sglang:num_queue_reqs 30\nsglang:token_usage 0.9\n", id="r08"),
        pytest.param(vllm(waiting=4, kv=0.95), id="kv-cache"),
        pytest.param(vllm(waiting="NaN", running=-1), id="nonsense"),
        pytest.param("go_goroutines 1\n", id="no-metrics"),
    ],
)
def test_the_less_loaded_server_is_picked(fake, gateway, busy_page):
    busy, better = fake(busy_page), fake(engines((0, 2), (1, 2)))
    usher = gateway([busy, better])
    usher.await_metric(QUEUE, 4, model_server_pod=better.address)
    assert usher.destinations() == {better.address}


def test_stale_metrics_are_unknown_not_idle(fake, gateway):
    silent, busy = fake(), fake(vllm(waiting=3))
    usher = gateway([silent, busy], "--metrics-staleness-threshold=1s")
    usher.await_metric("inference_pool_ready_pods", 2)
    assert usher.destinations() == {silent.address}
    silent.metrics = lambda handler: handler.whole(500, "")
    usher.await_metric("inference_pool_ready_pods", 1)
    assert usher.destinations() == {busy.address}
    silent.metrics = vllm()
    usher.await_metric("inference_pool_ready_pods", 2)
    assert usher.destinations() == {silent.address}


def test_r09_hung_neighbours_delay_no_scrape(fake, gateway):
    started = time.monotonic()
    hung = [fake(lambda handler: handler.rfile.read()) for _ in range(20)]
    a, b = fake(), fake()
    usher = gateway([*hung, a, b])
    for idle, busy in [(a, b), (b, a)]:
        idle.metrics, busy.metrics = vllm(), vllm(waiting=20)
        usher.await_metric(QUEUE, 0, model_server_pod=idle.address)
        usher.await_metric(QUEUE, 20, model_server_pod=busy.address)
        assert usher.destinations() == {idle.address}
    # A second scrape comes only when the first has timed out.
    assert max(server.scrapes for server in hung) <= 1 + (time.monotonic() - started) / 3


def test_r10_a_burst_is_spread_evenly(fake, gateway):
    def slow(handler):
        handler.server.release.wait(60)
        handler.whole(200, "{}")

    servers = [fake(answer=slow) for _ in range(4)]
    usher = gateway(servers)
    with ThreadPoolExecutor(64) as pool:
        replies = pool.map(usher.send, [chat() for _ in range(64)])
        wait_for(lambda: sum(len(server.seen) for server in servers) == 64, "burst")
        for server in servers:
            server.release.set()
        assert {reply.status for reply in replies} == {200}
    assert [len(server.seen) for server in servers] == [16] * 4


def test_r11_a_hot_prefix_sticks_at_first_and_then_spreads(fake, gateway):
    servers = [fake(answer=hold) for _ in range(4)]
    for server in servers:
        server.metrics = lambda h: h.whole(200, vllm(running=len(h.server.seen)))
    usher = gateway(servers)
    went = []
    for number in range(64):
        reply = usher.open(chat("rule " * 1640 + f"{number} question " * 30, stream=True))
        reply.readline()
        went.append(reply.headers["x-server"])
    assert len(set(went[:6])) == 1
    assert all(1 <= len(server.seen) <= 32 for server in servers)


def test_prefixes_are_keyed_by_target_model_and_salt(fake, gateway):
    usher = gateway([fake(), fake(), fake()])
    text = "document " * 2000
    first = usher.send(chat(text)).headers["x-server"]
    assert {usher.send(chat(f"{text}{n}")).headers["x-server"] for n in range(10)} == {first}

    def is_hit(body, headers=None):
        before = usher.metric("inference_extension_prefix_indexer_hit_ratio_sum")
        usher.send(body, headers=headers)
        return usher.metric("inference_extension_prefix_indexer_hit_ratio_sum") > before

    assert is_hit(chat(text, model="alias"), {"x-llm-d-model-name-rewrite": "m"})
    assert not is_hit(chat(text), {"x-llm-d-model-name-rewrite": "adapter"})
    assert [is_hit(chat(text, cache_salt="tenant")) for _ in range(2)] == [False, True]


def test_r13_abandoned_requests_leave_no_count(fake, gateway):
    def reset_mid_stream(handler):
        handler.begin_events()
        handler.chunk(TOKEN)
        handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        handler.close_connection = True

    server = fake()
    usher = gateway([server])
    mid_upload = usher.connect()
    mid_upload.request("POST", CHAT, b'{"model":', {"content-length": "999"})
    mid_upload.close()

    for answer in (lambda handler: handler.server.release.wait(60), hold):
        server.answer = answer
        client = usher.connect()
        client.request("POST", CHAT, chat(stream=True))
        usher.await_metric(RUNNING, 1)
        if answer is hold:
            with client.getresponse() as reply:
                reply.readline()
        client.close()
        usher.await_metric(RUNNING, 0)

    server.answer = reset_mid_stream
    usher.open(chat(stream=True))
    usher.await_metric(RUNNING, 0)
    assert usher.metric("inference_objective_request_total") == len(server.seen) == 3


def test_host_names_are_resolved(fake, gateway):
    server = fake()
    usher = gateway([f"localhost:{server.port}"])
    usher.await_metric("llm_d_epp_ready_endpoints", 1)
    assert usher.destinations() == {server.address}
