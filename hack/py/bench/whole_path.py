"""What the whole data path costs: `usher up`, beside routers that are their own proxy."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.cost import AGENT, CHAT, Shape, latencies, mock_servers, send, warm_up
from bench.table import Figures, Pickers
from contenders import cpu_seconds, descendants, memory_mib
from load import send_load
from processes import Process, Up, free_port

SHAPES = {
    "path-chat": replace(CHAT, title="chat, counting the proxy too"),
    "path-agent": replace(AGENT, title="agent, counting the proxy too"),
}


class Router(Process):
    """SMG or vllm-router, which take the same flags. Neither logs each request at this level."""

    def __init__(self, command: list[str], servers: list[str]) -> None:
        self.address = f"127.0.0.1:{(port := free_port())}"
        super().__init__(
            *command,
            *("--host=127.0.0.1", f"--port={port}", "--policy=cache_aware", "--log-level=error"),
            *("--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"),
            *("--worker-urls", *(f"http://{server}" for server in servers)),
        )
        self.until(self.has_answered, "the router's first reply")

    def has_answered(self) -> bool:
        """Its port opens before it has found the servers."""
        time.sleep(0.2)
        return bool(send_load(self.address, "--requests=1", "--output-tokens=1")["succeeded"])


def measure(shape: Shape, start: Callable[[], Process], _repeat: int) -> Figures:
    with start() as path:
        time.sleep(1)
        warm_up(shape, path.address)
        pids = [path.popen.pid, *descendants(path.popen.pid)]
        before = [cpu_seconds(pid) for pid in pids]
        report = send(shape, path.address, shape.seconds)
        used = (cpu_seconds(pid) - earlier for pid, earlier in zip(pids, before, strict=True))
        own, *children = (seconds * 1000 / report["succeeded"] for seconds in used)
        figures = {"CPU ms/request": own + sum(children)}
        if isinstance(path, Up):
            figures |= {"of it, usher": own, "of it, Envoy": sum(children)}
        return {**figures, "peak MiB": sum(map(memory_mib, pids)), **latencies(report)}


@contextmanager
def prepare(
    shape: Shape, smg: str | None, vllm_router: str | None, seconds: float | None, page: Path | None
) -> Iterator[Pickers]:
    shape = replace(shape, seconds=seconds or shape.seconds)
    with mock_servers(shape, page) as servers:

        def usher_up() -> Up:
            return Up(*servers, f"--port={free_port()}", f"--metrics-port={free_port()}")

        starts: dict[str, Callable[[], Process]] = {"usher up": usher_up}
        if smg:
            starts["SMG"] = partial(Router, [smg, "launch", "--backend=vllm"], servers)
        if vllm_router:
            starts["vllm-router"] = partial(Router, [vllm_router], servers)
        yield {name: partial(measure, shape, start) for name, start in starts.items()}
