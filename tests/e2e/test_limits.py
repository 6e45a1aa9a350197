"""Input past the stated limits, and clients that misbehave, with the picker's memory capped."""

import asyncio
import gzip
import itertools
import json
import os
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from fakes import TOKEN, USAGE, answer_with_usage, hold, vllm
from gateway import CHAT, chat
from load import send_faultless_load
from processes import Mock, usher_binary, wait_for
from test_config import config, run

MIB = 1 << 20
IN_FLIGHT = ["llm_d_epp_inflight_requests", "llm_d_epp_inflight_tokens"]
RUNNING = "inference_objective_running_requests"


@pytest.fixture
def capped(gateway):
    """A gateway whose picker aborts if its heap and stacks pass this size."""

    def start(mebibytes, *args, **kwargs):
        command = ["prlimit", f"--data={mebibytes * MIB}", usher_binary()]
        return gateway(*args, "--worker-threads=1", command=command, **kwargs)

    return start


def code_of(reply):
    return reply.status, json.loads(reply.body)["error"]["code"]


def test_a_body_may_be_64_mib_and_no_more(fake, capped):
    usher = capped(320, [server := fake()])
    largest = chat("a" * (64 * MIB - len(chat("a")) + 1))
    assert usher.send(largest).status == 200 and server.seen[0].body == largest
    assert code_of(usher.send(largest + b" " * 200 * MIB)) == (413, "request_too_large")


def test_stalled_uploads_share_one_budget_and_shut_out_no_small_request(fake, capped):
    usher = capped(128, [fake()], "--max-request-body=8MiB", "--max-buffered-bytes=16MiB")
    large = chat("a" * 7 * MIB)
    hogs = [usher.connect() for _ in range(30)]
    for hog in hogs:
        hog.request("POST", CHAT, large[:-1], {"content-length": str(len(large))})
    refusal = wait_for(lambda: (r := usher.send(large)).status != 200 and r, "refusal")
    assert code_of(refusal) == (429, "buffers_full")
    assert usher.send(chat()).status == 200
    for hog in hogs:
        hog.close()
    wait_for(lambda: usher.send(large).status == 200, "room")


def test_uploads_that_fill_the_budget_and_then_drip_are_ended(fake, gateway):
    usher = gateway([fake()], "--max-request-body=8MiB", "--max-buffered-bytes=16MiB")
    large = chat("a" * 7 * MIB)
    hogs = [usher.connect() for _ in range(6)]
    for hog in hogs:
        hog.request("POST", CHAT, large[:-1000], {"content-length": str(len(large))})
    wait_for(lambda: usher.send(large).status == 429, "refusal")

    def drip():
        if not (answered := select.select([hog.sock for hog in hogs], [], [], 0.3)[0]):
            for hog in hogs:
                hog.send(b"a")
        return [hog for hog in hogs if hog.sock in answered]

    assert wait_for(drip, "the end of an upload")[0].getresponse().status == 408
    assert usher.send(large).status == 200


def test_deep_json_and_long_labels(fake, capped):
    usher = capped(96, [fake(answer=lambda handler: handler.whole(200, "{}"))])
    assert code_of(usher.send(b'{"a":' + b"[" * 8 * MIB)) == (400, "invalid_json")
    for number in range(40):
        assert usher.send(chat(model=f"{number}" + "m" * 4 * MIB)).status == 200
    assert usher.metric("inference_objective_request_total", model_name="0" + "m" * 255) == 1


@pytest.mark.parametrize("kind", ["line", "document", "compressed"])
def test_a_reply_too_large_or_compressed_to_read_arrives_whole(fake, capped, kind):
    filler = b"a" * 100 * MIB
    usage = json.dumps(USAGE).encode()
    events, document = "text/event-stream", "application/json"
    headers, body = {
        "line": ([("content-type", events)], b'data: {"model":"%s"}\n\n' % filler),
        "document": ([("content-type", document)], b'{"model":"%s","usage":%s}' % (filler, usage)),
        "compressed": (
            [("content-type", document), ("content-encoding", "gzip")],
            gzip.compress(b'{"model":"t","usage":%s}' % usage),
        ),
    }[kind]

    def answer(handler):
        handler.begin(200, *headers, ("content-length", len(body)))
        handler.wfile.write(body)

    usher = capped(64, [fake(answer=answer)])
    is_whole = usher.send(chat(), headers={"x-llm-d-model-name-rewrite": "t"}).body == body
    assert is_whole
    usher.await_metric(RUNNING, 0)
    assert usher.metric("inference_objective_input_tokens_sum") == (
        11 if kind == "document" else None
    )


def test_endless_and_dripping_scrapes_are_cut_off(fake, capped):
    def page_of(piece, pause):
        def serve(handler):
            handler.begin(200, ("transfer-encoding", "chunked"))
            while not handler.server.release.wait(pause):
                handler.chunk(piece)

        return serve

    usher = capped(96, [fake(page_of(b"#\n" * MIB, 0)), fake(page_of(b"#", 0.1))])
    usher.picker.expect("larger than 16 MiB")
    usher.picker.expect("no answer within 3 s")
    assert usher.send(chat()).status == 200


