"""A model server that does what a test tells it, and remembers what it was sent."""

import json
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 11, "completion_tokens": 5}
TOKEN = b'data: {"choices":[{"text":"a"}]}\n\n'


def vllm(waiting=0, running=0, kv=0):
    return (
        f"vllm:num_requests_waiting {waiting}\n"
        f"vllm:num_requests_running {running}\n"
        f"vllm:kv_cache_usage_perc {kv}\n"
    )


@dataclass
class Seen:
    path: str
    headers: Message
    body: bytes


def answer_with_usage(handler):
    try:
        model = json.loads(handler.body)["model"]
    except (ValueError, KeyError, TypeError):
        model = None
    handler.whole(200, json.dumps({"model": model, "usage": USAGE}), "application/json")


def hold(handler):
    """Streams one token, and the rest when the test says so."""
    handler.begin_events()
    handler.chunk(TOKEN)
    handler.server.release.wait(60)
    handler.chunk(b"data: [DONE]\n\n")
    handler.chunk(b"")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.server.connections.append(self.connection)
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        # Unlike usher's own calls, a client's have been given an id.
        if self.path.endswith("/v1/models") and "x-request-id" not in self.headers:
            return self.list_models()
        if "/metrics" not in self.path:
            return self.do_POST()
        self.server.scrapes += 1
        if callable(page := self.server.metrics):
            page(self)
        else:
            self.whole(200, page)

    def list_models(self):
        self.server.lists_asked.append(self.path)
        if self.server.models is None:
            return self.whole(404, "")
        cards = [{"id": m} if isinstance(m, str) else m for m in self.server.models]
        self.whole(200, json.dumps({"object": "list", "data": cards}), "application/json")

    def do_POST(self):
        self.body = self.read_body()
        self.server.seen.append(Seen(self.path, self.headers, self.body))
        self.server.answer(self)

    do_HEAD = do_DELETE = do_POST

    def read_body(self):
        if self.headers["transfer-encoding"] != "chunked":
            return self.rfile.read(int(self.headers["content-length"] or 0))
        chunks = []
        while size := int(self.rfile.readline() or b"0", 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        while self.rfile.readline().strip():
            pass
        return b"".join(chunks)

    def begin(self, status, *headers):
        self.send_response(status)
        for header in [("x-server", self.server.address), *headers]:
            self.send_header(*header)
        self.end_headers()

    def whole(self, status, text, content_type="text/plain"):
        body = text.encode()
        self.begin(status, ("content-type", content_type), ("content-length", len(body)))
        if self.command != "HEAD":
            self.wfile.write(body)

    def begin_events(self, *headers):
        framing = [("content-type", "text/event-stream"), ("transfer-encoding", "chunked")]
        self.begin(200, *framing, *headers)

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


class Fake(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(
        self,
        metrics=None,
        answer=answer_with_usage,
        host="127.0.0.1",
        port=0,
        tls=None,
        models=None,
    ):
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.port = self.server_address[1]
        self.address = f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"
        self.metrics = vllm() if metrics is None else metrics
        self.answer, self.seen, self.scrapes = answer, [], 0
        self.connections, self.models, self.lists_asked = [], models, []
        self.release = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def die(self):
        self.__exit__()
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *_):
        self.release.set()
        self.shutdown()
        self.server_close()
