"""Each fault holds for as long as its `with` block."""

import json
import random
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from bench.pages import TINY_PAGE
from soak.stage import Stage

TOKEN = b'data: {"choices":[{"index":0,"delta":{"content":"word"}}]}\n\n'
LONGEST_SILENCE_SECONDS = 600


@contextmanager
def killed(stage: Stage) -> Iterator[None]:
    stage.kill_pod()
    yield
    stage.restart_pod()


@contextmanager
def restarted(stage: Stage) -> Iterator[None]:
    stage.kill_pod()
    stage.restart_pod()
    yield


@contextmanager
def hung(stage: Stage) -> Iterator[None]:
    stage.pods[0].popen.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        stage.pods[0].popen.send_signal(signal.SIGCONT)


class Broken(BaseHTTPRequestHandler):
    """Looks idle, and answers every request with `status`."""

    server: "StandIn"
    status = 500
    page = TINY_PAGE

    def log_message(self, *_: object) -> None:
        pass

    def answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self) -> None:
        self.answer(200, self.page.encode())

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"] or 0))
        self.reply()

    def reply(self) -> None:
        self.answer(self.status, b"broken")

    def stream(self, *events: bytes) -> None:
        """The stream ends when the connection closes."""
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.writelines(events)

    def fall_silent(self) -> None:
        """Until the fault ends. The reply is then cut, as by a restart."""
        self.server.is_over.wait(LONGEST_SILENCE_SECONDS)


class WrongModel(Broken):
    status = 404


class Refusing(Broken):
    status = 429


class Loading(Broken):
    """Has opened its port, but answers 503 on every path."""

    status = 503

    def do_GET(self) -> None:
        self.reply()


class StreamingErrors(Broken):
    """As vLLM and SGLang are when a KV transfer fails."""

    def reply(self) -> None:
        self.stream(b'data: {"error":{"code":500}}\n\n', b"data: [DONE]\n\n")


class Silent(Broken):
    def reply(self) -> None:
        self.fall_silent()


class Asleep(Silent):
    page = TINY_PAGE + 'vllm:engine_sleep_state{sleep_state="awake"} 0\n'


class Tokenless(Broken):
    def reply(self) -> None:
        self.stream()
        self.fall_silent()


class Stalling(Broken):
    def reply(self) -> None:
        self.stream(*[TOKEN] * 5)
        self.fall_silent()


class Babbling(Broken):
    """Answers with bytes that are not HTTP, and has such bytes for its metrics."""

    def do_GET(self) -> None:
        self.answer(200, random.randbytes(4096))

    def do_POST(self) -> None:
        self.wfile.write(random.randbytes(4096))


class StandIn(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, port: int, handler: type[Broken]) -> None:
        super().__init__(("127.0.0.1", port), handler)
        self.is_over = threading.Event()

    def handle_error(self, *_: object) -> None:
        pass


@contextmanager
def replaced_by(handler: type[Broken], stage: Stage) -> Iterator[None]:
    with killed(stage), StandIn(stage.victim_port, handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
            server.is_over.set()


@contextmanager
def reloaded(stage: Stage) -> Iterator[None]:
    original = stage.config.read_text()
    changed = json.loads(original)
    changed["schedulingProfiles"][0]["plugins"][0]["weight"] += 1
    stage.config.write_text(json.dumps(changed))
    yield
    stage.config.write_text(original)


@contextmanager
def rolled(stage: Stage) -> Iterator[None]:
    old = stage.picker
    stage.roll_picker()
    yield
    old.until(lambda: old.popen.poll() is not None, "the old picker's end")


STAND_INS: dict[str, type[Broken]] = {
    "pod-answers-500": Broken,
    "pod-answers-404": WrongModel,
    "pod-answers-429": Refusing,
    "pod-streams-errors": StreamingErrors,
    "pod-hung-with-metrics": Silent,
    "pod-sends-no-token": Tokenless,
    "pod-stalls-mid-reply": Stalling,
    "pod-asleep": Asleep,
    "pod-loading": Loading,
    "pod-sends-rubbish": Babbling,
}
FAULTS: dict[str, Callable[[Stage], AbstractContextManager[object]]] = {
    "none": nullcontext,
    "pod-killed": killed,
    "pod-restarted": restarted,
    "pod-hung": hung,
    **{name: partial(replaced_by, handler) for name, handler in STAND_INS.items()},
    "config-reloaded": reloaded,
    "picker-rolled": rolled,
}
