"""NGINX Gateway Fabric and agentgateway, imitated from their source."""

import json

import pytest

from ext_proc import DESTINATION, AgentgatewayStream, NginxStream, changes
from fakes import USAGE, vllm
from gateway import chat, metric, status
from processes import Picker, wait_for
from test_flow_control import WAITING, gated

IN_FLIGHT = "llm_d_epp_inflight_requests"


@pytest.fixture
def picker_for(own):
    def start(servers, *flags):
        return own(Picker(f"--endpoints={','.join(s.address for s in servers)}", *flags))

    return start


def await_metric(picker, name, value):
    wait_for(lambda: metric(picker.metrics_address, name) == value, f"{name} of {value}", 15)


def outcomes(picker):
    return {decision["outcome"] for decision in status(picker)["picks"]}


@pytest.mark.parametrize(
    "body_of",
    [
        lambda text: {"messages": [{"role": "user", "content": text}]},
        lambda text: {"system": text, "messages": []},
        lambda text: {"input": text},
        lambda text: {"prompt": text},
    ],
    ids=["chat", "messages", "responses", "completions"],
)
def test_nginx_gets_affinity_on_every_api_with_no_path(fake, picker_for, body_of):
    picker = picker_for([fake() for _ in range(4)])
    for conversation in range(4):
        destinations = set()
        for turn in range(5):
            text = f"conversation {conversation} " * 400 + "more " * turn
            body = json.dumps({"model": "m", **body_of(text)}).encode()
            destinations.add(NginxStream(picker, body, {"upgrade": "h2c"}).verdict())
            await_metric(picker, IN_FLIGHT, 0)
        assert len(destinations) == 1
    assert outcomes(picker) == {"unobserved"}


def test_nginx_gets_one_address_for_any_body_and_no_client_names_a_host(fake, picker_for):
    servers = [fake(), fake()]
    picker = picker_for(servers, "--fallback-endpoints=1")
    multipart = {"content-type": "multipart/form-data; boundary=x"}
    for body, headers in [(None, {}), (chat(), {}), (b"--x\r\n\xff\xfe\r\n--x--\r\n", multipart)]:
        assert NginxStream(picker, body, headers).verdict() in [s.address for s in servers]
    forged = {"x-llm-d-prefiller-host-port": "192.0.2.1:22"}
    assert [NginxStream(picker, body, forged).verdict() for body in (None, chat())] == [400, 400]


def test_nginx_requests_count_until_the_engine_says_that_they_ended(fake, picker_for):
    server = fake(vllm(running=2))
    picker = picker_for([server], "--config-text", gated(concurrency=2))
    assert [NginxStream(picker, chat()).verdict() for _ in range(2)] == [server.address] * 2
    leaving, waiting = NginxStream(picker, chat()), NginxStream(picker, chat())
    await_metric(picker, WAITING, 2)
    leaving.close()
    await_metric(picker, WAITING, 1)
    scrapes = server.scrapes
    wait_for(lambda: server.scrapes > scrapes + 6, "more scrapes")
    assert [metric(picker.metrics_address, name) for name in (WAITING, IN_FLIGHT)] == [1, 2]

    server.metrics = vllm(running=1)
    assert waiting.verdict() == server.address
    server.metrics = vllm()
    await_metric(picker, IN_FLIGHT, 0)


def test_an_unobserved_request_counts_no_longer_than_the_flag_says(fake, picker_for):
    picker = picker_for([fake(vllm(running=9))], "--plugin-state-staleness-threshold=300ms")
    NginxStream(picker, chat()).verdict()
    await_metric(picker, IN_FLIGHT, 0)


def test_agentgateway_is_served_over_tls(own, fake, picker_for):
    server, body = fake(), chat()
    picker = picker_for([server])
    stream = own(AgentgatewayStream(picker, body, {"x-llm-d-prefiller-host-port": "192.0.2.1:22"}))
    given, removed = changes(next(stream.answers).request_headers)
    assert (given[DESTINATION], removed) == (server.address, ["x-llm-d-prefiller-host-port"])
    assert next(stream.answers).request_body.response.body_mutation.streamed_response.body == body

    reply = json.dumps({"usage": USAGE}).encode()
    stream.reply(server.address, reply)
    _, echoed = stream.answers
    assert echoed.response_body.response.body_mutation.streamed_response.body == reply
    assert metric(picker.metrics_address, "llm_d_epp_request_input_tokens_sum") == 11


def test_agentgateways_half_close_is_its_client_leaving(own, picker_for):
    picker = picker_for([], "--feature-gates=flowControl")
    stream = own(AgentgatewayStream(picker, chat()))
    await_metric(picker, WAITING, 1)
    stream.half_close()
    assert list(stream.answers) == []
    await_metric(picker, WAITING, 0)
    assert outcomes(picker) == {"abandoned"}
