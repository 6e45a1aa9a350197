"""Bodies beyond plain JSON on the main APIs, and usage that usher asks for."""

import gzip
import json
import os
import threading

import openai
import pytest

from fakes import Handler, hold
from gateway import CHAT, chat, post_http2
from processes import Llama, Mock, wait_for

MIB = 1 << 20
AUDIO = "/v1/audio/transcriptions"
REWRITE = {"x-llm-d-model-name-rewrite": "the-target"}
FORM = {"content-type": "multipart/form-data; boundary=b", **REWRITE}
INPUT_TOKENS = "llm_d_epp_request_input_tokens"
ONE_AT_A_TIME = """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
featureGates: [flowControl]
plugins: [{type: concurrency-detector, parameters: {maxConcurrency: 1}}]
saturationDetector: {pluginRef: concurrency-detector}
"""


def form(**fields):
    head = b'--b\r\ncontent-disposition: form-data; name="%s"\r\n\r\n'
    parts = [head % name.encode() + content + b"\r\n" for name, content in fields.items()]
    return b"".join(parts) + b"--b--\r\n"


def rewritten(body):
    return body.replace(b"an-alias", b"the-target")


def client_of(usher, **options):
    url = f"http://{usher.envoy.address}/v1"
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0, **options)


@pytest.mark.parametrize("mode", ["FULL_DUPLEX_STREAMED", "BUFFERED"])
def test_each_form_of_body_gets_its_rewrite(fake, gateway, mode):
    server = fake()
    usher = gateway([server], modes={"request_body_mode": mode})
    text = chat(model="an-alias")
    # Envoy itself refuses to buffer more than its limit for a connection.
    sound = os.urandom(20_000 if mode == "BUFFERED" else 300_000)
    for path, headers, body, plain in [
        ("/v1/messages/count_tokens?beta=true", REWRITE, text, text),
        ("/v2/new", REWRITE, text, text),
        (CHAT, {"content-encoding": "gzip", **REWRITE}, gzip.compress(text), text),
        (CHAT, REWRITE, text.decode().encode("utf-16"), text),
    ]:
        assert json.loads(usher.send(body, path, headers).body)["model"] == "an-alias"
        assert server.seen[-1].body == rewritten(plain)
        assert "content-encoding" not in server.seen[-1].headers
        usher.send(body, path, {key: headers[key] for key in headers.keys() - REWRITE.keys()})
        assert server.seen[-1].body == body
    for body in [form(model=b"an-alias", file=sound), form(file=sound, model=b"an-alias")]:
        assert usher.send(body, AUDIO, FORM).status == 200
        assert server.seen[-1].body == rewritten(body)

    body = form(model=b"an-alias")
    post_http2(usher.envoy.port, AUDIO, body, FORM.items(), trailers=[("x-sum", "1")])
    assert server.seen[-1].body == rewritten(body)
    assert usher.send(b"", "/v1/rerank", REWRITE).status == 200
    assert usher.send(iter([]), "/v1/rerank", REWRITE).status == 200
    usher.send(path="/props?model=an-alias", headers=REWRITE, method="GET")
    assert server.seen[-1].path == "/props?model=the-target"


def test_an_upload_flows_once_its_model_is_known_and_is_never_too_large(fake, gateway):
    server, has_begun = fake(), threading.Event()

    class Watching(Handler):
        def read_body(self):
            if self.path == AUDIO:
                has_begun.set()
            return super().read_body()

    server.RequestHandlerClass = Watching
    usher = gateway([server], "--max-request-body=1MiB")
    body = form(model=b"an-alias", file=os.urandom(3 * MIB))

    def slowly():
        yield body[:200]
        assert has_begun.wait(30)
        yield body[200:]

    assert usher.send(slowly(), AUDIO, {**FORM, "content-length": len(body)}).status == 200
    assert server.seen[-1].body == rewritten(body)

    late = form(file=os.urandom(3 * MIB), model=b"an-alias")
    bomb = gzip.compress(chat("a" * 20 * MIB))
    for body, path, headers in [(late, AUDIO, FORM), (bomb, CHAT, {"content-encoding": "gzip"})]:
        assert usher.send(body, path, headers).status == 200
        assert server.seen[-1].body == body

    audio = client_of(usher, default_headers=REWRITE).audio
    audio.transcriptions.with_raw_response.create(model="an-alias", file=bytes(3 * MIB))
    assert b'name="model"\r\n\r\nthe-target\r\n' in server.seen[-1].body


