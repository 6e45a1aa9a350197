"""`usher up --file`, as its operator and its clients see it."""

import ssl
import subprocess
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path

import yaml

from fakes import Fake
from gateway import CHAT, chat
from processes import Up, free_port, usher_binary

ANN, BOB = "ann-0123456789abcdef", "bob-0123456789abcdef"
KEYS = [{"tenant": "ann", "key": ANN}, {"tenant": "bob", "key": BOB}]


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def describe(servers, **rest):
    return yaml.safe_dump({"servers": [s.address for s in servers], **rest}, sort_keys=False)


class Service(Up):
    def __init__(self, folder, text, *flags, tls=None):
        self.file, self.authority = Path(folder) / "service.yaml", tls and tls[0]
        self.save(text)
        flags += (f"--tls-cert={tls[0]}", f"--tls-key={tls[1]}") if tls else ()
        super().__init__(f"--file={self.file}", f"--port={free_port()}", *flags)

    def save(self, text, encoding="utf-8"):
        """As editors do, by a rename."""
        draft = self.file.with_suffix(".draft")
        draft.touch(0o600)
        draft.write_bytes(text.encode(encoding))
        draft.replace(self.file)

    def after(self, action, words):
        """Does something, and returns the log from then until it has these words."""
        start = len(self.output())
        action()
        self.until(lambda: words in self.output()[start:], repr(words))
        return self.output()[start:]

    def edit(self, text, words="edit in force", encoding="utf-8"):
        return self.after(lambda: self.save(text, encoding), words)

    def connect(self):
        if not self.authority:
            return HTTPConnection(self.address, timeout=30)
        return HTTPSConnection(self.address, timeout=30, context=self.trust())

    def trust(self):
        return ssl.create_default_context(cafile=self.authority)

    def open(self, headers=None, connection=None, **fields):
        """Returns once the reply's headers have come."""
        connection = connection or self.connect()
        connection.request("POST", CHAT, chat(**fields), headers or {})
        return connection.getresponse()

    def send(self, *args, **kwargs):
        reply = self.open(*args, **kwargs)
        reply.body = reply.read()
        return reply

    def children(self):
        """Each child's command line, by its id."""
        ids = Path(f"/proc/{self.popen.pid}/task/{self.popen.pid}/children").read_text().split()
        return {int(pid): Path(f"/proc/{pid}/cmdline").read_text() for pid in ids}

    def envoy_id(self):
        [pid] = [pid for pid, words in self.children().items() if "--concurrency" in words]
        return pid


def listen_openly(folder):
    """Runs in a network namespace, where 127.0.0.2 stands for another interface."""
    command = [usher_binary(), "up", "127.0.0.1:1", "--host=0.0.0.0"]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert refused.returncode == 1 and "--allow-no-keys" in refused.stderr
    flags = ["--host=0.0.0.0", "--allow-no-keys"]
    with Fake() as server, Service(folder, describe([server]), *flags) as up:
        up.address = up.address.replace("0.0.0.0", "127.0.0.2")
        assert up.send().status == 200
        sockets = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        listening = [local for _, local, _, state, *_ in sockets if state == "0A"]
        assert sum(not local.startswith("0100007F:") for local in listening) == 1
