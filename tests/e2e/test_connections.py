"""The names that a gateway may call usher by, and connections that fail."""

import random
import socket
import ssl
from contextlib import suppress

import pytest

from gateway import metric
from grpc_connection import Connection
from processes import Picker, wait_for

ISTIO = "outbound|9002||llama-usher.default.svc.cluster.local"
ERRORS = "usher_connection_errors_total"


@pytest.mark.parametrize("sni", [None, ISTIO, "httproute/default/llama/rule/0", "usher.default"])
def test_any_authority_and_sni_is_served_as_the_header_table_churns(own, sni):
    picker = own(Picker("--endpoints=", f"--secure-serving={bool(sni)}"))
    names = [ISTIO, "httproute/default/llama/rule/0", "|", "a b", "ü^{}", "n" * 5000, "usher:9002"]
    connection, choose = own(Connection(picker.port, sni)), random.Random(1)
    for turn in range(300):
        filler = [(f"x-{turn % 7}", choose.randbytes(choose.randrange(400)).hex())]
        assert connection.is_served(choose.choice(names), filler)
    assert connection.is_served("")
    assert metric(picker.metrics_address, ERRORS) == 0


def await_errors(picker, count, **labels):
    def counted():
        return metric(picker.metrics_address, ERRORS, **labels) == count

    wait_for(counted, f"{count} errors of {labels}")


def say(port, text):
    with socket.create_connection(("127.0.0.1", port), timeout=30) as client:
        client.sendall(text)
        client.shutdown(socket.SHUT_WR)
        with suppress(ConnectionError):
            while client.recv(1024):
                pass


def test_each_failure_is_counted_and_its_kind_is_logged_once(own):
    picker = own(Picker("--endpoints="))
    metrics_port = int(picker.metrics_address.rpartition(":")[2])
    connection = own(Connection(picker.port, ISTIO))
    for port in (picker.port, picker.health_port, metrics_port):
        say(port, b"")
    for _ in range(20):
        say(picker.port, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        say(picker.health_port, b"GET /healthz HTTP/1.1\r\nhost: usher\r\n\r\n")
        assert not connection.is_served(path="no slash")
        with pytest.raises((ssl.SSLError, ConnectionError)):
            Connection(metrics_port, ISTIO)
    assert connection.is_served(ISTIO)

    for port, cause, text in [
        ("ext_proc", "tls", "a plaintext gateway needs --secure-serving=false"),
        ("ext_proc", "stream_reset", "reset with PROTOCOL_ERROR"),
        ("health", "protocol", "this port speaks plaintext HTTP/2"),
        ("metrics", "protocol", "this port speaks plaintext HTTP/1.1"),
    ]:
        await_errors(picker, 20, port=port, cause=cause)
        picker.expect(text)
        assert picker.output().count(text) == 1
    await_errors(picker, 80)


def test_a_client_that_distrusts_the_certificate_is_named_in_the_log(own):
    picker = own(Picker("--endpoints="))
    plain = own(socket.create_connection(("127.0.0.1", picker.port)))
    with pytest.raises(ssl.SSLError):
        ssl.create_default_context().wrap_socket(plain, server_hostname="localhost")
    picker.expect("TLS handshake failed: received fatal alert")


def test_an_endless_header_block_ends_its_connection(own):
    picker = own(Picker("--endpoints=", "--secure-serving=false"))
    connection = own(Connection(picker.port))
    assert connection.is_served()
    with suppress(ConnectionError):
        for kind in [1] + [9] * 100:
            connection.socket.sendall(b"\0\x40\0" + bytes([kind, 0, 0, 0, 0, 3]) + b"\xbe" * 16384)
    await_errors(picker, 1, port="ext_proc", cause="protocol")
