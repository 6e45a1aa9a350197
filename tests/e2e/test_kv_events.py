"""The exact index, fed by libzmq publishers and by `usher mock`."""

import contextlib
import json
import socket
import threading
import time

import msgpack
import pytest
import zmq

from gateway import chat
from processes import Mock, free_port
from test_config import config

PRECISE = "precise-prefix-cache-producer"
BLOCKS, CONNECTED = "usher_kv_index_blocks", "usher_kv_events_connected"
BREAKS = "usher_kv_events_breaks_total"
SECRET = 918273645


class Publisher:
    """Publishes and replays as vLLM does."""

    def __init__(self, events, replay=None, topic="kv@pod@m", connects=False, snapshots=None):
        self.context, self.topic, self.kept = zmq.Context(), topic.encode(), []
        # An XPUB socket tells when a subscription is in place.
        self.live = self.context.socket(zmq.XPUB)
        self.live.rcvtimeo = 15_000
        (self.live.connect if connects else self.live.bind)(f"tcp://{events}")
        self.is_done = threading.Event()
        self.thread = threading.Thread(target=self.answer, args=[replay or snapshots])
        self.thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.is_done.set()
        self.thread.join()
        self.context.destroy(linger=0)

    def answer(self, address):
        if not address:
            return
        with self.context.socket(zmq.ROUTER) as router:
            router.bind(f"tcp://{address}")
            while not self.is_done.is_set():
                if router.poll(20):
                    client, _, first = router.recv_multipart()
                    for frames in self.snapshot() if first == b"snapshot" else self.replay(first):
                        router.send_multipart([client, b"", *frames])

    def replay(self, first):
        return [*(frames for frames in self.kept if frames[0] >= first), [b"\xff" * 8, b""]]

    def snapshot(self):
        batches = [batch for _, batch in self.kept]
        return [[(len(batches) - 1).to_bytes(8, "big", signed=True), bytes(16), *batches]]

    def await_subscriber(self):
        while self.live.recv() != b"\x01kv@":
            pass

    def store(self, block, is_lost=False, rank=0, medium=None):
        """Stores that block of the one prompt, of 16 tokens each."""
        tokens = list(range(SECRET + 16 * block, SECRET + 16 * block + 16))
        event = ["BlockStored", [block + 1], block or None, tokens, 16, None, medium]
        frames = [len(self.kept).to_bytes(8, "big"), msgpack.packb([time.time(), [event], rank])]
        self.kept.append(frames)
        if not is_lost:
            self.live.send_multipart([self.topic, *frames])


def render(handler):
    tokens = {"token_ids": list(range(SECRET, SECRET + 200))}
    handler.whole(200, json.dumps(tokens), "application/json")


def exact(tokenizer, events, timeout="5s", kind=PRECISE):
    vllm = {"url": f"http://{tokenizer.address}", "timeout": timeout}
    tokens = ("token-producer", {"modelName": "base", "vllm": vllm})
    return config(tokens, (kind, {"kvEventsConfig": events}))


@pytest.fixture
def pods(fake):
    return [fake(host="127.0.0.2"), fake(host="127.0.0.3")]


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        (PRECISE, []),
        ("precise-prefix-cache-scorer", []),
        ("precise-prefix-cache-scorer", ["--policy=usher"]),
    ],
)
def test_a_late_subscriber_and_a_gap_are_filled_by_replay(own, fake, gateway, pods, kind, flags):
    live, replay, tokenizer = free_port(), free_port(), fake(answer=render)
    publisher = own(Publisher(f"127.0.0.3:{live}", f"127.0.0.3:{replay}"))
    publisher.store(0)
    events = {"podDiscoveryConfig": {"socketPort": live, "replaySocketPort": replay}}
    usher = gateway(pods, "--config-text", exact(tokenizer, events, kind=kind), "-v=4", *flags)
    publisher.await_subscriber()
    usher.await_metric(BLOCKS, 1)
    for block in range(1, 10):
        publisher.store(block, is_lost=block in (3, 4))
    usher.await_metric(BLOCKS, 10)
    assert usher.metric(BREAKS) == usher.metric(BREAKS, cause="replayed") == 1
    assert usher.metric("usher_kv_index_partial") == 0
    assert usher.destinations() == {pods[1].address}
    assert tokenizer.seen[0].path == "/v1/chat/completions/render"
    assert json.loads(tokenizer.seen[0].body)["model"] == "base"
    assert json.loads(pods[1].seen[0].body)["model"] == "m"
    pod = f"default/{pods[1].address}"
    assert (
        usher.metric("llm_d_epp_kv_cache_events_messages_received_total", pod_identifier=pod) == 7
    )
    assert usher.metric("llm_d_epp_kv_cache_events_zmq_errors_total", operation="connect") > 0
    assert usher.metric("llm_d_epp_kv_cache_index_max_pod_hit_count_total") == 100
    assert str(SECRET)[:7] not in usher.picker.output()


