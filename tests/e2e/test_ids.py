"""Requests that name something which only one server has."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from uuid import uuid4

import openai
import pytest

from gateway import chat
from test_replicas import CONNECTED, Fleet

ID = re.compile(r"(?:resp|file|conv|msg|chatcmpl)[-_][0-9a-f]{16}|(?<=\")[0-9a-f]{32}(?=\")")


def keeper():
    """Answers as an engine that keeps what it makes, and knows no other engine's ids."""
    kept = set()

    def issue(prefix):
        kept.add(new := prefix + uuid4().hex[: 16 if prefix else 32])
        return new

    def answer(handler):
        named = ID.findall(handler.path + " " + handler.body.decode())
        if not kept.issuperset(named):
            error = {"error": {"message": "No such id here."}}
            return handler.whole(404, json.dumps(error), "application/json")
        route = handler.path.split("?")[0].split("/")[-1]
        prefixes = {"responses": "resp_", "files": "file-", "conversations": "conv_"}
        made = {"id": issue(prefixes.get(route, "chatcmpl-")), "output": [{"id": issue("msg_")}]}
        if b'"stream":true' not in handler.body:
            reply = issue("") if route == "open_session" else made
            return handler.whole(200, json.dumps(reply), "application/json")
        handler.begin_events()
        event = f"data: {json.dumps({'type': 'response.completed', 'response': made})}\n\n"
        cut = event.index("resp_") + 9
        for part in [event[:cut], event[cut:], ""]:
            handler.chunk(part.encode())

    return answer


@pytest.fixture
def servers(fake):
    return [fake(answer=keeper()) for _ in range(3)]


def client_of(address):
    return openai.OpenAI(base_url=f"http://{address}/v1", api_key="none", max_retries=0)


def respond(client, **fields):
    return client.responses.create(**{"model": "m", "input": uuid4().hex[:9] * 50, **fields})


def test_the_openai_client_finds_what_it_made(servers, gateway):
    client = client_of(gateway(servers).envoy.address)
    for _ in range(10):
        (streamed,) = respond(client, stream=True)
        second = respond(client, previous_response_id=streamed.response.id)
        respond(client, input=[{"type": "item_reference", "id": second.output[0].id}])
        client.responses.retrieve(second.id)
        client.responses.cancel(second.id)
        client.responses.delete(second.id)
        respond(client, conversation={"id": client.conversations.create().id})
        file = client.files.create(file=("notes.txt", b"text"), purpose="user_data")
        content = [{"type": "file", "file": {"file_id": file.id}}]
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": content}])
        client.files.list(after=file.id)
    assert all(server.seen for server in servers)


def test_sglangs_sessions_and_aborts_are_followed(servers, gateway):
    usher = gateway(servers)
    for _ in range(10):
        session = json.loads(usher.send(b'{"capacity_of_str_len": 9}', "/open_session").body)
        turn = {"text": "Hi", "session_params": {"id": session, "offset": 0}}
        running = json.loads(usher.send(chat()).body)["id"]
        for path, body in [
            ("/generate", turn),
            ("/close_session", {"session_id": session}),
            ("/abort_request", {"rid": running}),
        ]:
            assert usher.send(json.dumps(body), path).status == 200


def test_once_the_issuer_has_gone_an_engines_own_error_is_passed_on(servers, gateway):
    usher = gateway(servers)
    client = client_of(usher.envoy.address)
    first = client.responses.with_raw_response.create(model="m", input="Hi")
    next(s for s in servers if s.address == first.headers["x-server"]).die()
    usher.await_metric("usher_endpoints_set_aside", 1, reason="unreachable")
    with pytest.raises(openai.NotFoundError, match="No such id here"):
        respond(client, previous_response_id=first.parse().id)


def test_a_server_that_has_lost_its_ids_is_not_ejected_for_that(servers, gateway):
    usher = gateway(servers)
    client = client_of(usher.envoy.address)
    made = [client.responses.with_raw_response.create(model="m", input=str(n)) for n in range(60)]
    restarted = max(servers, key=lambda server: len(server.seen))
    restarted.answer = keeper()
    for reply in sorted(made, key=lambda reply: reply.headers["x-server"] == restarted.address):
        body = {"model": "m", "input": str(uuid4()), "previous_response_id": reply.parse().id}
        is_lost = reply.headers["x-server"] == restarted.address
        assert usher.send(json.dumps(body), "/v1/responses").status == (404 if is_lost else 200)
    assert usher.metric("usher_endpoints_set_aside") == 0


def test_following_can_be_turned_off(servers, gateway):
    usher = gateway(servers, "--follow-ids=false")
    path = "/v1/responses/" + respond(client_of(usher.envoy.address)).id
    assert {usher.send(method="GET", path=path).status for _ in range(40)} == {200, 404}


def test_replicas_share_ids(servers, own, valkey):
    fleet = Fleet(own, servers, f"--shared-state={valkey().url}")
    fleet.await_all(CONNECTED, 1)

    def converse(_):
        client = client_of(fleet.envoy.address)
        last = respond(client)
        for _ in range(6):
            last = respond(client, previous_response_id=last.id)
            client.responses.retrieve(last.id)

    with ThreadPoolExecutor() as threads:
        list(threads.map(converse, range(4)))
    assert all(fleet.metrics("usher_shared_state_events_total", result="published"))
    unknown = HTTPConnection(fleet.envoy.address, timeout=30)
    unknown.request("GET", "/v1/responses/resp_0123456789abcdef")
    assert unknown.getresponse().status == 404
    unknown.close()
