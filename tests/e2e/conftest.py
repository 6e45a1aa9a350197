import json
import os
import resource
import shutil
import ssl
import subprocess
from contextlib import ExitStack

import pytest
import yaml

from cluster import Cluster, Namespace
from fakes import Fake
from gateway import Gateway
from processes import Valkey


def pytest_configure():
    """Some tests hold thousands of connections."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@pytest.fixture
def own():
    """Takes charge of a context manager until the test ends."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def fake(own):
    return lambda *args, **kwargs: own(Fake(*args, **kwargs))


@pytest.fixture
def gateway(own):
    return lambda *args, **kwargs: own(Gateway(*args, **kwargs))


@pytest.fixture
def listed(tmp_path):
    """Adds pods, each with its labels, to a config."""

    def add(text, pods):
        entries = [
            {"name": f"pod{n}", "address": "127.0.0.1", "port": pod.port, "labels": labels}
            for n, (pod, labels) in enumerate(pods.items())
        ]
        (path := tmp_path / "endpoints.yaml").write_text(json.dumps({"endpoints": entries}))
        document = yaml.safe_load(text)
        document["plugins"].append({"type": "file-discovery", "parameters": {"path": str(path)}})
        document.setdefault("dataLayer", {})["discovery"] = {"pluginRef": "file-discovery"}
        return json.dumps(document)

    return add


@pytest.fixture(params=[1, 3], ids=["1-thread", "3-threads"])
def each_thread_count(request, monkeypatch):
    monkeypatch.setattr(Gateway, "threads", request.param)


@pytest.fixture
def valkey(own):
    if "USHER_VALKEY" not in os.environ:
        pytest.skip("valkey-server is not installed; hack/test says why")
    return lambda *args, **kwargs: own(Valkey(*args, **kwargs))


@pytest.fixture
def certificate(tmp_path):
    """Makes a self-signed certificate for 127.0.0.1, and returns its path and its key's."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is absent")

    def make(name):
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        command = (
            f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name}"
            " -keyout tls.key -out tls.crt"
            " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
        return str(folder / "tls.crt"), str(folder / "tls.key")

    return make


@pytest.fixture
def mutual_tls(certificate):
    """A server's TLS context, and the parameters with which a plugin can call it."""
    (server_cert, server_key), (client_cert, client_key) = certificate("pod"), certificate("usher")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=client_cert)
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_cert_chain(server_cert, server_key)
    paths = {"caCertPath": server_cert, "clientCertPath": client_cert, "clientKeyPath": client_key}
    return tls, paths


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    if "USHER_KUBERNETES_BIN" not in os.environ:
        pytest.skip("etcd, kube-apiserver and helm are not installed; hack/test says why")
    with Cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture
def space(cluster, tmp_path):
    return Namespace(cluster, tmp_path)
