"""Strains each of usher's bounds on memory, behind a real Envoy, and fails if one is passed.

Each trial starts a picker with two worker threads, which aborts if it maps twice its bound.
Memory is the resident size of the whole process, in MiB.
"""

import argparse
import asyncio
import json
import resource
import socket
import sys
import uuid
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from bench.pages import TINY_PAGE
from contenders import Measured
from envoy_proxy import Envoy, EnvoyConfig
from measurement import print_rows, run_to_the_end
from processes import Picker, Valkey, fetch, usher_binary
from soak.crowd import Crowd, Request, Server, chat

MIB = 1 << 20
PAGE_MIB = 6
RESTING_MIB = 128
SETTLING_SECONDS = 3
# docs/reference/limits.md tells operators to allow this many times --max-buffered-bytes.
BUDGET_FACTOR = 3
SMALL_BUDGET_MIB, DEFAULT_BUDGET_MIB = 64, 512
SMALL_BUDGET = f"--max-buffered-bytes={SMALL_BUDGET_MIB}MiB"
LONG_VIDEOS = {"x-llm-d-video-duration-seconds": "600"}


def config(*plugins: dict[str, object], **more: object) -> str:
    kind = {"apiVersion": "llm-d.ai/v1", "kind": "EndpointPickerConfig"}
    return "--config-text=" + json.dumps({**kind, "plugins": plugins, **more})


QUEUEING = config(
    {"type": "concurrency-detector", "parameters": {"maxConcurrency": 16}},
    featureGates=["flowControl"],
    flowControl={
        "saturationDetector": {"pluginRef": "concurrency-detector"},
        "defaultRequestTTL": "10m",
        "defaultPriorityBand": {"maxRequests": 100_000},
    },
)


def videos(number: int) -> list[object]:
    return [{"video_url": {"url": f"video-{number}-{part}"}} for part in range(4)]


class Capped(Picker, Measured):
    def __init__(self, bound_mib: int, *flags: str) -> None:
        command = ["prlimit", f"--data={2 * bound_mib * MIB}", usher_binary()]
        super().__init__(*flags, "--worker-threads=2", command=command)


@dataclass(frozen=True)
class Figure:
    trial: str
    what: str
    mib: float
    bound_mib: int


class Trial(AsyncExitStack):
    def __init__(self, name: str, scale: int) -> None:
        super().__init__()
        self.name, self.scale, self.server = name, scale, Server()
        self.figures: list[Figure] = []
        self.pickers: list[Capped] = []

    async def start(self, bound_mib: int, *flags: str, pods: int = 1, replicas: int = 1) -> Crowd:
        self.bound_mib = bound_mib
        servers = [await self.enter_async_context(self.server.listening()) for _ in range(pods)]
        flags = (f"--endpoints={','.join(servers)}", *flags)
        for _ in range(replicas):
            picker = await asyncio.to_thread(Capped, bound_mib, *flags)
            self.pickers.append(self.enter_context(picker))
        gateway = EnvoyConfig(self.pickers[0].port)
        gateway.trust_picker()
        return Crowd(self.enter_context(await asyncio.to_thread(Envoy, gateway)).port)

    def note(self, what: str, mib: float, bound_mib: int) -> None:
        self.figures.append(Figure(self.name, what, mib, bound_mib))

    def memory_mib(self, field: str) -> float:
        for picker in self.pickers:
            picker.check_alive()
        return max(picker.memory_mib(field) for picker in self.pickers)

    async def finish(self, crowd: Crowd, *expected: str) -> None:
        """Waits for the replies. A trial whose requests met another fate has shown nothing."""
        print(f"{self.name}: {await crowd.finish()}", flush=True)
        await asyncio.sleep(SETTLING_SECONDS)
        self.note("peak", self.memory_mib("VmHWM"), self.bound_mib)
        self.note(f"{SETTLING_SECONDS} s later", self.memory_mib("VmRSS"), RESTING_MIB)
        if not crowd.statuses[expected[0]] or set(crowd.statuses) - set(expected):
            raise ChildProcessError(f"{self.name}: the requests should all have: {expected}")


async def labels(trial: Trial) -> None:
    """Requests with long, then short, model and tenant names; readers of /metrics that stall."""
    crowd = await trial.start(RESTING_MIB, QUEUEING, pods=4)
    count, tenant = 1200 * trial.scale, "x-llm-d-inference-fairness-id"
    names = [f"{number:x<256}" for number in range(count)]
    await crowd.send(((chat("hi", name), {tenant: name}) for name in names), 16)
    names = [str(uuid.uuid4()) for _ in range(count)]
    await crowd.send(((chat("hi"), {tenant: name}) for name in names), 16)
    await crowd.send(((chat("hi", name), {}) for name in names), 16)

    host, port = (address := trial.pickers[0].metrics_address).split(":")
    for _ in range(12 * trial.scale):
        reader = trial.enter_context(socket.socket())
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.settimeout(60)
        reader.connect((host, int(port)))
        reader.sendall(b"GET /metrics HTTP/1.1\r\nhost: h\r\n\r\n")
        await asyncio.to_thread(reader.recv, 1)
    readers = [asyncio.to_thread(fetch, f"http://{address}/metrics") for _ in range(3)]
    trial.note("the page", max(map(len, await asyncio.gather(*readers))) / MIB, PAGE_MIB)
    await trial.finish(crowd, "got 200")


