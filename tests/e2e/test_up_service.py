"""`usher up` as a service: keys, TLS, edits, and the lives of its processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import anthropic
import openai
import pytest

from fakes import answer_with_usage, hold
from gateway import metric
from processes import Llama, fetch, is_listening, usher_binary, wait_for
from service import ANN, BOB, KEYS, Service, bearer, describe

HELLO = [{"role": "user", "content": "What is the capital of France?"}]
FORGED = {
    "x-llm-d-inference-fairness-id": "forged",
    "X-Gateway-Inference-Fairness-Id": "forged",
    "x-llm-d-inference-objective": "9",
    "x-gateway-inference-objective": "9",
    "x-llm-d-model-name-rewrite": "forged",
    "x-gateway-model-name-rewrite": "forged",
}
WEBSOCKET = {"connection": "upgrade", "upgrade": "websocket"}


@pytest.fixture
def service(own, tmp_path):
    return lambda *args, **kwargs: own(Service(tmp_path, *args, **kwargs))


def hold_streams(handler):
    (hold if json.loads(handler.body).get("stream") else answer_with_usage)(handler)


def requests_of(up, **labels):
    return metric(up.metrics_address, "llm_d_epp_request_total", **labels)


def upgrade(up, headers):
    connection = up.connect()
    connection.request("GET", "/v1/realtime", headers={**WEBSOCKET, **headers})
    return connection.getresponse().status


def test_a_key_gives_a_tenant_and_a_priority_and_goes_no_further(service, fake, tmp_path):
    server, server_key = fake(models=["m"]), tmp_path / "server-key"
    server_key.write_text("100%s\n")
    flags = [f"--server-key-file={server_key}", "--decision-log", "-v=5"]
    up = service(describe([server]), *flags)
    assert up.send(FORGED).status == 200
    assert upgrade(up, {}) != 401

    keys = [{**KEYS[0], "priority": 9}, {**KEYS[1], "priority": -1}]
    up.edit(describe([server], keys=keys))
    served = len(server.seen)
    for headers in [{}, bearer("wrong"), bearer(""), {"x-api-key": ANN[:-1]}, FORGED]:
        reply = up.send(headers)
        assert (reply.status, json.loads(reply.body)["error"]["code"]) == (401, "invalid_api_key")
    assert upgrade(up, {}) == 401 and len(server.seen) == served
    assert upgrade(up, bearer(ANN)) != 401
    assert up.send(bearer(ANN)).status == up.send({"x-api-key": BOB, **FORGED}).status == 200
    assert requests_of(up, fairness_id="ann", priority="9") == 1
    assert requests_of(up, fairness_id="bob", priority="-1") == 1
    assert {seen.headers["authorization"] for seen in server.seen} == {"Bearer 100%s"}

    connection = up.connect()
    assert up.send(bearer(BOB), connection).status == 200
    up.edit(describe([server], keys=keys[:1]))
    assert up.send(bearer(BOB), connection).status == 401
    up.after(lambda: server_key.write_text("new"), "edit in force")
    assert up.send(bearer(ANN)).status == 200
    assert server.seen[-1].headers["authorization"] == "Bearer new"
    up.edit(describe([server], keys=None))
    assert up.send(bearer(ANN)).status == 401

    pages = [fetch(f"http://{up.metrics_address}/{page}") for page in ("metrics", "status.json")]
    shown = str([up.output(), up.children(), pages, [(s.headers.items(), s) for s in server.seen]])
    assert [word for word in (ANN, BOB, "forged") if word in shown] == []


def test_a_higher_priority_leaves_the_queue_first(service, fake):
    # With no metrics, it is full at five of usher's own requests.
    server = fake("", answer=hold_streams, models=["m"])
    up = service(describe([server], keys=[{**KEYS[0], "priority": 1}, KEYS[1]]))
    connections = [up.connect() for _ in range(5)]
    streams = [up.open(bearer(BOB), connection, stream=True) for connection in connections]
    with ThreadPoolExecutor() as pool:
        replies, size = [], "llm_d_epp_flow_control_queue_size"
        for count, key in enumerate([BOB, BOB, ANN], 1):
            replies.append(pool.submit(up.send, bearer(key), user=key[:3]))
            wait_for(lambda n=count: metric(up.metrics_address, size) == n, "a longer queue")
        streams[0].close()
        connections[0].close()
        assert [reply.result().status for reply in replies] == [200] * 3
    assert [json.loads(seen.body)["user"] for seen in server.seen[5:]] == ["ann", "bob", "bob"]


def test_edits_lose_no_request_and_bad_ones_change_nothing(service, fake):
    old, new = (fake(answer=hold_streams, models=[model]) for model in ("old", "new"))
    up = service(describe([old], aliases={"chat": "old"}, keys=KEYS))
    stream, done = up.open(bearer(BOB), model="chat", stream=True), threading.Event()

    def keep_asking():
        connection, statuses = up.connect(), set()
        while not done.wait(0.005):
            statuses.add(up.send(bearer(ANN), connection, model="chat").status)
        return statuses

    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        stack.callback(done.set)
        clients = [pool.submit(keep_asking) for _ in range(2)]
        good = describe([new], aliases={"chat": "new"}, keys=KEYS[:1])
        up.edit(good.replace("\n", "\r\n"), encoding="utf-8-sig")
        for bad, words in [
            (good.replace("tenant", "tenat"), 'service.yaml:6: unknown field "tenat"'),
            (good.partition("keys")[0], "`keys` is gone"),
            ("", "service.yaml:1: the document is empty"),
        ]:
            up.edit(bad, words)
        up.after(up.file.unlink, "No such file")
    assert [client.result() for client in clients] == [{200}] * 2
    for server in (old, new):
        assert {json.loads(seen.body)["model"] for seen in server.seen} == set(server.models)
    assert up.send(bearer(ANN), model="old").status == 503
    old.release.set()
    assert stream.read().endswith(b"[DONE]\n\n")
    client = openai.OpenAI(base_url=f"http://{up.address}/v1", api_key=ANN)
    assert [model.id for model in client.models.list()] == ["chat", "new"]


def test_a_retry_never_reaches_another_model(service, fake):
    def hang_up(handler):
        handler.connection.shutdown(socket.SHUT_RDWR)

    broken, other = fake(answer=hang_up, models=["m"]), fake(models=["other"])
    up = service(describe([broken, other]))
    assert up.send().status == 503
    assert (len(broken.seen), other.seen) == (1 if "too old" in up.output() else 3, [])


def test_a_renewed_certificate_is_taken_up(service, fake, certificate):
    server, first, second = fake(answer=hold_streams), certificate("first"), certificate("second")
    up = service(describe([server]), tls=first)
    stream = up.open(stream=True)
    up.authority = shutil.copy(first[0], first[0] + ".old")
    up.after(lambda: shutil.copy(second[0], first[0]), "keeping the old certificate")
    assert up.send().status == 200
    up.after(lambda: shutil.copy(second[1], first[1]), "certificate reloaded")
    up.authority = second[0]
    assert up.send().status == 200
    server.release.set()
    assert stream.read().endswith(b"[DONE]\n\n")


def test_envoy_is_started_again_and_never_outlives_usher(service, fake):
    server = fake()
    up = service(describe([server], keys=KEYS))
    up.edit(describe([server], keys=KEYS[:1]))
    port, envoy = int(up.address.split(":")[1]), up.envoy_id()
    # While usher is paused, its port is taken, so that the first new Envoy fails.
    up.popen.send_signal(signal.SIGSTOP)
    os.kill(envoy, signal.SIGKILL)
    wait_for(lambda: not is_listening(port), "the end of Envoy")
    with socket.create_server(("127.0.0.1", port)):
        up.after(lambda: up.popen.send_signal(signal.SIGCONT), "Address already in use")
    up.expect("Envoy is serving again")
    assert "static_resources" not in up.output()
    assert [up.send(bearer(key)).status for key in (ANN, BOB)] == [200, 401]
    assert up.send({"x-api-key": ANN, **bearer(ANN)}).status == 200
    assert ANN not in str([seen.headers.items() for seen in server.seen])
    up.popen.kill()
    wait_for(lambda: not is_listening(port), "the end of Envoy")


def test_sigterm_drains(service, fake):
    server = fake(answer=hold_streams)
    up = service(describe([server], keys=KEYS))
    stream = up.open(bearer(ANN), stream=True)
    up.after(up.popen.terminate, "draining")
    refusal = up.send(bearer(ANN))
    assert (refusal.status, json.loads(refusal.body)["error"]["code"]) == (503, "shutting_down")
    server.release.set()
    assert stream.read().endswith(b"[DONE]\n\n")
    assert up.popen.wait(30) == 0


def test_only_the_clients_port_opens_and_only_on_request(tmp_path):
    isolate = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolate, "true"]).returncode:
        pytest.skip("no network namespace can be made")
    code = f"import service; service.listen_openly({str(tmp_path)!r})"
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([*isolate, sys.executable, "-c", code], env=env, check=True, timeout=120)


def test_check_reads_the_example_in_the_manual():
    page = (Path(__file__).parents[2] / "docs/reference/service.md").read_text()
    example = page.split("```yaml\n")[1].split("```")[0]
    shown = subprocess.check_output([usher_binary(), "check", "-"], input=example, text=True)
    assert "at priority 10" in shown and "sk-" not in shown


@pytest.mark.skipif("USHER_LLAMA_SERVER" not in os.environ, reason="llama.cpp is not installed")
def test_the_official_clients_reach_llama_cpp_over_tls(service, own, certificate, tmp_path):
    server_key, tls = tmp_path / "server-key", certificate("usher")
    server_key.write_text("the-engines-own\n")
    flags = ["--metrics", "--api-key-file", server_key, "--ctx-size", 512]
    chat = own(Llama(*flags))
    embedder = own(Llama(*flags, "--embeddings", "--pooling", "mean", name="vectors"))
    text = describe([chat, embedder], aliases={"fast": "smol"}, keys=KEYS)
    up = service(text, f"--server-key-file={server_key}", tls=tls)

    def client(library, key, path):
        kind = openai.OpenAI if library is openai else anthropic.Anthropic
        http_client = library.DefaultHttpxClient(verify=up.trust())
        return kind(base_url=f"https://{up.address}{path}", api_key=key, http_client=http_client)

    of_ann, of_bob = client(openai, ANN, "/v1"), client(anthropic, BOB, "")
    options = {"model": "fast", "messages": HELLO, "max_tokens": 12}
    assert [model.id for model in of_ann.models.list()] == ["fast", "smol", "vectors"]
    chunks = list(of_ann.chat.completions.create(stream=True, temperature=0, **options))
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    with of_bob.messages.stream(extra_body={"temperature": 0}, **options) as stream:
        message = stream.get_final_message()
    assert "Paris" in message.content[0].text
    assert {reply.model for reply in [*chunks, message]} == {"fast"}
    vectors = of_ann.embeddings.with_raw_response.create(model="vectors", input="Hello")
    assert vectors.headers["x-usher-endpoint"] == embedder.address

    with pytest.raises(openai.AuthenticationError, match="missing or unknown"):
        of_ann.with_options(api_key="the-engines-own").chat.completions.create(**options)
    with pytest.raises(anthropic.AuthenticationError, match="missing or unknown"):
        of_bob.with_options(api_key="wrong").messages.create(**options)
