"""Three active replicas behind one Envoy, sharing their state through a real Valkey."""

import json
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest

from envoy_proxy import Envoy, EnvoyConfig
from fakes import hold
from gateway import CHAT, await_health, chat, health, metric
from processes import Mock, Picker, free_port, wait_for
from test_config import run

CONNECTED = "usher_shared_state_connected"
PEER_REQUESTS = "usher_shared_state_peer_requests"
KEY = "usher:default/default"


class Fleet:
    def __init__(self, own, servers, *flags, size=3):
        self.own = own
        self.flags = [f"--endpoints={','.join(s.address for s in servers)}", *flags]
        self.pickers = [self.start() for _ in range(size)]
        config = EnvoyConfig(self.pickers[0].port)
        for picker in self.pickers[1:]:
            config.add_picker(picker.port)
        served = {"header": {"key": "x-pod", "value": "%UPSTREAM_REMOTE_ADDRESS%"}}
        config.manager["route_config"]["response_headers_to_add"] = [served]
        self.envoy = own(Envoy(config))

    def start(self, port=0):
        picker = self.own(Picker(*self.flags, port=port))
        await_health(picker)
        return picker

    def ask(self, text):
        """The pod that answered, and its reply's usage."""
        connection = HTTPConnection(self.envoy.address, timeout=30)
        connection.request("POST", CHAT, chat(text, max_tokens=1))
        reply = connection.getresponse()
        body = reply.read()
        connection.close()
        assert reply.status == 200, body
        return reply.headers["x-pod"], json.loads(body)["usage"]

    def converse(self, name, count=16, turns=6):
        """Each conversation's pods, and the hit rate."""
        pods, cached, total = [set() for _ in range(count)], 0, 0
        for turn in range(turns):
            for number in random.Random(turn).sample(range(count), count):
                pod, usage = self.ask(document(f"{name}{number}") + "and then " * 100 * turn)
                pods[number].add(pod)
                cached += usage["prompt_tokens_details"]["cached_tokens"]
                total += usage["prompt_tokens"]
        return pods, cached / total

    def metrics(self, name, **labels):
        return [metric(picker.metrics_address, name, **labels) for picker in self.pickers]

    def await_all(self, name, value):
        wait_for(lambda: set(self.metrics(name)) == {value}, f"{name} of {value}", 15)


def document(name):
    return f"{name:<16}" * 500


@pytest.fixture
def mocks(own):
    return [own(Mock("--speed=100")) for _ in range(4)]


def test_three_replicas_place_as_one_does_and_a_restarted_one_is_warm(own, mocks, valkey):
    store = valkey()
    _, alone = Fleet(own, mocks, size=1).converse("alone")
    _, apart = Fleet(own, mocks).converse("apart")
    fleet = Fleet(own, mocks, f"--shared-state={store.url}")
    pods, shared = fleet.converse("shared")
    assert all(len(used) == 1 for used in pods) and len(set.union(*pods)) > 1
    assert shared > 0.98 * alone and apart < 0.8 * alone
    assert min(fleet.metrics("llm_d_epp_request_total")) > 20

    for picker in fleet.pickers:
        picker.popen.kill()
        picker.popen.wait()
    fleet.pickers = [fleet.start(picker.port) for picker in fleet.pickers]
    assert [{fleet.ask(document(f"shared{number}"))[0]} for number in range(16)] == pods


@pytest.mark.parametrize("fault", ["killed", "stalled", "full"])
def test_a_store_that_fails_under_load_fails_no_request(own, mocks, valkey, fault):
    store = valkey()
    fleet = Fleet(own, mocks, f"--shared-state={store.url}")
    home, _ = fleet.ask(document("kept"))
    is_done = threading.Event()

    def keep_asking(client):
        for turn in range(5000):
            if is_done.wait(0.02):
                return turn
            fleet.ask(f"{client} {turn} " * 100)

    with ThreadPoolExecutor(4) as pool:
        clients = pool.map(keep_asking, range(4))
        try:
            fleet.await_all(CONNECTED, 1)
            if fault == "full":
                store.call("CONFIG SET maxmemory 1")
            else:
                store.popen.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
            fleet.await_all(CONNECTED, 0)
            time.sleep(1.5)
            if fault == "killed":
                store = valkey(port=store.port)
            store.popen.send_signal(signal.SIGCONT)
            store.call("CONFIG SET maxmemory 0")
            fleet.await_all(CONNECTED, 1)
        finally:
            is_done.set()
        assert min(clients) > 10
    assert [picker.output().count("no shared state") for picker in fleet.pickers] == [1, 1, 1]

    # Its use announces the prefix again, for a replica that has only the new stream to read.
    assert fleet.ask(document("kept"))[0] == home
    assert Fleet(own, mocks, fleet.flags[1], size=1).ask(document("kept"))[0] == home


