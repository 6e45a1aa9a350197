"""The ext_proc protocol, against what a real Envoy does."""

import json
import socket
import threading

import pytest

from fakes import TOKEN, USAGE, hold, vllm
from gateway import CHAT, chat

pytestmark = pytest.mark.usefixtures("each_thread_count")

REWRITE = {"x-gateway-model-name-rewrite": "a-longer-name"}
TOOLS = (
    b'{"tools": [{"function": {"parameters": {"properties": '
    b'{"zone": {}, "amount": {}, "method": {}, "model": "m"}}}}],\n'
    b' "model" : "m", "seed": 18446744073709551615, "reasoning_effort": "xhigh",'
    b' "messages": [{"role": "critic", "content": [{"type": "hologram", "x": "<\\u00e9>"}]}]}'
)


@pytest.mark.parametrize("request_mode", ["FULL_DUPLEX_STREAMED", "BUFFERED"])
@pytest.mark.parametrize("response_mode", ["FULL_DUPLEX_STREAMED", "STREAMED", "BUFFERED"])
def test_r25_r26_exact_bytes_and_a_rewrite_in_each_mode(fake, gateway, request_mode, response_mode):
    server = fake()
    modes = {"request_body_mode": request_mode, "response_body_mode": response_mode}
    usher = gateway([server], modes=modes)
    for headers in ({}, REWRITE):
        assert json.loads(usher.send(TOOLS, headers=headers).body) == {"model": "m", "usage": USAGE}
    plain, rewritten = server.seen
    assert plain.body == TOOLS
    assert rewritten.body == TOOLS.replace(b'"model" : "m"', b'"model" : "a-longer-name"')
    assert "x-gateway-model-name-rewrite" not in rewritten.headers
    usher.await_metric("inference_model_input_tokens_sum", 11, target_model_name="a-longer-name")


def test_without_bodies_requests_are_routed_and_counted_to_the_end(fake, gateway):
    server = fake(answer=hold)
    usher = gateway([server], modes={"response_body_mode": "NONE"})
    reply = usher.open(chat())
    assert reply.readline() == TOKEN[:-1]
    assert usher.metric("inference_model_running_requests") == 1
    server.release.set()
    assert reply.read().endswith(b"[DONE]\n\n")
    usher.await_metric("inference_model_running_requests", 0)

    usher = gateway([server], modes={"request_body_mode": "NONE", "response_body_mode": "NONE"})
    assert (usher.send(TOOLS).status, server.seen[-1].body) == (200, TOOLS)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("request_body_mode", "STREAMED"),
        ("request_body_mode", "BUFFERED_PARTIAL"),
    ],
)
def test_a_mode_that_cannot_work_is_named(fake, gateway, setting, value):
    usher = gateway([fake()], modes={setting: value})
    reply = usher.send(chat())
    assert reply.status == 500
    assert f"{setting} is {value}" in json.loads(reply.body)["error"]["message"]
    usher.picker.until(lambda: setting in usher.picker.output(), "the log line")


def test_skipped_request_headers_are_named_in_the_log(fake, gateway):
    usher = gateway([fake()], modes={"request_header_mode": "SKIP"})
    assert usher.send(chat()).status in (500, 503)
    usher.picker.expect("request_header_mode")


def test_skipped_reply_headers_are_named_in_the_log(fake, gateway):
    usher = gateway([fake()], modes={"response_header_mode": "SKIP"})
    assert usher.send(chat()).status == 200
    usher.picker.expect("response_header_mode is SKIP")


def test_r16_r17_large_bodies_arrive_once_and_whole(fake, gateway):
    server = fake()
    usher = gateway([server])
    body = chat("x" * 1_200_000)
    assert {usher.send(body).status for _ in range(50)} == {200}
    assert [seen.body == body for seen in server.seen] == [True] * 50
    assert usher.metric("inference_extension_scheduler_attempts_total") == 50