async def tokenizer(trial: Trial) -> None:
    """Clients with prompts of 4 MiB give up on a tokenizer that reads nothing."""
    deaf = Server()
    deaf.is_open.clear()
    vllm = {"url": f"http://{await trial.enter_async_context(deaf.listening())}", "timeout": "1h"}
    plugins = config(
        {"type": "token-producer", "parameters": {"modelName": "m", "vllm": vllm}},
        {"type": "precise-prefix-cache-producer"},
    )
    crowd = await trial.start(BUDGET_FACTOR * SMALL_BUDGET_MIB, plugins, SMALL_BUDGET)
    crowd.patience = 0.5
    await crowd.send([(chat("a" * 4 * MIB), {})] * 150 * trial.scale, 8)
    await trial.finish(crowd, "gave up", "got 200", "got 429")


async def queued_videos(trial: Trial) -> None:
    """3,000 small requests queue, each with four videos of ten minutes."""
    crowd = await trial.start(BUDGET_FACTOR * SMALL_BUDGET_MIB, QUEUEING, SMALL_BUDGET)
    trial.server.is_open.clear()
    requests = ((chat(videos(number)), LONG_VIDEOS) for number in range(3000 * trial.scale))
    await send_backlog(trial, crowd, requests)


async def tiny_parts(trial: Trial) -> None:
    """Bodies of 16 MiB that are nothing but tiny images, as many at once as the budget takes."""
    crowd = await trial.start(BUDGET_FACTOR * SMALL_BUDGET_MIB, SMALL_BUDGET)
    body = chat([]).replace(b"[]", b"[" + b'{"image":"a"},' * (16 * MIB // 14 - 9) + b'""]')
    await crowd.send([(body, {})] * 4 * trial.scale, 4)
    await trial.finish(crowd, "got 200", "got 429")


async def backlog(trial: Trial) -> None:
    """191 MiB of prompts queue, and drain."""
    crowd = await trial.start(BUDGET_FACTOR * DEFAULT_BUDGET_MIB, QUEUEING)
    trial.server.is_open.clear()
    bodies = (chat(f"{number:<8}" * 25_000) for number in range(1000 * trial.scale))
    await send_backlog(trial, crowd, ((body, {}) for body in bodies))


async def send_backlog(trial: Trial, crowd: Crowd, requests: Iterable[Request]) -> None:
    """Opens the server once every request has reached the queue, or been refused."""
    await crowd.send(requests, 32, waits=False)
    page = f"http://{trial.pickers[0].metrics_address}/metrics"
    enqueues = "llm_d_epp_flow_control_request_enqueue_duration_seconds_count"
    for _ in range(600):
        lines = (await asyncio.to_thread(fetch, page)).splitlines()
        counts = [int(line.split()[-1]) for line in lines if line.startswith(enqueues)]
        if sum(counts) >= len(crowd.clients) - crowd.statuses["got 429"]:
            break
        await asyncio.sleep(0.5)
    trial.server.is_open.set()
    await trial.finish(crowd, "got 200", "got 429")


async def shared_state(trial: Trial) -> None:
    """500 prompts of a million tokens, which fill the stream twice over, and a second replica."""
    store = trial.enter_context(Valkey())
    crowd = await trial.start(RESTING_MIB, f"--shared-state={store.url}", replicas=2)
    prompts = ([f"{number:<8}" * 25_000, *videos(number)] for number in range(500 * trial.scale))
    await crowd.send(((chat(prompt), LONG_VIDEOS) for prompt in prompts), 8)
    await trial.finish(crowd, "got 200")


async def scrapes(trial: Trial) -> None:
    """Fifty endpoints have pages of metrics of 14 MiB."""
    line = 'vllm:request_latency_bucket{le="1",model_name="%s"} 1\n' % ("m" * 100)
    trial.server.page = (line * (14 * MIB // len(line)) + TINY_PAGE).encode()
    crowd = await trial.start(512, pods=(pods := 50 * trial.scale))
    await trial.server.await_scrapes(pods + 100)
    trial.server.page = TINY_PAGE.encode()
    await trial.server.await_scrapes(3 * pods)
    await crowd.send([(chat("hi"), {})], 1)
    await trial.finish(crowd, "got 200")


TRIALS: dict[str, Callable[[Trial], Awaitable[None]]] = {
    trial.__name__.replace("_", "-"): trial
    for trial in [labels, tokenizer, queued_videos, tiny_parts, backlog, shared_state, scrapes]
}


async def run(name: str, scale: int) -> list[Figure]:
    async with Trial(name, scale) as trial:
        await TRIALS[name](trial)
    return trial.figures


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="hack/soak --memory",
        description=__doc__,
        epilog="\n".join(f"{name:<15}{trial.__doc__}" for name, trial in TRIALS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--memory", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--tenfold", action="store_true", help="ten times the load; same bounds")
    parser.add_argument("--trial", action="append", choices=TRIALS, help="default: all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    arguments = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    scale = 10 if arguments.tenfold else 1
    figures = [f for name in arguments.trial or TRIALS for f in asyncio.run(run(name, scale))]
    passed = [figure for figure in figures if figure.mib > figure.bound_mib]
    rows = [
        [f.trial, f.what, f"{f.mib:.1f}", str(f.bound_mib), "TOO MUCH" if f in passed else ""]
        for f in figures
    ]
    print_rows("Memory", [["Trial", "", "MiB", "Bound", ""], *rows])
    if arguments.json:
        arguments.json.write_text(json.dumps([asdict(figure) for figure in figures], indent=1))
    if passed:
        sys.exit(f"error: {len(passed)} of {len(figures)} figures are past their bounds")


run_to_the_end(main)
