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
    """Looks idle, and answers every request with 500."""

    def log_message(self, *_: object) -> None:
        pass

    def answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self) -> None:
        self.answer(200, TINY_PAGE.encode())

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"] or 0))
        self.answer(500, b"broken")


class Babbling(Broken):
    """Answers with bytes that are not HTTP, and has such bytes for its metrics."""

    def do_GET(self) -> None:
        self.answer(200, random.randbytes(4096))

    def do_POST(self) -> None:
        self.wfile.write(random.randbytes(4096))


class QuietServer(ThreadingHTTPServer):
    def handle_error(self, *_: object) -> None:
        pass


@contextmanager
def replaced_by(handler: type[Broken], stage: Stage) -> Iterator[None]:
    with killed(stage), QuietServer(("127.0.0.1", stage.victim_port), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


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


FAULTS: dict[str, Callable[[Stage], AbstractContextManager[object]]] = {
    "none": nullcontext,
    "pod-killed": killed,
    "pod-restarted": restarted,
    "pod-hung": hung,
    "pod-answers-500": partial(replaced_by, Broken),
    "pod-sends-rubbish": partial(replaced_by, Babbling),
    "config-reloaded": reloaded,
    "picker-rolled": rolled,
}
