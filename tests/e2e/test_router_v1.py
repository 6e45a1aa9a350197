"""Outcomes that usher shares with Router v1.0.0, and the few in which it differs on purpose.

If USHER_ROUTER names Router's binary, each test runs against that too. Router listens on every
interface, so do that in a network namespace that has only loopback.
"""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from uuid import uuid4

import pytest

from contenders import Compatible, Program, config_for, usher
from envoy_proxy import Envoy, EnvoyConfig
from fakes import answer_with_usage, hold, vllm
from gateway import Gateway, chat
from processes import free_port, wait_for
from test_config import config
from test_flow_control import TENANT, WAITING, enqueue, occupy
from test_kv_events import PRECISE, Publisher, render

FLAGS = "--allow-experimental-plugins", "--refresh-prometheus-metrics-interval=100ms"
SOURCE = "x-llm-d-kv-cache-source-host-port"


class Front(Gateway):
    def __init__(self, program, path):
        ExitStack.__init__(self)
        self.picker = self.enter_context(Compatible(program, path))
        settings = EnvoyConfig(self.picker.port)
        settings.trust_picker()
        self.envoy = self.enter_context(Envoy(settings))

    def server_for(self, body, **options):
        return self.send(body, **options).headers["x-server"]


@pytest.fixture(params=["usher", "router"] if "USHER_ROUTER" in os.environ else ["usher"])
def picker(request):
    return request.param


@pytest.fixture
def start(picker, own, tmp_path):
    def start(pods, *plugins, ready=None, **fields):
        (written := tmp_path / "config.json").write_text(config(*plugins, **fields))
        path = own(config_for([pod.address for pod in pods], written))
        program = usher(*FLAGS) if picker == "usher" else Program(os.environ["USHER_ROUTER"], FLAGS)
        front = own(Front(program, path))
        front.await_metric("llm_d_epp_ready_endpoints", len(pods) if ready is None else ready)
        return front

    return start


def queueing(detector, **more):
    rules = {"saturationDetector": {"pluginRef": detector}, **more}
    return {"featureGates": ["flowControl"], "flowControl": rules}


def gauges(**values):
    """Router reads a metric that has no type as 0."""
    return re.sub(r"(?m)^(\S+) ", r"# TYPE \1 gauge\n\1 ", vllm(**values))


def with_image(name):
    image = {"type": "image_url", "image_url": {"url": f"https://images.invalid/{name}.png"}}
    return chat([{"type": "text", "text": uuid4().hex}, image])


def test_turn_priority_lets_the_longest_session_go_first(fake, start):
    pod = fake()
    front = start(
        [pod],
        ("concurrency-detector", {"maxConcurrency": 1}),
        ("program-aware-fairness", {"strategy": "turn-priority", "turnPriorityTimeWeight": 0.001}),
        **queueing(
            "concurrency-detector",
            defaultPriorityBand={"fairnessPolicyRef": "program-aware-fairness"},
        ),
    )
    for session in ["long"] * 4 + ["short"] * 2:
        assert front.send(chat(), headers={TENANT: session}).status == 200
    occupy(front, pod)
    waiting = [enqueue(front, name, {TENANT: name}) for name in ("new", "short", "long")]
    pod.release.set()
    assert {connection.getresponse().status for connection in waiting} == {200}
    assert [json.loads(seen.body)["user"] for seen in pod.seen[-3:]] == ["long", "short", "new"]


def test_either_detector_of_a_max_holds_a_request_which_may_shorten_its_wait(fake, start):
    pod, parts = fake(gauges(kv=0.9)), ["concurrency-detector", "utilization-detector"]
    front = start(
        [pod],
        (parts[0], {"maxConcurrency": 1}),
        (parts[1], {"metricsStalenessThreshold": "1m"}),
        ("max-saturation-detector", {"detectors": parts}),
        **queueing("max-saturation-detector"),
    )
    late = front.send(chat(), headers={"x-llm-d-inference-ttl": "50ms"})
    reason = late.headers["x-llm-d-request-dropped-reason"]
    assert (late.status, reason) == (429, "rejected-ttl-expired")

    first = enqueue(front, "for the cache")
    pod.answer, pod.metrics = hold, gauges()
    assert int(first.getresponse().headers["x-llm-d-flow-queue-duration-ms"]) > 0
    front.await_metric(WAITING, 0)
    second = enqueue(front, "for the first")
    pod.release.set()
    assert second.getresponse().status == 200


