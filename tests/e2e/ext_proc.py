"""Speaks ext_proc to usher as gateways other than Envoy do."""

import queue
import ssl
from contextlib import ExitStack

import grpc
from envoy.config.core.v3.base_pb2 import Metadata
from envoy.extensions.filters.http.ext_proc.v3.processing_mode_pb2 import ProcessingMode
from envoy.service.ext_proc.v3 import external_processor_pb2 as messages
from envoy.service.ext_proc.v3.external_processor_pb2_grpc import ExternalProcessorStub

DUPLEX = ProcessingMode.FULL_DUPLEX_STREAMED
DESTINATION = "x-gateway-destination-endpoint"


def header_map(as_text, as_bytes=None):
    """A gateway puts each value in `value` or in `raw_value`."""
    raw = [{"key": key, "raw_value": value.encode()} for key, value in (as_bytes or {}).items()]
    return {"headers": raw + [{"key": key, "value": value} for key, value in as_text.items()]}


def changes(answer):
    """The headers that an answer sets, and those that it removes."""
    mutation = answer.response.header_mutation
    given = {option.header.key: option.header.raw_value.decode() for option in mutation.set_headers}
    return given, list(mutation.remove_headers)


class Stream(ExitStack):
    """One gRPC stream, on a TLS connection of its own."""

    def __init__(self, picker):
        super().__init__()
        trust = ssl.get_server_certificate(("127.0.0.1", picker.port)).encode()
        options = [("grpc.ssl_target_name_override", "localhost"), ("grpc.enable_http_proxy", 0)]
        credentials = grpc.ssl_channel_credentials(trust)
        channel = grpc.secure_channel(f"127.0.0.1:{picker.port}", credentials, options)
        self.outgoing = queue.Queue()
        stub = ExternalProcessorStub(self.enter_context(channel))
        self.answers = stub.Process(iter(self.outgoing.get, None), timeout=30)
        self.callback(self.half_close)

    def send(self, **fields):
        self.outgoing.put(messages.ProcessingRequest(**fields))

    def half_close(self):
        self.outgoing.put(None)


class NginxStream(Stream):
    """What cmd/gateway/endpoint_picker.go of NGINX Gateway Fabric sends: no pseudo-headers, the
    body in one message, and then a half-close."""

    def __init__(self, picker, body=None, headers=None):
        super().__init__(picker)
        own = {"x-epp-host": "llm-usher.default", "x-epp-port": "9002"}
        listed = header_map({"content-type": "application/json", **(headers or {}), **own})
        self.send(request_headers={"headers": listed, "end_of_stream": not body})
        if body:
            self.send(request_body={"body": body, "end_of_stream": True})
        self.half_close()

    def verdict(self):
        """The destination, or the status of a refusal. NGINX reads to the stream's end."""
        with self:
            first, *_ = self.answers
        if first.HasField("immediate_response"):
            return first.immediate_response.status.code
        return changes(first.request_headers)[0][DESTINATION]


class AgentgatewayStream(Stream):
    """What agentgateway's http/ext_proc.rs sends for a body of unknown length."""

    def __init__(self, picker, body, headers=None):
        super().__init__(picker)
        pseudo = {":method": "POST", ":scheme": "http", ":authority": "gateway"}
        listed = header_map({**pseudo, ":path": "/v1/chat/completions"}, headers)
        modes = {"request_body_mode": DUPLEX, "response_body_mode": DUPLEX}
        self.send(request_headers={"headers": listed}, protocol_config=modes)
        self.send(request_body={"body": body})
        self.send(request_body={"end_of_stream": True})

    def reply(self, served, body):
        metadata = Metadata()
        metadata.filter_metadata["envoy.lb"][f"{DESTINATION}-served"] = served
        listed = header_map({":status": "200"}, {"content-type": "application/json"})
        self.send(response_headers={"headers": listed}, metadata_context=metadata)
        self.send(response_body={"body": body, "end_of_stream": True}, metadata_context=metadata)
        self.half_close()
