"""A real Envoy on the listener, route and clusters that Istio generates for usher's chart."""

import json
from pathlib import Path

import pytest

from envoy_proxy import lb_endpoint
from fakes import USAGE
from gateway import chat

# From the config dump of a gateway under Istio 1.31, less its access log and tracing.
GENERATED = Path(__file__).parents[1] / "fixtures/istio.json"


def as_istio(servers):
    """Replaces the shipped config, and fills in what Istio would send over RDS and EDS."""

    def edit(config):
        generated = json.loads(GENERATED.read_text())
        listener, (pool, picker) = generated["listener"], generated["clusters"]
        listener["address"] = config.listener["address"]
        manager = listener["filter_chains"][0]["filters"][0]["typed_config"]
        del manager["rds"]
        manager["route_config"] = generated["route"]
        members = [lb_endpoint(server.address) for server in servers]
        for cluster, endpoints in [(pool, members), (picker, config.pickers)]:
            del cluster["eds_cluster_config"]
            cluster["type"] = "STATIC"
            cluster["load_assignment"] = {
                "cluster_name": cluster["name"],
                "endpoints": [{"lb_endpoints": endpoints}],
            }
        if "transport_socket" not in config.picker:
            del picker["transport_socket"]
        assert "|" in picker["name"], "this name becomes the :authority and the SNI"
        config.whole = {"static_resources": {"listeners": [listener], "clusters": [pool, picker]}}

    return edit


@pytest.mark.parametrize("secure", ["true", "false"])
def test_istio_is_served_and_conversations_stay_on_their_pods(fake, gateway, secure):
    servers = [fake() for _ in range(3)]
    front = gateway(servers, f"--secure-serving={secure}", edit=as_istio(servers))
    for conversation in range(4):
        texts = [f"conversation {conversation} " * 400 + "more " * turn for turn in range(5)]
        replies = [front.send(chat(text)) for text in texts]
        assert [reply.status for reply in replies] == [200] * 5
        assert len({reply.headers["x-server"] for reply in replies}) == 1
    front.await_metric("llm_d_epp_request_output_tokens_sum", 20 * USAGE["completion_tokens"])
    assert front.metric("usher_connection_errors_total") == 0


def test_grpc_streams_are_counted_when_asked_for(fake, gateway):
    servers = [fake()]
    front = gateway(servers, "--enable-grpc-stream-metrics", edit=as_istio(servers))
    assert front.send(chat()).status == 200
    front.await_metric("llm_d_epp_extproc_streams_total", 1)
    front.await_metric("llm_d_epp_extproc_streams_inflight", 0)
