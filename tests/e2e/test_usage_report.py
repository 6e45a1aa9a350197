"""What `request-attribute-reporter` computes, as a real Envoy logs it."""

import json
import re

import pytest

from fakes import TOKEN, USAGE
from gateway import chat
from processes import wait_for
from test_config import config

COST = {
    "key": {"name": "cost"},
    "expression": "usage.prompt_tokens + 4.0 * usage.completion_tokens",
    "condition": "usage.total_tokens > 0",
}
CALLS = {"key": {"namespace": "billing", "name": "calls"}, "expression": "1"}
REPORTER = config(("request-attribute-reporter", {"attributes": [COST, CALLS]}))

DOCUMENT = json.dumps({"text": "a" * 20_000, "usage": USAGE})
EVENTS = [TOKEN, b"data: %s\n\n" % json.dumps({"choices": [], "usage": USAGE}).encode()]
DONE = b"data: [DONE]\n\n"


def log_metadata(envoy):
    line = "%REQ(x-name)%=%DYNAMIC_METADATA(envoy.lb:cost)%,%DYNAMIC_METADATA(billing:calls)%;\n"
    logger = "type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog"
    settings = {"@type": logger, "log_format": {"text_format_source": {"inline_string": line}}}
    envoy.manager["access_log"] = [{"name": "stdout", "typed_config": settings}]
    envoy.ext_proc["metadata_options"]["receiving_namespaces"]["untyped"].append("billing")
    envoy.servers["typed_extension_protocol_options"][
        "envoy.extensions.upstreams.http.v3.HttpProtocolOptions"
    ]["explicit_http_config"]["http_protocol_options"]["enable_trailers"] = True


def logged(usher, count):
    def entries():
        found = dict(re.findall(r"(\w+)=(\S+);", usher.envoy.output()))
        return found if len(found) == count else None

    return wait_for(entries, "access log")


def answer(handler):
    name = handler.headers["x-name"]
    if name == "document":
        return handler.whole(200, DOCUMENT, "application/json")
    handler.begin_events()
    for event in [TOKEN] if name == "silent" else EVENTS:
        handler.chunk(event)
    if name == "trailers":
        return handler.wfile.write(b"0\r\nx-checksum: 1\r\n\r\n")
    handler.chunk(DONE)
    if name == "hasty":
        handler.server.release.wait(60)
    return handler.chunk(b"")


@pytest.mark.parametrize("mode", ["FULL_DUPLEX_STREAMED", "STREAMED", "BUFFERED"])
def test_the_numbers_reach_the_access_log(fake, gateway, mode):
    modes = {"response_body_mode": mode}
    usher = gateway(
        [fake(answer=answer)], "--config-text", REPORTER, modes=modes, edit=log_metadata
    )
    bodies = {
        "document": DOCUMENT.encode(),
        "stream": b"".join([*EVENTS, DONE]),
        "trailers": b"".join(EVENTS),
        "silent": TOKEN + DONE,
    }
    for name, body in bodies.items():
        assert usher.send(chat(), headers={"x-name": name}).body == body
    expected = {"document": "31,1", "stream": "31,1", "trailers": "31,1", "silent": "-,1"}
    if mode != "BUFFERED":
        connection = usher.connect()
        connection.request("POST", "/v1/chat/completions", chat(), {"x-name": "hasty"})
        reply = connection.getresponse()
        assert reply.read(len(bodies["stream"])) == bodies["stream"]
        reply.close()
        connection.close()
        expected["hasty"] = "31,1"
    assert logged(usher, len(expected)) == expected


def test_a_gateway_that_shows_no_reply_is_named(fake, gateway):
    usher = gateway([fake()], "--config-text", REPORTER, modes={"response_body_mode": "NONE"})
    assert usher.send(chat()).status == 200
    usher.picker.expect("request-attribute-reporter has no effect: response_body_mode is NONE")
