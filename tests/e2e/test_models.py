"""A pool whose servers have different models."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from fakes import vllm
from gateway import chat, status
from processes import wait_for

PREAMBLE = "--config-text=apiVersion: llm-d.ai/v1\nkind: EndpointPickerConfig\n"
WAITING = "llm_d_epp_flow_control_queue_size"


def await_lists(usher, *expected):
    def lists():
        return sorted(endpoint["models"] or [] for endpoint in status(usher.picker)["endpoints"])

    wait_for(lambda: lists() == sorted(expected), f"the lists {expected}")


def reached(usher, model, count=30):
    return {usher.send(chat(model=model)).headers["x-server"] for _ in range(count)}


def listed(usher, path="/v1/models"):
    reply = usher.send(method="GET", path=path)
    return reply.status, json.loads(reply.body)


def test_each_model_is_answered_by_its_own_servers(fake, gateway):
    first, second = fake(models=["chat"]), fake(models=[{"id": "chat", "aliases": ["talk"]}])
    coder = fake(models=[{"id": "org/coder", "max_model_len": 8192}])
    # This one's list needs a key, but its metrics name the model.
    embedder = fake('vllm:num_requests_running{model_name="embed"} 0\n')
    usher = gateway([first, second, coder, embedder])
    await_lists(usher, ["chat"], ["chat", "talk"], ["org/coder"], ["embed"])
    assert reached(usher, "chat") == {first.address, second.address}
    assert reached(usher, "talk") == {second.address}
    assert reached(usher, "org/coder") == {coder.address}
    assert reached(usher, "embed") == {embedder.address}
    assert len(reached(usher, "unknown")) > 1
    rewritten = usher.send(chat(model="chat"), headers={"x-llm-d-model-name-rewrite": "embed"})
    assert rewritten.headers["x-server"] == embedder.address

    client = openai.OpenAI(base_url=f"http://{usher.envoy.address}/v1", api_key="none")
    assert [model.id for model in client.models.list()] == ["chat", "embed", "org/coder", "talk"]
    assert client.models.retrieve("org/coder").max_model_len == 8192
    assert not any(seen.path.startswith("/v1/models") for seen in coder.seen)

    second.models = ["org/coder"]
    await_lists(usher, ["chat"], ["org/coder"], ["org/coder"], ["embed"])
    assert reached(usher, "chat") == {first.address}


def test_the_list_is_read_over_the_scrapes_connection(fake, gateway):
    server = fake(models=["m"])
    await_lists(gateway([server]), ["m"])
    wait_for(lambda: server.scrapes >= 2, "a second scrape")
    assert len(server.connections) == 1


def test_a_model_that_is_down_gets_503_and_another_may_take_its_address(fake, gateway):
    talker, coder = fake(models=["chat"]), fake(models=["coder"])
    usher = gateway([talker, coder])
    await_lists(usher, ["chat"], ["coder"])
    coder.die()
    usher.await_metric("usher_endpoints_set_aside", 1, reason="unreachable")
    reply = usher.send(chat(model="coder"))
    assert (reply.status, json.loads(reply.body)["error"]["code"]) == (503, "no_endpoints")
    assert [card["id"] for card in listed(usher)[1]["data"]] == ["chat", "coder"]
    assert not talker.seen

    other = fake(models=["other"], port=coder.port)
    await_lists(usher, ["chat"], ["other"])
    assert reached(usher, "other", 3) == {other.address}


def test_under_flow_control_a_model_that_is_down_is_waited_for(fake, gateway):
    talker, coder = fake(models=["chat"]), fake(models=["coder"])
    usher = gateway([talker, coder], PREAMBLE + "featureGates: [flowControl]")
    await_lists(usher, ["chat"], ["coder"])
    coder.die()
    usher.await_metric("usher_endpoints_set_aside", 1, reason="unreachable")
    impatient = usher.send(chat(model="coder"), headers={"x-llm-d-inference-ttl": "50ms"})
    assert impatient.status == 503
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(usher.send, chat(model="coder"))
        usher.await_metric(WAITING, 1)
        assert reached(usher, "chat", 3) == {talker.address}
        fake(models=["coder"], port=coder.port)
        assert waiting.result().headers["x-server"] == coder.address


def test_an_unknown_model_can_be_refused_with_the_list(fake, gateway):
    servers = [fake(models=["chat"]), fake(models=["coder"])]
    usher = gateway(servers, "--reject-unknown-models")
    await_lists(usher, ["chat"], ["coder"])
    client = openai.OpenAI(base_url=f"http://{usher.envoy.address}/v1", api_key="none")
    with pytest.raises(openai.NotFoundError, match=r"`typo` does not exist.*`chat`, `coder`") as e:
        client.completions.create(model="typo", prompt="Hi")
    assert (e.value.code, e.value.param) == ("model_not_found", "model")
    assert listed(usher, "/v1/models/typo")[0] == 404
    assert not any(server.seen for server in servers)


def test_routing_by_model_can_be_turned_off(fake, gateway):
    usher = gateway([fake(models=["chat"]), fake(models=["coder"])], "--route-by-model=false")
    assert len(reached(usher, "chat")) == 2
    assert usher.send(method="GET", path="/v1/models").headers["x-server"]


def test_an_adapter_goes_to_the_server_that_lists_it(fake, gateway):
    servers = [fake(models=["m"]), fake(models=["m"]), fake(models=["m"])]
    usher = gateway(servers)
    servers[1].models = ["m", {"id": "sql", "parent": "m"}]
    await_lists(usher, ["m"], ["m"], ["m", "sql"])
    assert reached(usher, "sql") == {servers[1].address}
    assert len(reached(usher, "m")) == 3


def test_upstreams_plugins_read_another_path_and_answer_with_public_fields(fake, gateway):
    plugins = """plugins:
- {type: models-data-source, parameters: {path: /own/v1/models, interval: 50ms}}
- {type: models-data-extractor}
- {type: models-responder}
dataLayer:
  injectDefaults: false
  sources: [{pluginRef: models-data-source, extractors: [{pluginRef: models-data-extractor}]}]"""
    server = fake(vllm())
    usher = gateway([server], PREAMBLE + plugins)
    assert listed(usher)[0] == 503
    server.models = [{"id": "sql", "parent": "m", "root": "/secret", "created": 7, "owned_by": "o"}]
    await_lists(usher, ["sql"])
    card = {"id": "sql", "object": "model", "created": 7, "owned_by": "o"}
    assert listed(usher) == (200, {"object": "list", "data": [card]})
    assert (server.scrapes, set(server.lists_asked)) == (0, {"/own/v1/models"})
