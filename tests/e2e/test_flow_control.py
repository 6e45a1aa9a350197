"""Flow control, as clients of a real Envoy see it."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fakes import answer_with_usage, hold, vllm
from gateway import CHAT, await_health, chat
from processes import wait_for
from test_config import config, swap_in

pytestmark = pytest.mark.usefixtures("each_thread_count")

WAITING = "llm_d_epp_flow_control_queue_size"
TENANT = "x-gateway-inference-fairness-id"


def gated(concurrency=1, **flow_control):
    return config(
        ("concurrency-detector", {"maxConcurrency": concurrency}),
        "round-robin-fairness-policy",
        featureGates=["flowControl"],
        flowControl={
            "saturationDetector": {"pluginRef": "concurrency-detector"},
            "defaultPriorityBand": {"fairnessPolicyRef": "round-robin-fairness-policy"},
            **flow_control,
        },
    )


def enqueue(usher, name, headers=None, path=CHAT, padding=""):
    """Returns the connection once its request waits."""
    before, connection = usher.metric(WAITING) or 0, usher.connect()
    connection.request("POST", path, chat(padding or "hi", user=name), headers or {})
    usher.await_metric(WAITING, before + 1)
    return connection


def occupy(usher, server):
    """Fills the server until its `release` is set."""
    server.answer = hold
    held = usher.open(chat(user="first"))
    server.answer = answer_with_usage
    return held


def order_seen(server):
    return " ".join(json.loads(seen.body)["user"] for seen in server.seen[1:])


def test_a_flood_does_not_starve_another_tenant(fake, gateway):
    server = fake()
    usher = gateway([server], "--config-text", gated())
    occupy(usher, server)
    waiting = [enqueue(usher, f"a{n}", {TENANT: "a"}) for n in range(12)]
    waiting += [enqueue(usher, f"b{n}", {TENANT: "b"}, "/v1/rerank") for n in range(2)]
    server.release.set()
    assert {connection.getresponse().status for connection in waiting} == {200}
    assert order_seen(server).startswith("a0 b0 a1 b1 a2 a3")


def test_high_priority_overtakes_low_and_a_first_pod_takes_what_waits(space, fake, gateway):
    server = fake()
    space.pool(server.port)
    space.attach("InferenceObjective", "high", priority=10)
    space.attach("InferenceObjective", "low", priority=-1)
    arguments = space.install_chart(metrics={"auth": False}, config=gated())
    usher = gateway(None, *arguments, env=space.environment("llm-usher"))
    await_health(usher.picker)

    names = ["low", "usual", "low", "high"]
    waiting = [enqueue(usher, name, {"x-gateway-inference-objective": name}) for name in names]
    assert usher.metric(WAITING, model_name="m", inference_pool="llm", priority=-1) == 2
    assert usher.metric("inference_extension_flow_control_pool_saturation", stage="effective") == 1
    space.pod("a", "127.0.0.1")
    assert {connection.getresponse().status for connection in waiting} == {200}
    assert [json.loads(seen.body)["user"] for seen in server.seen] == [
        "high",
        "usual",
        "low",
        "low",
    ]
    assert usher.metric("llm_d_epp_flow_control_requests_total", outcome="Dispatched") == 4


def test_holdback_keeps_room_for_the_priorities_that_objectives_name(space, fake, gateway):
    server = fake(answer=hold)
    space.pool(server.port)
    space.pod("a", "127.0.0.1")
    space.attach("InferenceObjective", "high", priority=10)
    text = config(
        ("priority-holdback-policy", {"minCeiling": 0.5}),
        (
            "max-saturation-detector",
            {"detectors": ["concurrency-detector", "utilization-detector"]},
        ),
        ("concurrency-detector", {"maxConcurrency": 2}),
        ("utilization-detector", {"queueDepthThreshold": 100}),
        featureGates=["flowControl"],
        flowControl={
            "saturationDetector": {"pluginRef": "max-saturation-detector"},
            "usageLimitPolicyPluginRef": "priority-holdback-policy",
        },
    )
    arguments = space.install_chart(metrics={"auth": False}, config=text)
    usher = gateway(None, *arguments, env=space.environment("llm-usher"))
    await_health(usher.picker)

    usher.open(chat(user="first"))
    waiting = enqueue(usher, "usual")
    parts = "llm_d_epp_flow_control_detector_saturation"
    assert usher.metric(parts, detector="concurrency-detector", stage="decode") == 0.5
    assert usher.metric(parts, detector="utilization-detector", stage="decode") < 0.1
    usher.open(chat(user="high"), headers={"x-gateway-inference-objective": "high"})
    server.release.set()
    assert waiting.getresponse().status == 200
    assert order_seen(server) == "high usual"


def test_the_queue_outlasts_a_reload_but_not_its_client(fake, gateway, tmp_path):
    server = fake()
    usher = gateway([server], "--config-file", swap_in(tmp_path, gated()))
    occupy(usher, server)
    leaves, stays = enqueue(usher, "leaves"), enqueue(usher, "stays")
    leaves.close()
    usher.await_metric(WAITING, 1)
    swap_in(tmp_path, gated(2))
    assert stays.getresponse().status == 200
    assert order_seen(server) == "stays"


def test_a_full_queue_and_a_long_wait_are_refused(fake, gateway):
    server = fake()
    usher = gateway([server], "--config-text", gated(maxRequests=1, defaultRequestTTL="2s"))
    occupy(usher, server)
    late = enqueue(usher, "late")
    for reply, reason in [(usher.send(chat()), "saturated"), (late.getresponse(), "ttl-expired")]:
        assert (reply.status, reply.headers["retry-after"]) == (429, "1")
        assert reply.headers["x-llm-d-request-dropped-reason"] == f"rejected-{reason}"


def test_queued_bodies_are_read_and_fill_the_buffer_limit(fake, gateway):
    server = fake()
    limits = ["--max-buffered-bytes=12MiB", "--max-request-body=4MiB"]
    usher = gateway([server], "--config-text", gated(), *limits)
    held, padding = occupy(usher, server), "x" * 2_000_000
    waiting = [enqueue(usher, "big", path=path, padding=padding) for path in [CHAT, "/other"] * 2]
    assert usher.metric("llm_d_epp_flow_control_queue_bytes") > 8e6
    assert usher.send(chat(padding)).status == 429
    server.release.set()
    assert held.read().endswith(b"[DONE]\n\n")
    assert {connection.getresponse().status for connection in waiting} == {200}
    assert all(padding.encode() in seen.body for seen in server.seen[1:])


def test_a_scrape_opens_the_gate_and_so_does_the_lack_of_one(fake, gateway):
    server = fake(vllm(waiting=9))
    usher = gateway([server], "--config-text", config(featureGates=["flowControl"]))
    for change in [vllm(), lambda handler: handler.whole(500, "")]:
        server.metrics = vllm(waiting=9)
        saturation = "llm_d_epp_flow_control_pool_saturation"
        wait_for(lambda: usher.metric(saturation, stage="effective") > 1, "saturation")  # noqa: B023
        waiting = enqueue(usher, "waits")
        server.metrics = change
        assert waiting.getresponse().status == 200


def test_concurrent_clients_never_exceed_the_limit(fake, gateway):
    running, most = [], []

    def answer(handler):
        running.append(handler)
        most.append(len(running))
        time.sleep(0.005)
        running.remove(handler)
        answer_with_usage(handler)

    usher = gateway([fake(answer=answer)], "--config-text", gated(3))
    with ThreadPoolExecutor(30) as clients:
        statuses = set(clients.map(lambda _: usher.send(chat()).status, range(200)))
    assert (statuses, max(most)) == ({200}, 3)


def test_a_picker_that_stops_refuses_what_still_waits(fake, gateway):
    server = fake()
    usher = gateway([server], "--config-text", gated(), "--drain-timeout=0s")
    occupy(usher, server)
    waiting = enqueue(usher, "waits")
    usher.picker.popen.terminate()
    reply = waiting.getresponse()
    assert reply.headers["x-llm-d-request-dropped-reason"] == "rejected-shutting-down"
    server.release.set()
    assert (reply.status, usher.picker.popen.wait(10)) == (503, 0)


def test_a_client_may_shorten_its_wait_and_is_told_how_long_it_was(fake, gateway):
    server = fake()
    usher = gateway([server], "--config-text", gated())
    assert occupy(usher, server).headers["x-llm-d-flow-queue-duration-ms"] == "0"
    patient = enqueue(usher, "patient", {"x-llm-d-inference-ttl": "not a time"})
    expired = usher.send(chat(), headers={"x-llm-d-inference-ttl": "300ms"})
    assert expired.headers["x-llm-d-request-dropped-reason"] == "rejected-ttl-expired"
    server.release.set()
    assert int(patient.getresponse().headers["x-llm-d-flow-queue-duration-ms"]) >= 300
    assert "x-llm-d-inference-ttl" not in server.seen[-1].headers


def test_feature_gates_on_the_command_line_override_the_config(fake, gateway):
    server = fake()
    usher = gateway(
        [server], "--config-text", gated(), "--feature-gates=dataLayer,flowControl=false"
    )
    occupy(usher, server)
    reply = usher.send(chat())
    assert (reply.status, reply.headers["x-llm-d-flow-queue-duration-ms"]) == (200, None)
    usher.picker.expect("dataLayer in --feature-gates has no effect")


def test_thunder_agent_keeps_a_session_out_until_anothers_lease_ends(fake, gateway):
    server = fake()
    text = config(
        "agent-identity",
        ("thunder-agent", {"utilThreshold": 1e-9, "idleLeaseSeconds": 1}),
        featureGates=["flowControl"],
        flowControl={
            "saturationDetector": {"pluginRef": "thunder-agent"},
            "defaultPriorityBand": {"fairnessPolicyRef": "thunder-agent"},
        },
    )
    usher = gateway([server], "--config-text", text)
    server.answer = hold
    first = usher.open(chat(user="first"), headers={"session-id": "a"})
    server.answer = answer_with_usage
    waiting = enqueue(usher, "new", {"session-id": "b"})
    assert usher.send(chat(user="admitted"), headers={"session-id": "a"}).status == 200
    assert usher.send(chat(user="unnamed")).status == 200
    assert usher.metric(WAITING) == 1

    server.release.set()
    first.read()
    assert waiting.getresponse().status == 200
    assert order_seen(server) == "admitted unnamed new"
    family = "llm_d_epp_thunder_agent_"
    assert usher.metric(family + "sessions", state="paused") == 1
    assert usher.metric(family + "delayed_dispatches_total", **{"class": "new"}) == 1
    usher.await_metric(family + "sessions", 1, state="idle")
    assert usher.metric(family + "endpoint_working_set_tokens") > 0
