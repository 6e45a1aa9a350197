"""usher behind a real Envoy, as a test's client sees them."""

import json
import socket
from contextlib import ExitStack
from http.client import HTTPConnection
from uuid import uuid4

import h2.connection
import h2.events

from envoy_proxy import Envoy, EnvoyConfig
from processes import Picker, fetch, wait_for

CHAT = "/v1/chat/completions"


def chat(text=None, **fields):
    """A request whose prompt is unlike any other, unless `text` is given."""
    messages = [{"role": "user", "content": text or uuid4().hex * 20}]
    return json.dumps({"model": "m", "messages": messages, **fields}).encode()


def metric(address, name, /, **labels):
    """The sum of the matching series, or None if there are none."""
    wanted = [f'{label}="{value}"' for label, value in labels.items()]
    values = [
        float(line.rpartition(" ")[2])
        for line in fetch(f"http://{address}/metrics").splitlines()
        if line.startswith((f"{name}{{", f"{name} ")) and all(pair in line for pair in wanted)
    ]
    return sum(values) if values else None


def status(picker, query=""):
    return json.loads(fetch(f"http://{picker.metrics_address}/status.json{query}"))


def post_http2(port, path, body, more_headers=(), trailers=None):
    client = h2.connection.H2Connection()
    client.initiate_connection()
    start = {":method": "POST", ":path": path, ":scheme": "http", ":authority": "usher"}
    client.send_headers(1, [*start.items(), *more_headers])
    client.send_data(1, body, end_stream=not trailers)
    if trailers:
        client.send_headers(1, trailers, end_stream=True)
    headers, data = [], b""
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        while True:
            connection.sendall(client.data_to_send())
            received = connection.recv(65536)
            assert received, "the connection was closed"
            for event in client.receive_data(received):
                assert not isinstance(event, h2.events.StreamReset)
                if isinstance(event, h2.events.ResponseReceived):
                    headers = [(name.decode(), value.decode()) for name, value in event.headers]
                elif isinstance(event, h2.events.DataReceived):
                    data += event.data
                elif isinstance(event, h2.events.StreamEnded):
                    return headers, data


def health(picker, service="readiness"):
    message = bytes([0x0A, len(service)]) + service.encode()
    frame = b"\0" + len(message).to_bytes(4, "big") + message
    grpc = [("content-type", "application/grpc")]
    _, reply = post_http2(picker.health_port, "/grpc.health.v1.Health/Check", frame, grpc)
    return ["UNKNOWN", "SERVING", "NOT_SERVING", "SERVICE_UNKNOWN"][reply[-1]]


def await_health(picker, status="SERVING", seconds=30):
    wait_for(lambda: health(picker) == status, status, seconds)


class Gateway(ExitStack):
    threads = None  # For both usher and Envoy, whose every worker opens a connection of its own.

    def __init__(self, servers, *flags, modes=None, edit=None, fallbacks=None, **options):
        super().__init__()
        endpoints = ",".join(getattr(server, "address", server) for server in servers or [])
        if servers is not None:
            flags = (f"--endpoints={endpoints}", *flags)
        if self.threads:
            flags = (f"--worker-threads={self.threads}", *flags)
        with ExitStack() as started:
            self.picker = started.enter_context(Picker(*flags, **options))
            config = EnvoyConfig(self.picker.port, "--secure-serving=false" not in flags, fallbacks)
            config.ext_proc["processing_mode"].update(modes or {})
            if edit:
                edit(config)
            self.envoy = started.enter_context(Envoy(config, self.threads or 1))
            self.enter_context(started.pop_all())

    def connect(self):
        connection = HTTPConnection(self.envoy.address, timeout=30)
        self.callback(connection.close)
        return connection

    def open(self, body=None, path=CHAT, headers=None, method="POST"):
        """Returns once the reply's headers have come."""
        connection = self.connect()
        connection.request(method, path, body, headers or {})
        return connection.getresponse()

    def send(self, *args, **kwargs):
        reply = self.open(*args, **kwargs)
        reply.body = reply.read()
        return reply

    def destinations(self, count=10, **kwargs):
        return {self.send(chat(), **kwargs).headers["x-server"] for _ in range(count)}

    def send_http2(self, body, trailers=None):
        """Returns the reply's headers, as pairs, and its body."""
        return post_http2(self.envoy.port, CHAT, body, trailers=trailers)

    def metric(self, name, /, **labels):
        return metric(self.picker.metrics_address, name, **labels)

    def await_metric(self, name, value, /, **labels):
        wait_for(lambda: self.metric(name, **labels) == value, f"{name}{labels} of {value}", 15)
