"""TLS on usher's own ports."""

import shutil
import socket
import ssl
from http.client import HTTPSConnection
from pathlib import Path

import pytest

from gateway import chat
from processes import Picker, wait_for


def handshake(port, highest=ssl.TLSVersion.TLSv1_3):
    """The server's certificate, and the cipher suite."""
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.maximum_version = highest
    with context.wrap_socket(socket.create_connection(("127.0.0.1", port))) as connection:
        return ssl.DER_cert_to_PEM_cert(connection.getpeercert(True)), connection.cipher()[0]


def test_a_certificate_is_reloaded_unless_its_key_does_not_fit(certificate, gateway, fake):
    (served, served_key), (new, new_key) = certificate("served"), certificate("new")
    usher = gateway([fake()], "--cert-path", Path(served).parent, "--enable-cert-reload")
    old = Path(served).read_text()
    shutil.copy(new, served)
    usher.picker.expect("keeping the old certificate")
    assert handshake(usher.picker.port)[0] == old
    shutil.copy(new_key, served_key)
    wait_for(
        lambda: handshake(usher.picker.port)[0] == Path(new).read_text(), "the new certificate"
    )
    assert usher.send(chat()).status == 200


def test_a_missing_certificate_is_fatal(tmp_path):
    with pytest.raises(ChildProcessError, match=r"cannot read .*tls\.crt"):
        Picker("--endpoints=", "--cert-path", tmp_path)


def test_versions_and_suites_can_be_narrowed(own):
    suite = "--tls-cipher-suites=TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305"
    picker = own(Picker("--endpoints=", suite))
    assert handshake(picker.port, ssl.TLSVersion.TLSv1_2)[1] == "ECDHE-ECDSA-CHACHA20-POLY1305"
    picker = own(Picker("--endpoints=", "--tls-min-version=VersionTLS13"))
    with pytest.raises(ssl.SSLError):
        handshake(picker.port, ssl.TLSVersion.TLSv1_2)


def test_metrics_can_require_a_client_certificate(own, certificate):
    (served, _), client = certificate("served"), certificate("client")
    flags = ["--metrics-cert-dir", Path(served).parent, "--metrics-client-ca-file", client[0]]
    picker = own(Picker("--endpoints=", *flags))

    def scrape(context):
        connection = HTTPSConnection(picker.metrics_address, context=context, timeout=30)
        connection.request("GET", "/metrics")
        return connection.getresponse().read()

    with pytest.raises(OSError):
        scrape(ssl.create_default_context(cafile=served))
    known = ssl.create_default_context(cafile=served)
    known.load_cert_chain(*client)
    assert b"llm_d_epp_info" in scrape(known)