def test_a_snapshot_fills_a_gap_and_one_that_fails_leaves_the_live_events(own, fake, gateway, pods):
    live, snapshots = free_port(), free_port()
    served = own(Publisher(f"127.0.0.2:{live}", snapshots=f"127.0.0.2:{snapshots}"))
    unserved = own(Publisher(f"127.0.0.3:{live}"))
    served.store(0)
    events = {"podDiscoveryConfig": {"socketPort": live, "snapshotSocketPort": snapshots}}
    usher = gateway(pods, "--config-text", exact(fake(answer=render), events))
    served.await_subscriber()
    unserved.await_subscriber()
    usher.await_metric(BLOCKS, 1)
    for block in range(1, 12):
        served.store(block, is_lost=block == 3)
    unserved.store(0)
    usher.await_metric(BLOCKS, 13)
    assert (usher.metric(BREAKS), usher.metric("usher_kv_index_partial")) == (0, 0)
    assert usher.metric("llm_d_epp_kv_cache_events_zmq_errors_total", operation="snapshot") == 1


@pytest.mark.parametrize("replays", [True, False])
def test_a_restart_is_noticed_and_meanwhile_the_approximate_index_serves(
    own, fake, gateway, pods, replays
):
    live, replay = free_port(), free_port() if replays else 0
    addresses = f"127.0.0.3:{live}", replay and f"127.0.0.3:{replay}"
    events = {"podDiscoveryConfig": {"socketPort": live, "replaySocketPort": replay}}
    usher = gateway(pods, "--config-text", exact(fake(answer=render), events))
    with Publisher(*addresses) as publisher:
        publisher.await_subscriber()
        for block in range(5):
            publisher.store(block)
        usher.await_metric(BLOCKS, 5)
        body = chat()
        assert usher.send(body).headers["x-server"] == pods[1].address
    usher.await_metric(CONNECTED, 0)
    assert {usher.send(body).headers["x-server"] for _ in range(10)} == {pods[1].address}

    publisher = own(Publisher(*addresses))
    publisher.await_subscriber()
    usher.await_metric(CONNECTED, 1)
    assert usher.metric(BLOCKS) == 0
    publisher.store(0)
    usher.await_metric(BLOCKS, 1)
    assert usher.metric(BREAKS, cause="restarted") == 1
    assert usher.picker.output().count("KV events start again") == 1


@pytest.mark.parametrize("by_topic", [False, True])
def test_endpoints_on_one_host_each_get_their_own_engines_blocks(own, fake, gateway, by_topic):
    pods = sorted((fake(), fake()), key=lambda pod: int(pod.address.split(":")[1]))
    live = two_free_ports()
    events = {"podDiscoveryConfig": {"socketPort": live}}
    usher = gateway(pods, "--config-text", exact(fake(answer=render), events))
    senders = pods[::-1] if by_topic else pods
    for offset, pod in enumerate(senders):
        topic = f"kv@{pod.address if by_topic else 'host'}@m"
        publisher = own(Publisher(f"127.0.0.1:{live + offset}", topic=topic))
        publisher.await_subscriber()
        for block in range(3 + offset):
            publisher.store(block)
    for offset, pod in enumerate(senders):
        usher.await_metric(BLOCKS, 3 + offset, endpoint_name=pod.address)
    assert usher.metric(CONNECTED) == 2


def two_free_ports():
    """The first of two in a row."""
    while True:
        port = free_port()
        with socket.socket() as neighbour, contextlib.suppress(OSError):
            neighbour.bind(("127.0.0.1", port + 1))
            return port


