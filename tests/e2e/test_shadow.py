"""usher watching another picker's traffic, through the shipped Envoy config."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.request import Request

import pytest
import yaml

from envoy_proxy import DESTINATION, SHIPPED, Envoy, ShadowConfig
from fakes import hold
from gateway import CHAT, chat, metric, status
from processes import Picker, direct, fetch, wait_for
from test_config import config, run
from test_sidecar_headers import FORGED

REQUESTS = "usher_shadow_requests_total"


@pytest.fixture
def watch(own, fake):
    """The picker in use sends each request to the server that the test names."""

    def start(is_first_filter=False, closes_late=True, known=2, by_sidecar=False):
        servers = [fake(), fake()]
        addresses = [server.address for server in servers]
        plugins = ["header-based-testing-filter"]
        if by_sidecar:
            plugins.append(("data-parallel-profile-handler", {"primaryPort": servers[0].port}))
        picker = own(Picker("--endpoints", ",".join(addresses), "--config-text", config(*plugins)))
        shadow = own(Picker("--endpoints", ",".join(addresses[:known]), "--shadow"))
        gateway = ShadowConfig(picker.port, shadow.port)
        (chain,) = gateway.whole["static_resources"]["listeners"][0]["filter_chains"]
        filters = chain["filters"][0]["typed_config"]["http_filters"]
        if closes_late:
            del filters[1]["typed_config"]["deferred_close_timeout"]
        if is_first_filter:
            filters[:2] = filters[1::-1]
        address = own(Envoy(gateway)).address

        def send(server, body):
            headers = {"test-epp-endpoint-selection": server.address}
            reply = direct.open(Request(f"http://{address}{CHAT}", body, headers), timeout=30)
            assert reply.headers["x-server"] == (servers[0] if by_sidecar else server).address
            return own(reply)

        return servers, shadow, send

    return start


def await_count(shadow, count):
    # By default, Envoy closes the stream only after 5 s.
    wait_for(lambda: metric(shadow.metrics_address, REQUESTS) == count, "its count", 3)


@pytest.mark.parametrize("is_first_filter", [False, True])
def test_it_learns_from_who_served_and_estimates_its_gain(watch, is_first_filter):
    (a, b), shadow, send = watch(is_first_filter)
    body = chat("document " * 2000)
    for count, server in enumerate([b, b, a], 1):
        assert json.load(send(server, body))["model"] == "m"
        await_count(shadow, count)
    assert [seen.body for seen in a.seen + b.seen] == [body] * 3

    def figure(name, **labels):
        return metric(shadow.metrics_address, name, model_name="m", **labels)

    assert (figure(REQUESTS, choice="other"), figure(REQUESTS, choice="unknown")) == (1, 0)
    assert figure("usher_shadow_estimated_gained_tokens_total") == 4501
    page = fetch(f"http://{shadow.metrics_address}/metrics").splitlines()
    assert all(line.startswith(("#", "usher_")) for line in page)
    seen = status(shadow)
    assert seen["shadow"]["estimated_gain_tokens"] == 4501
    assert (seen["picks"][0]["endpoint"], seen["picks"][0]["served_by"]) == (b.address, a.address)


def test_it_counts_load_where_it_is_until_the_reply_ends(watch):
    (a, _), shadow, send = watch()
    a.answer = hold
    reply = send(a, chat())

    def in_flight():
        return {e["name"]: e["in_flight"] for e in status(shadow)["endpoints"]}[a.address]

    wait_for(in_flight, "its load")
    assert not metric(shadow.metrics_address, REQUESTS)
    a.release.set()
    reply.read()
    await_count(shadow, 1)
    assert in_flight() == 0


def test_a_client_that_leaves_soon_stops_counting(watch):
    (a, _), shadow, send = watch(closes_late=False)
    a.answer = hold
    send(a, chat()).close()
    await_count(shadow, 1)
    assert status(shadow)["picks"][0]["outcome"] == "abandoned"


def test_behind_a_sidecar_it_counts_on_the_rank(watch):
    (_, b), shadow, send = watch(by_sidecar=True)
    send(b, chat()).read()
    await_count(shadow, 1)
    assert [e["name"] for e in status(shadow)["endpoints"] if e["picks"]] == [b.address]


def test_a_request_that_is_served_outside_its_pool_has_a_record(watch):
    (_, b), shadow, send = watch(known=1)
    send(b, chat()).read()
    await_count(shadow, 1)
    (pick,) = status(shadow)["picks"]
    assert (pick["outcome"], pick["served_by"]) == ("outside_pool", b.address)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_shadow_that_dies_or_hangs_fails_no_request(watch, fault):
    (a, b), shadow, send = watch()
    b.answer = hold
    held = send(b, chat())

    def ask(number):
        if number == 40:
            shadow.popen.send_signal(fault)
        time.sleep(0.01)
        return send(a, chat("word " * 60_000)).read()

    try:
        with ThreadPoolExecutor(8) as clients:
            assert all(b"usage" in reply for reply in clients.map(ask, range(160)))
    finally:
        shadow.popen.kill()
    b.release.set()
    assert held.read().endswith(b"[DONE]\n\n")


def test_it_refuses_to_stand_in_line_or_to_share(fake, gateway):
    usher = gateway([fake()], "--shadow")
    assert usher.send(chat()).status == 500
    usher.picker.expect("needs observability_mode")
    for flag in ["--ha-enable-leader-election", "--shared-state=redis://127.0.0.1:1"]:
        assert "must change nothing" in run("--endpoints=127.0.0.1:1", "--shadow", flag).stderr


def test_no_client_names_a_host_even_if_the_picker_lets_it(own, fake):
    server = fake()
    gateway = ShadowConfig(0, own(Picker(f"--endpoints={server.address}", "--shadow")).port)
    resources = gateway.whole["static_resources"]
    manager = resources["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]
    del manager["http_filters"][0], resources["clusters"][1]

    def send():
        headers = {**dict.fromkeys(FORGED, server.address), DESTINATION: server.address}
        with Envoy(gateway) as envoy:
            direct.open(Request(f"http://{envoy.address}{CHAT}", chat(), headers), timeout=30)

    with pytest.raises(HTTPError, match="503"):
        send()
    mutations = manager["early_header_mutation_extensions"][0]["typed_config"]["mutations"]
    mutations.remove({"remove": DESTINATION})
    send()
    (seen,) = server.seen
    assert [name for name in FORGED if name in seen.headers] == []


@pytest.mark.parametrize("path", sorted(SHIPPED.parent.glob("envoy*.yaml")), ids=lambda p: p.name)
def test_no_shipped_config_takes_a_burst_to_a_picker_for_a_flood(path):
    _, *pickers = yaml.safe_load(path.read_text())["static_resources"]["clusters"]
    assert pickers
    for picker in pickers:
        (options,) = picker["typed_extension_protocol_options"].values()
        http2 = options["explicit_http_config"]["http2_protocol_options"]
        assert http2["max_outbound_frames"] == http2["max_outbound_control_frames"] == 1_000_000
