"""CPU of the picker process per streamed token, beside an ext_proc service that only echoes.

50 clients each stream 100 tokens about 10 ms apart, from 10 simulated servers, through Envoy.
"""

import argparse
import json
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from urllib.request import Request

from envoy_proxy import Envoy, EnvoyConfig
from processes import Mock, Picker, Process, direct, free_port

SERVERS, CLIENTS, TOKENS = 10, 50, 100


class Echo(Process):
    def __init__(self, servers: list[str]) -> None:
        self.port = free_port()
        super().__init__(os.environ["USHER_ECHO"], self.port, *servers)


def cpu_seconds(process: Process) -> float:
    threads = Path(f"/proc/{process.popen.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def stream(address: str, number: int) -> None:
    message = {"role": "user", "content": f"{number % 5} " + 'a "quoted" line\n' * 45}
    body = {"model": "mock", "messages": [message], "max_tokens": TOKENS, "stream": True}
    body["stream_options"] = {"include_usage": True}
    request = Request(f"http://{address}/v1/chat/completions", json.dumps(body).encode())
    with direct.open(request, timeout=60) as reply:
        if reply.read().count(b'"delta"') != TOKENS:
            raise ConnectionError("a reply was cut short")


def measure(picker: Echo | Picker, requests: int) -> float:
    """Microseconds of CPU per token."""
    config = EnvoyConfig(picker.port, tls=False)
    del config.picker["health_checks"]
    with picker, Envoy(config) as envoy, ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(stream, [envoy.address] * CLIENTS, range(CLIENTS)))
        before = cpu_seconds(picker)
        list(pool.map(stream, [envoy.address] * requests, range(requests)))
        return (cpu_seconds(picker) - before) / (requests * TOKENS) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(prog="hack/bench", description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--requests", type=int, default=400, help="in each repeat")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        servers = [stack.enter_context(Mock("--speed=0.62")).address for _ in range(SERVERS)]
        flags = ["--endpoints", ",".join(servers), "--secure-serving=false"]
        pickers: dict[str, Callable[[], Echo | Picker]] = {
            "echo (the floor)": lambda: Echo(servers),
            "usher, scraping each second": lambda: Picker(*flags, "--refresh-metrics-interval=1s"),
            "usher, scraping each 50 ms": lambda: Picker(*flags),
        }
        costs: dict[str, list[float]] = {name: [] for name in pickers}
        for repeat in range(arguments.repeats):
            print(f"repeat {repeat + 1} of {arguments.repeats}", flush=True)
            for name, start in pickers.items():
                costs[name].append(measure(start(), arguments.requests))

    floor = statistics.median(next(iter(costs.values())))
    print(f"\n{'':30}{'µs per token':>13}{'range':>15}{'of the floor':>14}")
    for name, runs in costs.items():
        median, spread = statistics.median(runs), f"{min(runs):.1f} to {max(runs):.1f}"
        print(f"{name:<30}{median:>13.1f}{spread:>15}{median / floor:>14.2f}")


if __name__ == "__main__":
    main()
