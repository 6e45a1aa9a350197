"""No client names the host that a pod's sidecar calls."""

import pytest

from gateway import CHAT, chat

# Every header that llm-d's sidecar reads an address from, in pkg/common/routing.
FORGED = dict.fromkeys(
    [
        "X-Llm-D-Prefiller-Host-Port",
        "x-llm-d-encoder-hosts-ports",
        "x-llm-d-kv-cache-source-host-port",
        "x-prefiller-host-port",
        "x-encoder-hosts-ports",
        "x-kv-cache-source-host-port",
        "x-data-parallel-host-port",
    ],
    "192.0.2.1:22",
)


def rely_on_usher(config):
    """As other gateways do. The shipped config would strip the headers by itself."""
    del config.manager["early_header_mutation_extensions"]


@pytest.mark.parametrize("flags", [[], ["--feature-gates=flowControl"]])
@pytest.mark.parametrize("mode", ["FULL_DUPLEX_STREAMED", "BUFFERED", "NONE"])
def test_usher_removes_them_however_a_request_is_routed(fake, gateway, mode, flags):
    server = fake()
    usher = gateway([server], *flags, modes={"request_body_mode": mode}, edit=rely_on_usher)
    for method, path, body, more in [
        ("POST", CHAT, chat(), {}),
        ("POST", CHAT, b"", {}),
        ("POST", CHAT, iter([]), {}),
        ("POST", CHAT, b"\x1f\x8b", {"content-encoding": "gzip"}),
        ("POST", "/v1/rerank", chat(), {}),
        ("GET", "/v1/models", None, {}),
        ("GET", "/v1/realtime", None, {"upgrade": "websocket", "connection": "upgrade"}),
    ]:
        assert usher.send(body, path, {**FORGED, **more}, method).status == 200
        assert [name for name in FORGED if name in server.seen[-1].headers] == []


def test_the_shipped_envoy_config_removes_them_before_any_picker(fake, gateway):
    def let_clients_choose(config):
        del config.manager["http_filters"][0]
        mutations = config.manager["early_header_mutation_extensions"][0]["typed_config"]
        mutations["mutations"].remove({"remove": "x-gateway-destination-endpoint"})

    server = fake()
    usher = gateway([server], edit=let_clients_choose)
    usher.send(chat(), headers={**FORGED, "x-gateway-destination-endpoint": server.address})
    assert [name for name in FORGED if name in server.seen[-1].headers] == []