def test_uploads_past_the_limit_wait_in_the_queue_and_may_leave_it(fake, gateway):
    server = fake(answer=hold)
    usher = gateway([server], "--max-request-body=64KiB", "--config-text", ONE_AT_A_TIME)
    running, body = usher.open(chat()), form(model=b"an-alias", file=os.urandom(200_000))
    staying, leaving = usher.connect(), usher.connect()
    for connection in [staying, leaving]:
        connection.request("POST", AUDIO, body, FORM)
    usher.await_metric("llm_d_epp_flow_control_queue_size", 2)
    leaving.close()
    usher.await_metric("llm_d_epp_flow_control_queue_size", 1)
    server.release.set()
    running.read()
    assert staying.getresponse().status == 200
    assert [seen.body for seen in server.seen[1:]] == [rewritten(body)]


def test_sglangs_generate_returns_to_the_server_that_has_its_prefix(fake, gateway):
    usher = gateway([fake() for _ in range(3)])
    for field, prompt in [("input_ids", list(range(4000))), ("text", "Some words. " * 2000)]:
        bodies = [json.dumps({field: prompt + prompt[:turn]}) for turn in range(10)]
        assert len({usher.send(body, "/generate").headers["x-server"] for body in bodies}) == 1


@pytest.mark.parametrize("mode", ["FULL_DUPLEX_STREAMED", "STREAMED"])
def test_a_stream_is_counted_and_its_client_sees_no_usage(own, gateway, mode):
    usher = gateway([own(Mock())], "--request-usage", modes={"response_body_mode": mode})
    create = client_of(usher).chat.completions.create
    request = {**json.loads(chat()), "stream": True, "max_tokens": 3}
    unasked = list(create(**request))
    assert all(chunk.choices and "usage" not in chunk.model_fields_set for chunk in unasked)
    assert unasked[-1].choices[0].finish_reason
    *asked, last = create(**request, stream_options={"include_usage": True})
    assert len(asked) == len(unasked)
    usher.await_metric(f"{INPUT_TOKENS}_sum", 2 * last.usage.prompt_tokens)


def shape(value):
    """The keys of a reply, in their order, without the values that change from run to run."""
    if isinstance(value, dict):
        return [(key, shape(inner)) for key, inner in value.items()]
    return [shape(inner) for inner in value] if isinstance(value, list) else None


@pytest.mark.skipif("USHER_LLAMA_SERVER" not in os.environ, reason="llama.cpp is not installed")
def test_llama_cpp_answers_as_it_would_have(own, gateway):
    llama = own(Llama("--metrics"))
    asking, plain = gateway([llama], "--request-usage"), gateway([llama])
    options = {"model": "an-alias", "max_tokens": 2, "temperature": 0, "stream": True}
    rewrite = {"x-llm-d-model-name-rewrite": "smol"}

    def events(usher, path, **fields):
        reply = usher.send(json.dumps({**options, **fields}), path, rewrite).body.decode()
        lines = [line.removeprefix("data: ") for line in reply.split("\n\n")[:-1]]
        return [line if line == "[DONE]" else json.loads(line) for line in lines]

    for path, fields in [
        (CHAT, {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/v1/completions", {"prompt": "One, two,"}),
        ("/completion", {"prompt": "One, two,"}),
    ]:
        seen = events(asking, path, **fields)
        assert shape(seen) == shape(events(plain, path, **fields))
        assert {event["model"] for event in seen if "model" in event} == {"an-alias"}
    asking.await_metric(f"{INPUT_TOKENS}_count", 3)

    # This build of llama.cpp refuses a compressed body, but a rewritten one goes on unpacked.
    packed = gzip.compress(chat("Hi", model="an-alias"))
    headers = {"content-encoding": "gzip", **rewrite}
    counted = asking.send(packed, "/v1/messages/count_tokens", headers)
    assert json.loads(counted.body)["input_tokens"] > 0
    chunks = client_of(asking).chat.completions.create(**json.loads(chat("Hi", **options)))
    assert all(chunk.choices for chunk in chunks)
    wait_for(lambda: asking.metric(f"{INPUT_TOKENS}_count") == 4, "a fourth count")