def test_publishers_that_call_are_known_by_their_topics(own, fake, gateway, pods):
    address = f"127.0.0.1:{free_port()}"
    events = {"discoverPods": False, "zmqEndpoint": f"tcp://{address}"}
    usher = gateway(pods, "--config-text", exact(fake(answer=render), events))
    names = [pods[0].address, pods[0].address, "127.0.0.3", "stranger"]
    publishers = [own(Publisher(address, topic=f"kv@{name}@m", connects=True)) for name in names]
    for publisher, rank, blocks in zip(publishers, [0, 1, 0, 0], [2, 4, 1, 9], strict=True):
        publisher.await_subscriber()
        for block in range(blocks):
            publisher.store(block, rank=rank)
    usher.await_metric(BLOCKS, 5)
    usher.picker.expect("name no endpoint")
    assert usher.destinations() == {pods[0].address}

    publishers[1].store(4, is_lost=True, rank=1)
    publishers[1].store(5, rank=1)
    usher.await_metric(BLOCKS, 2, endpoint_name=pods[0].address)
    publishers[0].store(2)
    usher.await_metric(BLOCKS, 3, endpoint_name=pods[0].address)
    assert usher.metric("usher_kv_index_partial") == usher.metric(BREAKS, cause="lost") == 1

    host, port = address.split(":")
    with socket.create_connection((host, int(port)), timeout=10) as huge:
        greeting = b"\xff" + bytes(8) + b"\x7f\x03\0NULL".ljust(55, b"\0")
        huge.sendall(greeting + b"\x04\x06\x05READY" + b"\x02" + (1 << 40).to_bytes(8, "big"))
        while huge.recv(1024):
            pass
    assert usher.send(chat()).status == 200


def test_only_the_first_request_waits_for_a_hung_tokenizer(fake, gateway, pods):
    tokenizer = fake(answer=lambda handler: handler.server.release.wait(60))
    usher = gateway(pods, "--config-text", exact(tokenizer, {}, timeout="1s"))
    body = chat()
    assert len({usher.send(body).headers["x-server"] for _ in range(30)}) == 1
    assert usher.metric("usher_tokenizer_up") == 0 and len(tokenizer.seen) < 10

    tokenizer.answer = render
    usher.picker.until(lambda: usher.send(body) and usher.metric("usher_tokenizer_up"), "recovery")
    assert usher.picker.output().count("no tokenizer") == 1


def test_the_mocks_events_predict_each_hit_through_evictions(own, gateway):
    live, replay = free_port(), free_port()
    flags = [f"--kv-events-port={live}", f"--kv-replay-port={replay}", "--kv-tokens=4096"]
    mocks = [own(Mock(f"--bind-address=127.0.0.{n}", "--speed=100", *flags)) for n in (2, 3)]
    events = {"podDiscoveryConfig": {"socketPort": live, "replaySocketPort": replay}}
    usher = gateway(mocks, "--config-text", exact(mocks[0], events))
    usher.await_metric(CONNECTED, 2)
    reported = 0
    for turn in range(80):
        prompt = f"{turn * turn % 23:<10}" * 400 + f"question {turn}"
        body = json.dumps({"prompt": prompt, "max_tokens": 1, "cache_salt": "s" * (turn % 2)})
        usage = json.loads(usher.send(body, "/v1/completions").body)["usage"]
        reported += usage["prompt_tokens_details"]["cached_tokens"]
        assert usher.metric("llm_d_epp_kv_cache_index_lookup_hits_total") * 16 == reported
    assert reported > 5000 and usher.metric("llm_d_epp_kv_cache_index_evictions_total") > 500


def test_each_api_is_rendered_with_its_clients_key_and_a_bad_key_is_no_outage(fake, gateway, pods):
    def render_for_a_key(handler):
        if handler.headers["authorization"] != "Bearer good":
            return handler.whole(401, "")
        return handler.whole(404, "") if "responses" in handler.path else render(handler)

    tokenizer = fake(answer=render_for_a_key)
    usher = gateway(pods, "--config-text", exact(tokenizer, {}))
    paths = ["/v1/responses", "/v1/messages", "/v1/chat/completions"]
    for key in ("bad", "good"):
        for path in paths:
            assert usher.send(chat(), path, {"authorization": f"Bearer {key}"}).status == 200
            assert usher.metric("usher_tokenizer_up") == 1
    assert [seen.path for seen in tokenizer.seen] == [f"{path}/render" for path in paths] * 2
    renders = "llm_d_epp_token_producer_render"
    assert usher.metric(f"{renders}_duration_seconds_count", result="success") == 2
    assert usher.metric(f"{renders}_failures_total", reason="status") == 4
    assert "Bearer" not in usher.picker.output()


def test_the_tokenizer_can_use_mutual_tls(fake, gateway, pods, mutual_tls):
    tls, paths = mutual_tls
    tokenizer = fake(answer=render, tls=tls)
    vllm = {"url": f"https://{tokenizer.address}", **paths}
    text = config(("token-producer", {"modelName": "base", "vllm": vllm}))
    assert gateway(pods, "--config-text", text).send(chat()).status == 200
    assert len(tokenizer.seen) == 1
