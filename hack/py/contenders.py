"""The pickers that a measurement compares, each behind an Envoy of its own."""

import json
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from string import Template

import yaml

from processes import Process, free_port, is_listening, usher_binary

STOCK = Path(__file__).parents[1] / "peers/stock.yaml"
PEER = "peer"


def cpu_seconds(pid: int) -> float:
    # What clock_getcpuclockid gives on Linux. Unlike /proc, it counts in nanoseconds.
    return time.clock_gettime(~pid << 3 | 2)


def memory_mib(pid: int, field: str = "VmHWM") -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def descendants(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for listed in lists for child in listed.read_text().split()]
    return [each for child in children for each in (child, *descendants(child))]


class Measured(Process):
    """A process that serves ext_proc on `port`."""

    port: int
    uses_tls = True

    def check_alive(self) -> None:
        if self.popen.poll() is not None:
            raise ChildProcessError(f"the picker has ended:\n{self.output()[-2000:]}")

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.popen.pid)

    def memory_mib(self, field: str = "VmHWM") -> float:
        return memory_mib(self.popen.pid, field)

    def worker_cpu_seconds(self) -> list[float]:
        threads = sorted(Path(f"/proc/{self.popen.pid}/task").iterdir())
        workers = [t for t in threads if (t / "comm").read_text().startswith("usher-worker")]
        return [int((t / "schedstat").read_text().split()[0]) / 1e9 for t in workers]


class Echo(Measured):
    uses_tls = False

    def __init__(self, servers: list[str]) -> None:
        self.port = free_port()
        super().__init__(os.environ["USHER_ECHO"], self.port, *servers)
        self.until(lambda: is_listening(self.port), "the echo service")


@dataclass(frozen=True)
class Program:
    """A picker that takes the Go picker's flags and config."""

    binary: str
    flags: tuple[str, ...] = ()


class Compatible(Measured):
    """Has default flags, but for those that stand in for a cluster."""

    def __init__(self, program: Program, config: Path, port: int | None = None) -> None:
        self.port, self.health_port = port or free_port(), free_port()
        self.metrics_address = f"127.0.0.1:{(metrics_port := free_port())}"
        super().__init__(
            program.binary,
            *(f"--config-file={config}", "--pool-name=bench", f"--grpc-port={self.port}"),
            *(f"--grpc-health-port={self.health_port}", f"--metrics-port={metrics_port}"),
            *("--tracing=false", "--metrics-endpoint-auth=false", *program.flags),
        )
        self.until(lambda: is_listening(self.port), "the picker's port")


def usher(*flags: str) -> Program:
    return Program(usher_binary(), ("--bind-address=127.0.0.1", *flags))


@contextmanager
def config_for(servers: list[str], scorers: Path = STOCK, **blanks: object) -> Iterator[Path]:
    """The config `scorers`, with `servers` as its endpoints and its `$blanks` filled in."""
    with tempfile.TemporaryDirectory() as folder:
        endpoints, path = Path(folder, "endpoints.yaml"), Path(folder, "config.yaml")
        pairs = (server.split(":") for server in servers)
        listed = [{"name": f"pod-{port}", "address": ip, "port": port} for ip, port in pairs]
        endpoints.write_text(json.dumps({"endpoints": listed}))
        config = yaml.safe_load(Template(scorers.read_text()).substitute(blanks))
        config["plugins"].append({"type": "file-discovery", "parameters": {"path": str(endpoints)}})
        named = {"pluginRef": "file-discovery"}
        is_v1 = config["apiVersion"] == "llm-d.ai/v1"
        config.setdefault("dataLayer", {})["discovery"] = {"endpoints": named} if is_v1 else named
        path.write_text(json.dumps(config))
        yield path
