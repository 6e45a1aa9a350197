"""What usher tells of each request: in its log, in metadata and in traces."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from fakes import hold, vllm
from gateway import chat, status
from processes import Picker, free_port, wait_for
from test_config import config, run
from test_flow_control import enqueue, gated, occupy

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
CALLER = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=1"}


def test_each_request_is_one_line_however_it_ends(fake, gateway, tmp_path):
    server, path = fake(), tmp_path / "decisions.jsonl"
    usher = gateway([server], "--config-text", gated(), f"--decision-log={path}")
    body, name = chat("secret words " * 200, model='a "b"\n'), "x-request-id"
    for request_id in ["first", "again"]:
        usher.send(body, headers={name: request_id, "x-gateway-model-name-rewrite": "t"})
    usher.send(b"{", headers={name: "broken"})
    occupy(usher, server)
    leaves, waits = enqueue(usher, "a", {name: "leaves"}), enqueue(usher, "b", {name: "waits"})
    leaves.close()
    usher.await_metric("llm_d_epp_flow_control_queue_size", 1)
    server.answer = lambda handler: handler.whole(503, "")
    server.release.set()
    waits.getresponse()
    usher.picker.stop()

    text = path.read_text()
    lines = {line["request_id"]: line for line in map(json.loads, text.splitlines())}
    assert len(lines) == 6 and "secret" not in text
    expected = {"model": 'a "b"\n', "target_model": "t", "endpoint": server.address, "status": 200}
    expected |= {"reason": "only_candidate", "matched_tokens": 651, "outcome": "completed"}
    expected |= {"usage": {"input": 11, "output": 5, "cached": None}, "wait_ms": 0}
    assert expected.items() <= lines["again"].items()
    outcomes = [lines[key]["outcome"] for key in ["broken", "leaves", "waits"]]
    assert outcomes == ["invalid_json", "abandoned", "failed"]
    assert lines["leaves"]["prompt_tokens"] == lines["waits"]["prompt_tokens"] > 0
    assert lines["first"]["matched_tokens"] == 0 < lines["waits"]["wait_ms"]

    refused = run("--endpoints=127.0.0.1:1", f"--decision-log={tmp_path}/no/such")
    assert "cannot open --decision-log" in refused.stderr


def test_a_tenant_that_is_known_by_its_key_is_shown_as_a_hash(fake, gateway):
    identity = ("agent-identity", {"additionalSessionHeaders": ["Authorization"]})
    usher = gateway([fake()], "--config-text", config(identity))
    for key in "aba":
        usher.send(chat(), headers={"authorization": f"Bearer secret-{key}"})
    a, b, again = (pick["fairness_id"] for pick in status(usher.picker)["picks"])
    assert a == again != b and "secret" not in a + b


def test_a_long_id_is_found_whole(fake, gateway):
    usher, request_id = gateway([fake()]), "x" * 200
    usher.send(chat(), headers={"x-request-id": request_id})
    assert len(status(usher.picker, f"?request_id={request_id}")["picks"]) == 1


def test_a_log_that_cannot_be_written_fails_no_request(fake, gateway):
    usher = gateway([fake()], "--decision-log=/dev/full")
    assert [usher.send(chat()).status for _ in range(3)] == [200] * 3
    usher.await_metric("usher_decision_log_dropped_total", 3)


def test_the_gateway_gets_every_score(fake, gateway):
    def show_scores(config):
        value = "%DYNAMIC_METADATA(envoy.lb:x-gateway-destination-endpoint-scores)%"
        shown = [{"header": {"key": "x-scores", "value": value}}]
        config.manager["route_config"]["response_headers_to_add"] = shown

    idle, busy = fake(), fake(vllm(waiting=50))
    usher = gateway([idle, busy], "--emit-endpoint-scores", edit=show_scores)
    usher.await_metric("llm_d_epp_ready_endpoints", 2)
    scores = json.loads(usher.send(chat()).headers["x-scores"])
    assert scores[idle.address] == 1 > scores[busy.address] > 0


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.services = [], set()

    def Export(self, request, _):
        for batch in request.resource_spans:
            self.services.add(attributes(batch.resource)["service.name"])
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def answer(self, handler):
        assert handler.path == "/v1/traces"
        self.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(handler.body), None)
        handler.whole(200, "", "application/x-protobuf")


def attributes(owner):
    return {pair.key: pair.value.ListFields()[0][1] for pair in owner.attributes}


@pytest.fixture(params=["grpc", "GRPC with mutual TLS", "HTTP/protobuf"])
def collector(request, fake, certificate):
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    settings = {"PROTOCOL": request.param.split()[0]}
    if request.param == "grpc":
        settings["ENDPOINT"] = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    elif request.param == "GRPC with mutual TLS":
        cert, key = certificate("collector")
        pair = (Path(key).read_bytes(), Path(cert).read_bytes())
        identity = grpc.ssl_server_credentials([pair], pair[1], require_client_auth=True)
        port = server.add_secure_port("127.0.0.1:0", identity)
        settings |= {"ENDPOINT": f"https://127.0.0.1:{port}", "CERTIFICATE": cert}
        settings |= {"CLIENT_CERTIFICATE": cert, "CLIENT_KEY": key}
    else:
        settings["ENDPOINT"] = f"http://{fake(answer=collector.answer).address}"
    collector.env = {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in settings.items()}
    server.start()
    yield collector
    server.stop(0)


def test_a_span_stands_between_the_callers_and_the_engines(fake, gateway, collector):
    server = fake()
    env = {**collector.env, "OTEL_SERVICE_NAME": "epp", "OTEL_TRACES_SAMPLER_ARG": "0"}
    usher = gateway([server], env=env)
    usher.send(chat(), headers=CALLER)
    usher.send(chat())
    usher.picker.stop()

    (span,) = collector.spans
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    sampled, unsampled = (seen.headers for seen in server.seen)
    assert sampled["traceparent"] == f"00-{TRACE}-{span.span_id.hex()}-01"
    assert (sampled["tracestate"], unsampled["traceparent"][-3:]) == ("vendor=1", "-00")
    expected = {"usher.endpoint": server.address, "gen_ai.usage.input_tokens": 11}
    assert expected.items() <= attributes(span).items() and collector.services == {"epp"}


@pytest.mark.parametrize("is_configured", [False, True])
def test_with_no_exporter_or_with_tracing_off_the_header_passes(fake, gateway, is_configured):
    server, env = fake(), {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1" * is_configured}
    usher = gateway([server], f"--tracing={not is_configured}", env=env)
    usher.send(chat(), headers=CALLER)
    assert server.seen[0].headers["traceparent"] == CALLER["traceparent"]


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("PROTOCOL", "http/json", "is not supported, and is ignored"),
        ("CERTIFICATE", "/no/such.pem", "nothing is traced.*/no/such.pem"),
        ("TRACES_ENDPOINT", "http://no such", "nothing is traced"),
    ],
)
def test_no_mistake_in_the_otel_variables_stops_usher(own, name, value, complaint):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": "127.0.0.1:1", f"OTEL_EXPORTER_OTLP_{name}": value}
    own(Picker("--endpoints=127.0.0.1:1", env=env)).expect(complaint)


@pytest.mark.parametrize("is_hung", [False, True])
def test_a_collector_that_is_away_holds_up_neither_requests_nor_the_exit(fake, gateway, is_hung):
    hung = fake(answer=hold)
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    if is_hung:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{hung.address}"}
        env["OTEL_EXPORTER_OTLP_PROTOCOL"] = "http/protobuf"
    usher = gateway([fake()], env={**env, "OTEL_BSP_SCHEDULE_DELAY": "10"})
    assert {usher.send(chat(), headers=CALLER).status for _ in range(50)} == {200}
    wait_for(lambda: hung.seen or "cannot export" in usher.picker.output(), "an export")
    usher.picker.stop()
    assert usher.picker.output().count("cannot export") <= 1
    assert usher.picker.popen.returncode == 0