def test_a_buffered_body_may_pass_grpcs_usual_limit(fake, gateway):
    def raise_buffer(config):
        config.listener["per_connection_buffer_limit_bytes"] = 32 << 20

    modes = {"request_body_mode": "BUFFERED"}
    usher = gateway([fake()], "--max-request-body=8MiB", modes=modes, edit=raise_buffer)
    assert usher.send(chat("x" * (6 << 20))).status == 200
    assert usher.send(chat("x" * (10 << 20))).status == 413


def test_refusals_are_json_that_names_the_cause(fake, gateway):
    usher = gateway([fake()], "--max-request-body=1MiB")
    for body, status, text in [
        (b'{"model": "m",\n "messages": [}', 400, "line 2 column 15"),
        (chat("x" * (20 << 20)), 413, "--max-request-body"),
    ]:
        reply = usher.send(body)
        assert (reply.status, reply.headers["content-type"]) == (status, "application/json")
        assert text in json.loads(reply.body)["error"]["message"]
    assert usher.send(b'{"model": "m"}').status == 200


def test_r24_an_empty_pool_gets_503(gateway):
    usher = gateway([])
    for reply in (usher.send(chat()), usher.send(method="GET", path="/v1/models")):
        assert reply.status == 503
        assert reply.headers["x-llm-d-request-dropped-reason"] == "rejected-no-endpoints"


@pytest.mark.parametrize("request_mode", ["FULL_DUPLEX_STREAMED", "BUFFERED", "NONE"])
def test_a_client_cannot_choose_its_destination(fake, gateway, request_mode):
    def leave_it_to_usher(config):
        del config.manager["early_header_mutation_extensions"]

    member, outsider = fake(), fake()
    usher = gateway([member], modes={"request_body_mode": request_mode}, edit=leave_it_to_usher)
    for path, body in [(CHAT, chat()), (CHAT, b""), ("/other", b"x")]:
        connection = usher.connect()
        connection.putrequest("POST", path)
        for name in ["x-gateway-destination-endpoint"] * 2 + ["x-envoy-original-dst-host"]:
            connection.putheader(name, outsider.address)
        connection.putheader("content-length", len(body))
        connection.endheaders(body)
        assert connection.getresponse().headers["x-server"] == member.address
    assert outsider.seen == []


def test_subset_hints_come_from_metadata_alone(fake, gateway):
    def hint_from_lua(config):
        code = """function envoy_on_request(handle)
            local hint = handle:headers():get("x-test-hint")
            if hint then handle:streamInfo():dynamicMetadata():set(
                "envoy.lb.subset_hint", "x-gateway-destination-endpoint-subset", {hint}) end
        end"""
        kind = "type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua"
        lua = {"@type": kind, "default_source_code": {"inline_string": code}}
        config.manager["http_filters"].insert(0, {"name": "lua", "typed_config": lua})

    idle, busy = fake(), fake(vllm(waiting=9))
    usher = gateway([idle, busy], edit=hint_from_lua)
    assert usher.destinations(headers={"x-test-hint": busy.address}) == {busy.address}
    as_header = {"x-gateway-destination-endpoint-subset": busy.address}
    assert usher.destinations(headers=as_header) == {idle.address}
    assert usher.send(chat(), headers={"x-test-hint": "127.0.0.9"}).status == 503

    usher = gateway([idle, busy], "--disable-endpoint-subset-filter", edit=hint_from_lua)
    assert usher.destinations(headers={"x-test-hint": busy.address}) == {idle.address}