def test_a_peers_load_counts_while_it_lives_and_never_in_the_gauges(fake, gateway, valkey):
    servers, flag = [fake(answer=hold), fake(answer=hold)], f"--shared-state={valkey().url}"
    first, second = gateway(servers, flag), gateway(servers, flag)
    busy = first.open(chat()).headers["x-server"]
    second.await_metric(PEER_REQUESTS, 1)
    time.sleep(4)
    assert (second.metric(PEER_REQUESTS), second.metric("llm_d_epp_inflight_requests")) == (1, 0)
    assert second.open(chat()).headers["x-server"] != busy
    first.picker.popen.kill()
    second.await_metric(PEER_REQUESTS, 0)


@pytest.mark.parametrize("paused", ["store", "peer"])
def test_a_peers_open_requests_count_again_after_a_pause(fake, gateway, valkey, paused):
    servers, store = [fake(answer=hold)], valkey()
    first, second = (gateway(servers, f"--shared-state={store.url}") for _ in range(2))
    replies = [first.open(chat())]
    second.await_metric(PEER_REQUESTS, 1)
    process = store.popen if paused == "store" else first.picker.popen
    process.send_signal(signal.SIGSTOP)
    try:
        if paused == "store":
            replies.append(first.open(chat()))
        second.await_metric(PEER_REQUESTS, 0)
    finally:
        process.send_signal(signal.SIGCONT)
    second.await_metric(PEER_REQUESTS, len(replies))
    servers[0].release.set()
    second.await_metric(PEER_REQUESTS, 0)


def test_foreign_entries_are_skipped_and_the_stream_is_capped(own, mocks, valkey):
    store = valkey()
    for entry in ["b rubbish", "other field", r'b "\x08\x02"']:
        store.call("XADD", KEY, "*", entry)
    flags = [f"--shared-state={store.url}", "--shared-state-size=64KiB"]
    fleet = Fleet(own, mocks, *flags, size=1)
    skipped = "usher_shared_state_skipped_total"
    assert fleet.metrics(skipped, reason="malformed") == [2]
    assert fleet.metrics(skipped, reason="newer_version") == [1]
    for number in range(500):
        fleet.ask(f"question {number}")
    assert 100 < int(store.call("XLEN", KEY)[1:]) < 250


def test_tls_and_a_password_that_is_never_shown(own, fake, valkey, certificate, tmp_path):
    (cert, key), port = certificate("valkey"), free_port()
    tls = ["--tls-port", port, "--tls-cert-file", cert, "--tls-key-file", key]
    valkey(*tls, "--tls-auth-clients", "no", "--requirepass", "s3cret")
    (path := tmp_path / "password").write_text("s3cret\r\n", encoding="utf-8-sig")
    url, trust = f"--shared-state=rediss://127.0.0.1:{port}", f"--shared-state-ca-file={cert}"
    for flags, password, expected in [
        ([trust, f"--shared-state-password-file={path}"], "", "sharing state"),
        ([trust], "s3cret", "sharing state"),
        ([trust], "s3cret-not", "no shared state"),
        ([], "s3cret", "no shared state"),
    ]:
        env = {"USHER_SHARED_STATE_PASSWORD": password}
        picker = own(Picker(f"--endpoints={fake().address}", url, "-v=4", *flags, env=env))
        picker.expect(expected)
        await_health(picker)
        assert "s3cret" not in picker.output()
    refused = run("--endpoints=127.0.0.1:1", "--shared-state=http://:s3cret@127.0.0.1")
    assert "redis://HOST:PORT" in refused.stderr and "s3cret" not in refused.stderr


def test_the_chart_makes_all_replicas_active_once_they_have_caught_up(own, space, valkey):
    store = valkey()
    values = {"replicas": 3, "sharedState": {"url": store.url}, "metrics": {"auth": False}}
    items = {item["kind"]: item for item in space.render(**values)}
    assert items["PodDisruptionBudget"]["spec"]["maxUnavailable"] == 1
    assert items["Deployment"]["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    assert "leases" not in json.dumps(items)

    arguments = space.install_chart(**values)
    pickers = [own(Picker(*arguments, env=space.environment("llm-usher"))) for _ in range(2)]
    assert health(pickers[0]) == "NOT_SERVING"
    space.pool(8000)
    for picker in pickers:
        await_health(picker)
        picker.expect(f'"stream":"usher:{space.name}/llm"')
