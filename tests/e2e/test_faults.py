"""Pods that are in the pool but broken, and requests that break any pod."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection, HTTPException

import pytest
import yaml

from envoy_proxy import DESTINATION, FALLBACK, SHIPPED
from fakes import TOKEN, answer_with_usage, hold, vllm
from gateway import CHAT, chat
from processes import Mock, Up, wait_for
from test_config import STOCK, config

EJECTED = "usher_endpoint_ejected"
# Envoy sends 502 if a reply is cut while the picker has its headers. One that never began gets 503.
CUT_STATUSES = (200, 502)
UNSCRAPED = config("random-picker", dataLayer={"injectDefaults": False})
POLICIES = pytest.mark.parametrize(
    "text", ["", STOCK, UNSCRAPED], ids=["own", "stock", "unscraped"]
)


def fail(status):
    return lambda handler: handler.whole(status, "{}")


def shares(usher, count=60):
    return Counter(usher.send(chat()).headers["x-server"] for _ in range(count))


@POLICIES
@pytest.mark.parametrize("clients", [1, 8])
def test_a_pod_that_answers_500_costs_few_requests_and_comes_back(fake, gateway, text, clients):
    broken, others = fake(answer=fail(500)), [fake(vllm(waiting=3)) for _ in range(2)]
    usher = gateway([broken, *others], "--config-text", text)
    with ThreadPoolExecutor(clients) as pool:
        statuses = Counter(reply.status for reply in pool.map(usher.send, map(chat, [None] * 200)))
    assert statuses[200] >= 185

    def is_ejected():
        usher.send(chat())
        return usher.metric(EJECTED, endpoint_name=broken.address) == 1

    wait_for(is_ejected, "ejection of the pod")

    broken.answer = answer_with_usage
    wait_for(lambda: shares(usher, 30)[broken.address] >= 5, "return of the pod")
    assert usher.metric(EJECTED) == 0


def test_the_flag_turns_ejection_off(fake, gateway):
    idle = fake(answer=fail(500))
    usher = gateway([idle, fake(vllm(waiting=3))], "--eject-failing-endpoints=false")
    assert shares(usher, 20) == {idle.address: 20}


@pytest.mark.parametrize("varies", [False, True])
def test_a_poison_request_ejects_no_healthy_pod(fake, gateway, varies):
    def answer(handler):
        handler.whole(500 if b"poison" in handler.body else 200, "{}")

    usher = gateway([fake(answer=answer) for _ in range(3)])
    for number in range(40):
        assert usher.send(chat(f"poison {number * varies}")).status == 500
    assert len(shares(usher)) == 3


@POLICIES
def test_r05_a_refusing_pod_goes_out_with_no_traffic_and_returns(fake, gateway, text):
    dying, other = fake(), fake()
    usher = gateway([dying, other], "--config-text", text)
    dying.die()
    usher.await_metric(EJECTED, 1, endpoint_name=dying.address)
    assert shares(usher, 20) == {other.address: 20}
    fake(port=dying.port)
    usher.await_metric(EJECTED, 0)
    wait_for(lambda: shares(usher)[dying.address] >= 20, "a full share")


@pytest.mark.parametrize("refuses_first", [True, False])
def test_r12_a_restarted_engine_loses_its_prefix_credit(fake, gateway, refuses_first):
    server = fake(vllm() + "process_start_time_seconds 1000\n")
    usher, prompt = gateway([server]), chat("document " * 500)
    usher.await_metric("llm_d_epp_ready_endpoints", 1)
    usher.send(prompt)
    if refuses_first:
        server.die()
        usher.picker.expect("takes no connections")
        fake(port=server.port)
    else:
        server.metrics = vllm() + "process_start_time_seconds 2000\n"
    usher.picker.expect("connections again|has restarted")
    usher.send(prompt)
    assert usher.metric("inference_extension_prefix_indexer_hit_ratio_sum") == 0


def test_a_lost_device_ejects(fake, gateway):
    page = "llamacpp:requests_deferred 0\ngufo_device_lost_total {}\n"
    server = fake(page.format(2))
    usher = gateway([server, fake()])
    usher.await_metric("llm_d_epp_ready_endpoints", 2)
    assert usher.metric(EJECTED) == 0
    server.metrics = page.format(3)
    usher.await_metric(EJECTED, 1, endpoint_name=server.address)


def test_r06_bad_scrapes_and_a_closed_metrics_port_never_eject(fake, gateway):
    pages = [lambda handler: handler.rfile.read(), fail(503), "\0\xff rubbish"]
    servers = [fake(page) for page in pages]
    usher, elsewhere = gateway(servers), gateway(servers, "--model-server-metrics-port=1")
    usher.picker.expect("no answer within 3 s")
    for each in (usher, elsewhere):
        assert len(shares(each)) == 3
        assert (each.metric(EJECTED), each.metric("llm_d_epp_ready_endpoints")) == (0, 0)


def test_a_hung_pod_stops_drawing_requests_before_its_metrics_are_stale(fake, gateway):
    def hang(handler):
        handler.server.release.wait(60)

    idle, busy = fake(answer=hang), fake(vllm(waiting=9))
    usher = gateway([idle, busy], "--config-text", STOCK, "--metrics-staleness-threshold=1h")
    usher.await_metric("llm_d_epp_ready_endpoints", 2)
    idle.metrics = hang
    usher.picker.expect("no answer within 3 s")
    for count in range(1, 11):
        usher.connect().request("POST", CHAT, chat())
        wait_for(lambda count=count: len(idle.seen + busy.seen) == count, "arrival")
    assert (len(idle.seen), usher.metric(EJECTED)) == (3, 0)


def test_a_stream_that_ends_early_only_triggers_a_scrape(fake, gateway):
    server = fake(answer=hold)
    usher = gateway([server, fake(vllm(waiting=50))], "--refresh-metrics-interval=1h")
    for count in range(1, 6):
        wait_for(lambda count=count: server.scrapes == count, "scrape")
        client = usher.connect()
        client.request("POST", CHAT, chat(stream=True))
        with client.getresponse() as reply:
            assert reply.headers["x-server"] == server.address
        client.close()
    assert usher.metric(EJECTED) == 0


def test_r23_a_retry_on_a_fallback_moves_the_load(fake, gateway):
    def drop(handler):
        handler.close_connection = True

    first, second, last = fake(answer=drop), fake(vllm(waiting=2), hold), fake(vllm(waiting=9))
    servers = [first.address, second.address, last.address]
    usher = gateway(servers, "--fallback-endpoints=1", fallbacks=servers)
    usher.await_metric("llm_d_epp_ready_endpoints", 3)
    body = chat("long " * 100_000, stream=True)
    assert usher.open(body).readline() == TOKEN[:-1]
    assert second.seen[0].body == body
    assert second.seen[0].headers[DESTINATION] == f"{first.address},{second.address}"
    counts = [usher.metric("llm_d_epp_inflight_requests", endpoint_name=name) for name in servers]
    assert counts == [0, 1, 0]


def test_a_reply_that_dies_after_its_headers_is_not_retried(fake, gateway):
    def begin_and_drop(handler):
        handler.begin_events()
        handler.close_connection = True

    first, second = fake(answer=begin_and_drop), fake(vllm(waiting=2))
    servers = [first.address, second.address]
    usher = gateway(servers, "--fallback-endpoints=1", fallbacks=servers)
    usher.await_metric("llm_d_epp_ready_endpoints", 2)
    client = usher.connect()
    client.request("POST", CHAT, chat(stream=True))
    with client.getresponse() as reply:
        assert reply.status in CUT_STATUSES
    client.close()
    assert (len(first.seen), len(second.seen)) == (1, 0)


def test_under_usher_up_a_killed_pod_loses_only_the_replies_that_it_had_begun(own):
    mocks = [own(Mock("--token-interval=5ms")) for _ in range(3)]
    up = own(Up(*(mock.address.replace("127.0.0.1", "localhost") for mock in mocks)))

    def ask(number):
        if number == 100:
            mocks[0].popen.kill()
        client = HTTPConnection(up.address, timeout=30)
        client.request("POST", CHAT, chat(stream=True))
        with client.getresponse() as reply, suppress(HTTPException, ConnectionError):
            if reply.read().endswith(b"[DONE]\n\n"):
                return "whole"
        return reply.status, reply.headers["x-usher-endpoint"]

    with ThreadPoolExecutor(12) as pool:
        ends = Counter(pool.map(ask, range(300)))
    assert ends.pop("whole") >= 288
    assert set(ends) <= {(status, mocks[0].address) for status in CUT_STATUSES}


@pytest.mark.parametrize("lists_servers", [False, True])
def test_a_client_cannot_choose_its_pod_while_failing_open(fake, gateway, lists_servers):
    def fail_open(config):
        config.ext_proc["failure_mode_allow"] = True

    listed, stranger = fake(), fake()
    fallbacks = [listed.address] if lists_servers else None
    usher = gateway([listed], edit=fail_open, fallbacks=fallbacks)
    usher.picker.stop()
    reply = usher.send(method="GET", path="/v1/models", headers={DESTINATION: stranger.address})
    assert (reply.status, stranger.seen) == (200 if lists_servers else 503, [])


def test_the_shipped_configs_differ_only_in_how_they_reach_the_servers():
    def common_part(path):
        resources = json.loads(json.dumps(yaml.safe_load(path.read_text())))["static_resources"]
        listener, (servers, picker) = resources["listeners"][0], resources["clusters"]
        del listener["filter_chains"][0]["filters"][0]["typed_config"]["route_config"]
        del picker["circuit_breakers"]
        kept = ["per_connection_buffer_limit_bytes", "typed_extension_protocol_options"]
        return listener, picker, [servers[key] for key in kept]

    assert common_part(SHIPPED) == common_part(FALLBACK)


def test_scrapes_follow_the_policy_and_the_traffic(fake, gateway):
    servers = [fake() for _ in range(3)]
    own, stock = gateway(servers[:1]), gateway(servers[1:2], "--config-text", STOCK)
    gateway(servers[2:], "--config-text", STOCK)
    before, started = [server.scrapes for server in servers], time.monotonic()
    while servers[1].scrapes < before[1] + 30:
        assert [usher.send(chat()).status for usher in (own, stock)] == [200, 200]
    seconds = time.monotonic() - started
    busy_own, _, idle_stock = (s.scrapes - count for s, count in zip(servers, before, strict=True))
    assert max(busy_own, idle_stock) <= min(seconds + 2, 29)


def test_where_streams_end_early_scraped_load_decides_and_the_log_says_so_once(fake, gateway):
    modes = {"response_body_mode": "NONE", "response_trailer_mode": "SKIP"}
    busy, other = fake(answer=hold), fake(vllm(running=1), hold)
    busy.metrics = lambda handler: handler.whole(200, vllm(running=len(busy.seen)))
    usher = gateway([busy, other], modes=modes)
    wait_for(lambda: usher.open(chat(stream=True)).headers["x-server"] == other.address, "a move")

    def is_named():
        usher.open(chat(stream=True))
        return "leans on scraped load" in usher.picker.output()

    wait_for(is_named, "warning")
    assert all(is_named() for _ in range(10))
    assert usher.picker.output().count("leans on scraped load") == 1