def test_an_oversized_config_is_refused_and_the_last_one_stays(fake, capped, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("{apiVersion: llm-d.ai/v1, kind: EndpointPickerConfig}")
    usher = capped(64, [fake()], "--config-file", path)
    os.truncate(path, 4096 * MIB)
    usher.picker.expect("larger than 1.0 MiB")
    assert usher.send(chat()).status == 200


def test_an_oversized_endpoints_file_is_refused_and_the_last_one_stays(fake, capped, tmp_path):
    path = tmp_path / "endpoints.yaml"
    path.write_text(f"endpoints: [{{address: 127.0.0.1, port: {fake().port}}}]")
    discovery = ("file-discovery", {"path": str(path), "watchFile": True})
    text = config(discovery, dataLayer={"discovery": {"pluginRef": "file-discovery"}})
    usher = capped(64, None, "--config-text", text)
    usher.await_metric("llm_d_epp_ready_endpoints", 1)
    os.truncate(path, 4096 * MIB)
    usher.picker.expect("larger than 1.0 MiB")
    assert usher.send(chat()).status == 200
    refused = run("--config-text", text)
    assert refused.returncode != 0 and "larger than 1.0 MiB" in refused.stderr


def test_a_buffered_reply_past_the_limit_names_the_mode(fake, gateway):
    def raise_buffer(config):
        config.listener["per_connection_buffer_limit_bytes"] = 32 * MIB

    sizes = iter([MIB * 3 // 2, 3 * MIB])
    server = fake(answer=lambda handler: handler.whole(200, "a" * next(sizes)))
    modes = {"response_body_mode": "BUFFERED"}
    usher = gateway([server], "--max-request-body=1MiB", modes=modes, edit=raise_buffer)
    assert usher.send(chat()).status == 200
    refusal = usher.send(chat())
    assert refusal.status == 500 and b"response_body_mode is BUFFERED" in refusal.body


def test_slow_readers_and_unread_uploads_hold_back_only_themselves(fake, capped):
    def answer(handler):
        if b"flood" not in handler.body:
            return answer_with_usage(handler)
        handler.begin_events()
        for _ in range(400):
            handler.chunk(b": " + b"a" * 65536 + b"\n")
        handler.chunk(b"")

    def never_read(handler):
        handler.server.release.wait(60)

    server = fake(answer=answer)
    usher = capped(128, [server])
    stalled = [usher.open(chat("flood")) for _ in range(30)]

    def upload(client):
        with suppress(OSError):
            client.request("PUT", "/v1/files", b"a" * 32 * MIB)

    server.RequestHandlerClass = type("Deaf", (server.RequestHandlerClass,), {"do_PUT": never_read})
    uploaders = [usher.connect() for _ in range(10)]
    with ThreadPoolExecutor(len(uploaders)) as pool:
        pool.map(upload, uploaders)
        usher.await_metric(IN_FLIGHT[0], 40)
        assert {usher.send(chat()).status for _ in range(50)} == {200}
        for client in uploaders:
            client.sock.shutdown(socket.SHUT_RDWR)
    assert len(stalled[0].read()) == 400 * 65539


def test_r22_three_thousand_streams_stay_open_at_once(own, gateway):
    usher = gateway([own(Mock("--token-interval=1h")) for _ in range(2)])
    body = chat(stream=True)
    replies = [usher.open(body) for _ in range(3000)]
    assert all(reply.readline().startswith(b"data: ") for reply in replies)
    assert usher.metric(RUNNING) == 3000


def test_r01_long_prompts_from_many_clients_fit_in_little_memory(own, capped):
    usher = capped(160, [own(Mock("--token-interval=0s"))])
    lengths = ["--prefixes=5", "--prefix-tokens=53000", "--output-tokens=4", "--spread=0"]
    load = ["--completions", "--concurrency=150", "--requests=300", *lengths]
    assert send_faultless_load(usher.envoy.address, *load)["succeeded"] == 300


def test_r13_ten_thousand_abandoned_requests_leave_nothing(own, gateway):
    usher = gateway([own(Mock("--token-interval=1h")), own(Mock("--token-interval=1h"))])
    head = b"POST %s HTTP/1.1\r\nhost: h\r\ncontent-length: %d\r\n\r\n"
    streamed, silent = chat("a", stream=True), chat("a")
    # What to send, and what to wait for before hanging up.
    stages = [
        (head % (CHAT.encode(), 99), b""),
        (head % (CHAT.encode(), 99) + b'{"model":', b""),
        (head % (CHAT.encode(), len(silent)) + silent, b""),
        (head % (CHAT.encode(), len(streamed)) + streamed, b"\r\n"),
        (head % (CHAT.encode(), len(streamed)) + streamed, b"data: "),
    ]

    async def abandon_many():
        for request, awaited in itertools.islice(itertools.cycle(stages), 100):
            reader, writer = await asyncio.open_connection("127.0.0.1", usher.envoy.port)
            writer.write(request)
            await (reader.readuntil(awaited) if awaited else asyncio.sleep(0.01))
            writer.transport.abort()

    async def abandon_all():
        await asyncio.wait_for(asyncio.gather(*(abandon_many() for _ in range(100))), 240)

    def sockets():
        return len(os.listdir(f"/proc/{usher.picker.popen.pid}/fd"))

    assert usher.send(chat(max_tokens=1)).status == 200
    sockets_before = sockets()
    asyncio.run(abandon_all())
    for gauge in [RUNNING, *IN_FLIGHT]:
        usher.await_metric(gauge, 0)
    assert usher.metric("inference_objective_request_total") > 4000
    wait_for(lambda: sockets() <= sockets_before, "closing of sockets")
    assert usher.metric("usher_endpoint_ejected") == 0


def test_open_streams_survive_a_thousand_aborts_at_once(fake, gateway):
    server = fake(vllm(), hold)
    usher = gateway([server])
    kept = [usher.open(chat(stream=True)) for _ in range(10)]
    quitters = [usher.connect() for _ in range(1000)]
    for client in quitters:
        client.request("POST", CHAT, chat(stream=True))
    usher.await_metric(RUNNING, 1010)
    for client in quitters:
        client.close()
    usher.await_metric(RUNNING, 10)
    server.release.set()
    assert [reply.read() for reply in kept] == [TOKEN + b"data: [DONE]\n\n"] * 10
