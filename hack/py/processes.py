"""Child processes that are stopped when their `with` block ends."""

import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
P = TypeVar("P", bound="Process")

ANY_PORTS = [
    "--bind-address=127.0.0.1",
    "--grpc-port=0",
    "--grpc-health-port=0",
    "--metrics-port=0",
]

# Everything here is on loopback, whatever proxy the environment names.
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(check: Callable[[], T | None], what: str, seconds: float = 30) -> T:
    deadline = time.monotonic() + seconds
    while not (result := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"no {what} within {seconds} s")
        time.sleep(0.02)
    return result


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def fetch(url: str) -> str:
    with direct.open(url, timeout=10) as reply:
        return str(reply.read().decode())


class Process:
    address: str  # Set by those that serve HTTP.

    def __init__(
        self, *command: object, cwd: str | None = None, env: dict[str, str] | None = None
    ) -> None:
        self.log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed in __exit__)
        self.popen = subprocess.Popen(
            [str(word) for word in command],
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=subprocess.STDOUT,
        )

    def __enter__(self: P) -> P:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        output = self.output()
        self.log.close()
        # A panic ends only its own stream, so nothing else need show it.
        if " panicked at " in output:
            raise ChildProcessError(f"it panicked:\n{output}")

    def output(self) -> str:
        descriptor = self.log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def until(self, check: Callable[[], T | None], what: str) -> T:
        """Waits for `check`. If that fails, stops the process and shows what it printed."""

        def check_while_alive() -> T | None:
            has_ended = self.popen.poll() is not None
            if not (result := check()) and has_ended:
                raise ChildProcessError(f"it ended with status {self.popen.returncode}")
            return result

        try:
            return wait_for(check_while_alive, what, seconds=60)
        except OSError as error:
            self.stop()
            raise ChildProcessError(f"waiting for {what}: {error}\n{self.output()}") from error

    def expect(self, pattern: str) -> re.Match[str]:
        return self.until(lambda: re.search(pattern, self.output()), f"output {pattern!r}")

    def stop(self) -> None:
        self.popen.send_signal(signal.SIGINT)
        try:
            self.popen.wait(5)
        except subprocess.TimeoutExpired:
            self.popen.kill()
            self.popen.wait()


def usher_binary() -> str:
    return os.environ["USHER_BINARY"]


class Mock(Process):
    def __init__(self, *flags: object) -> None:
        super().__init__(usher_binary(), "mock", "--port=0", *flags)
        self.address = self.expect(r"http://(\S+)\n")[1]


class Llama(Process):
    def __init__(self, *flags: object, name: str = "smol") -> None:
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        super().__init__(
            os.environ["USHER_LLAMA_SERVER"],
            *("--model", os.environ["USHER_LLAMA_MODEL"], "--alias", name, "--offline"),
            *("--host", "127.0.0.1", "--port", port, "--threads", 1, "--threads-http", 64),
            *("--parallel", 2, "--ctx-size", 8192, *flags),
        )
        self.until(self.is_loaded, "a loaded model")

    def is_loaded(self) -> bool:
        try:
            return "ok" in fetch(f"http://{self.address}/health")
        except OSError:
            return False


class Valkey(Process):
    def __init__(self, *flags: object, port: int | None = None) -> None:
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        settings = ["--bind", "127.0.0.1", "--port", self.port, "--save", ""]
        super().__init__(os.environ["USHER_VALKEY"], *settings, *flags)
        self.expect("Ready to accept connections")

    def call(self, *words: str) -> str:
        """The start of the reply, as it is on the wire."""
        with socket.create_connection(("127.0.0.1", self.port), timeout=10) as connection:
            connection.sendall(" ".join(words).encode() + b"\r\n")
            return connection.recv(1 << 16).decode(errors="replace").strip()


class Up(Process):
    def __init__(self, *arguments: object, cwd: str | None = None) -> None:
        super().__init__(usher_binary(), "up", *arguments, cwd=cwd)
        found = self.expect(r"(?s)usher is ready at https?://(\S+)/v1.*at http://(\S+)/metrics.*\n")
        self.greeting, self.address, self.metrics_address = found[0], found[1], found[2]


class Picker(Process):
    """usher alone, on free ports of loopback."""

    def __init__(
        self,
        *flags: object,
        env: dict[str, str] | None = None,
        command: list[str] | None = None,
        port: int = 0,
    ) -> None:
        program = command or [usher_binary()]
        ports = [*ANY_PORTS, f"--grpc-port={port}"] if port else ANY_PORTS
        super().__init__(*program, *flags, *ports, "--log-format=json", env=env)
        serving = json.loads(self.expect(r'.*"message":"serving".*\n')[0])
        self.port = int(serving["grpc"].rpartition(":")[2])
        self.health_port = int(serving["health"].rpartition(":")[2])
        self.metrics_address = str(serving["metrics"])