@pytest.mark.parametrize("policy", ["saturated", "ignore", None])
def test_a_pool_that_cannot_be_scraped_takes_requests_by_the_staleness_policy(
    fake, start, picker, policy
):
    pod = fake(lambda handler: handler.whole(500, ""))
    detector = "utilization-detector", {"stalenessPolicy": policy} if policy else {}
    front = start([pod], detector, ready=0, **queueing(detector[0]))
    is_held = policy == "saturated" or (policy, picker) == (None, "router")
    reply = front.send(chat(), headers={"x-llm-d-inference-ttl": "200ms"} if is_held else {})
    assert reply.status == (429 if is_held else 200)


@pytest.mark.parametrize("fails_open", [True, False])
def test_a_full_pool_is_used_only_with_fail_open(fake, start, picker, fails_open):
    pod = fake()
    detector = "concurrency-detector", {"maxConcurrency": 1, "failOpen": fails_open}
    front = start([pod], detector, "random-picker")
    occupy(front, pod)
    refusal = {"usher": 429, "router": 503}[picker]
    assert front.send(chat()).status == (200 if fails_open else refusal)


def test_a_cookie_keeps_a_session_on_its_endpoint(fake, start):
    sources = [{"attribute": "SessionIDDataKey", "producer": "session-id-producer"}]
    affinity = {"strategy": "session_id", "sessionIdConfig": {"sources": sources}}
    front = start(
        [fake() for _ in range(3)],
        ("session-id-producer", {"cookieName": "visit"}),
        ("session-affinity-scorer", affinity),
    )
    for visit in "abc":
        assert len(front.destinations(6, headers={"cookie": f"theme=dark; visit={visit}"})) == 1
    assert len(front.destinations(25, headers={"cookie": "theme=dark"})) > 1


def test_an_image_returns_to_the_endpoint_that_has_encoded_it(fake, start):
    plugins = "mm-embeddings-cache-producer", "mm-embeddings-cache-scorer"
    front = start([fake() for _ in range(3)], *plugins)
    homes = {name: front.server_for(with_image(name)) for name in range(20)}
    assert len(set(homes.values())) > 1
    assert {name: front.server_for(with_image(name)) for name in homes} == homes
    front.await_metric("llm_d_epp_encoder_cache_queries_total", 40, modality="image")
    assert front.metric("llm_d_epp_encoder_cache_hits_total", modality="image") == 20


def test_each_prompt_of_a_burst_gets_an_endpoint_of_its_own(fake, start):
    producer = "burst-prefix-cache-producer"
    front = start(
        [fake() for _ in range(3)],
        (producer, {"windowDurationMs": 2000}),
        ("prefix-cache-scorer", {"prefixMatchInfoProducerName": producer}),
    )
    bodies = [chat() for _ in range(3)] * 4
    with ThreadPoolExecutor(len(bodies)) as clients:
        servers = list(clients.map(front.server_for, bodies))
    assert len(set(servers)) == 3 and servers == servers[:3] * 4


def test_limits_on_transfers_join_the_clients_parameters(fake, start):
    pod = fake()
    policy = "selective-kv-policy", {"loadPolicy": "disable", "offloadPolicy": "disable"}
    front = start([pod], policy)
    limits = {"max_load_tokens": 0, "max_offload_tokens": 0}
    for given in [{}, {"kv_transfer_params": {"max_load_tokens": 9, "mine": [1]}}]:
        assert front.send(body := chat(**given)).status == 200
        joined = given.get("kv_transfer_params", {}) | limits
        assert json.loads(pod.seen[-1].body) == json.loads(body) | {"kv_transfer_params": joined}