def test_r19_an_upgrade_completes_and_frames_pass(fake, gateway):
    def echo_frames(handler):
        handler.begin(101, ("upgrade", "websocket"), ("connection", "upgrade"))
        handler.wfile.write(handler.rfile.read(5).upper())
        handler.close_connection = True

    usher = gateway([fake(answer=echo_frames)])
    with socket.create_connection(("127.0.0.1", usher.envoy.port), timeout=30) as client:
        client.sendall(
            b"GET /v1/realtime HTTP/1.1\r\nhost: x\r\nupgrade: websocket\r\n"
            b"connection: upgrade\r\n\r\n"
        )
        reader = client.makefile("rb")
        assert b" 101 " in reader.readline()
        while reader.readline().strip():
            pass
        client.sendall(b"frame")
        assert reader.read(5) == b"FRAME"


def test_r20_http2_clients_get_every_event_and_both_cookies(fake, gateway):
    def events(handler):
        handler.begin_events(("set-cookie", "a=1"), ("set-cookie", "b=2"))
        for data in [TOKEN] * 50 + [b""]:
            handler.chunk(data)

    server = fake(answer=events)
    usher = gateway([server])
    for trailers in (None, [("x-checksum", "1")]):
        headers, body = usher.send_http2(TOOLS, trailers)
        assert [value for name, value in headers if name == "set-cookie"] == ["a=1", "b=2"]
        assert (body, server.seen[-1].body) == (TOKEN * 50, TOOLS)


def test_r21_ipv6_with_and_without_a_body(fake, gateway):
    try:
        server = fake(vllm(waiting=2), host="::1")
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    usher = gateway([server])
    assert usher.send(chat()).status == usher.send(method="GET", path="/v1/models").status == 200
    assert {seen.headers["x-gateway-destination-endpoint"] for seen in server.seen} == {
        f"[::1]:{server.port}"
    }
    usher.await_metric("inference_pool_per_pod_queue_size", 2, model_server_pod=server.address)


def test_r27_other_paths_arrive_intact(fake, gateway):
    server = fake()
    usher = gateway([server], "--max-request-body=1MiB")
    upload = b"--b\r\ncontent-type: audio/wav\r\n\r\n" + bytes(range(256)) * 12_000 + b"\r\n--b--"
    for path, body in [("/v1/rerank", TOOLS), ("/v1/audio/transcriptions", upload)]:
        assert usher.send(body, path).status == 200
        assert server.seen[-1].body == body
    assert usher.send(method="HEAD", path="/health").status == 200


@pytest.mark.parametrize(
    ("path", "event"),
    [
        (CHAT, {"usage": USAGE}),
        ("/v1/responses", {"response": {"usage": {"input_tokens": 11, "output_tokens": 5}}}),
    ],
)
def test_r28_a_cut_event_is_counted_once_and_not_held_back(fake, gateway, path, event):
    line = f"data: {json.dumps(event)}\n\n".encode()
    has_first_part = threading.Semaphore(0)

    def cut_in_two(handler):
        cut = json.loads(handler.body)["cut"]
        handler.begin_events()
        handler.chunk(line[:cut])
        has_first_part.acquire(timeout=60)
        handler.chunk(line[cut:])
        handler.chunk(b"")

    usher = gateway([fake(answer=cut_in_two)])
    cuts = range(1, len(line))
    for cut in cuts:
        reply = usher.open(chat(cut=cut), path)
        assert reply.read(cut) == line[:cut]
        has_first_part.release()
        assert reply.read() == line[cut:]
    usher.await_metric("llm_d_epp_request_input_tokens_sum", 11 * len(cuts))
    usher.await_metric("llm_d_epp_request_output_tokens_sum", 5 * len(cuts))


def test_r18_a_second_full_duplex_filter_cuts_no_reply(fake, gateway):
    def stream_130_kb(handler):
        handler.begin_events()
        for _ in range(26):
            handler.chunk(TOKEN * 150)
        handler.chunk(b"")

    def add_a_filter(config):
        config.manager["http_filters"].insert(0, config.manager["http_filters"][0])

    usher = gateway([fake(answer=stream_130_kb)], edit=add_a_filter)
    assert {len(usher.send(chat(stream=True)).body) for _ in range(50)} == {len(TOKEN) * 3900}