@pytest.fixture
def following(own, fake, start):
    """Two pods, of which the first has offloaded 160 of the 200 tokens of every prompt."""

    def following(*plugins):
        pods = [fake(host="127.0.0.2"), fake(host="127.0.0.3")]
        ports = {"socketPort": free_port(), "snapshotSocketPort": free_port()}
        publishers = []
        for pod in pods:
            live, snapshots = (f"{pod.server_address[0]}:{port}" for port in ports.values())
            publishers.append(
                own(Publisher(live, topic=f"kv@{pod.address}@m", snapshots=snapshots))
            )
        # These are sent to no subscriber, so only the snapshot has them.
        for block in range(9):
            publishers[0].store(block, medium="CPU")
        tokens = {"modelName": "m", "vllm": {"url": f"http://{fake(answer=render).address}"}}
        index = {
            "tokenProcessorConfig": {"blockSizeTokens": 16},
            "kvEventsConfig": {"discoverPods": True, "podDiscoveryConfig": ports},
        }
        source = {
            "pluginRef": "endpoint-notification-source",
            "extractors": [{"pluginRef": PRECISE}],
        }
        front = start(
            pods,
            *(("token-producer", tokens), (PRECISE, index), "header-based-testing-filter"),
            *("endpoint-notification-source", *plugins),
            dataLayer={"sources": [source]},
        )
        for publisher in publishers:
            publisher.await_subscriber()
        publishers[0].store(9, medium="CPU")

        def forwarded_to(pod):
            assert front.send(chat(), headers={"test-epp-endpoint-selection": pod.address}).body
            return pod.seen[-1]

        return pods, forwarded_to

    return following


def test_blocks_are_loaded_only_where_enough_are_offloaded(following):
    threshold = {"loadPolicy": "threshold", "minExternalReusableTokens": 160}
    (holder, empty), forwarded_to = following(("selective-kv-policy", threshold))

    def limits_for(pod):
        return json.loads(forwarded_to(pod).body).get("kv_transfer_params") or None

    barred = {"max_load_tokens": 0}
    wait_for(lambda: (limits_for(empty), limits_for(holder)) == (barred, None), "the limits")


def test_a_peer_is_named_only_if_the_pull_pays(following):
    # 160 tokens save 16 ms.
    costs = {"prefillMicrosecondsPerToken": 100, "transferFixedMs": 15, "requeueMs": 2}
    producer = {"prefixMatchInfoProducerName": PRECISE, "costModel": costs}
    (holder, puller), forwarded_to = following(("p2p-source-producer", producer))
    wait_for(lambda: forwarded_to(puller).headers[SOURCE] == holder.address, "a pull")
    assert forwarded_to(holder).headers[SOURCE] is None
    puller.metrics = gauges(waiting=1)
    wait_for(lambda: forwarded_to(puller).headers[SOURCE] is None, "no pull by a busy endpoint")


def test_the_pools_endpoints_render_in_turn_and_stand_in_for_each_other(fake, start):
    def answer(handler):
        if not handler.path.endswith("/render"):
            return answer_with_usage(handler)
        return handler.whole(503, "") if handler.server in busy else render(handler)

    def renders(pod):
        return [json.loads(seen.body) for seen in pod.seen if seen.path.endswith("/render")]

    pods, busy = [fake(answer=answer), fake(answer=answer)], []
    settings = {"endpointDiscovery": {}, "prefillOnly": True, "omitMMKwargs": True}
    settings |= {"messagesRenderMode": "native", "responsesRenderMode": "native"}
    producer = "token-producer", {"modelName": "m", "vllm": settings}
    front = start(pods, producer, "prefix-cache-scorer")

    def renders_for_four():
        body = json.dumps(json.loads(with_image("a")) | {"max_tokens": 900, "user": uuid4().hex})
        assert {front.send(body).status for _ in range(4)} == {200}
        assert 900 in {json.loads(seen.body)["max_tokens"] for pod in pods for seen in pod.seen}
        lean = {"max_tokens": 1, "mm_payload": "none", "return_mm_kwargs": False}
        return [renders(pod).count(json.loads(body) | lean) for pod in pods]

    assert renders_for_four() == [2, 2]
    busy.append(pods[0])
    assert renders_for_four()[1] == 4
