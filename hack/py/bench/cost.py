"""What a picker costs: CPU, memory and added latency."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from bench.pages import TINY_PAGE, full_page
from bench.table import Figures, Pickers
from contenders import PEER, Compatible, Echo, Measured, Program, config_for, usher
from envoy_proxy import DESTINATION, Envoy, EnvoyConfig
from load import Report, lasting, send_faultless_load
from processes import Mock


@dataclass(frozen=True)
class Shape:
    title: str
    clients: int
    # Generated text takes 4.17 bytes of JSON for each token.
    prompt_tokens: int = 0
    output_tokens: int = 1
    seconds: float = 6
    token_interval: str = "10ms"
    pods: int = 10
    has_full_pages: bool = True
    envoy_workers: int = 1
    flags: tuple[str, ...] = ()


CHAT = Shape("800 B prompts, 100 tokens 10 ms apart, 50 at once", 50, 170, 100)
AGENT = Shape("400 KB prompts, 500 tokens 10 ms apart, 30 at once", 30, 96_000, 500, seconds=10)
LONG = Shape("", 20, 53_000, 16, 4, "0s", flags=("--completions",))
SLOW = Shape("", 300, 170, 8, 12, "1s")
SHAPES = {
    "chat": CHAT,
    "agent": AGENT,
    "agent-tiny": replace(AGENT, title="agent, with tiny metrics pages", has_full_pages=False),
    "prompt": Shape("400 KB prompts, one at a time", 1, 96_000, seconds=4, flags=("--no-stream",)),
    "idle": Shape("100 pods and no traffic", 0, pods=100),
    "long-20": replace(LONG, title="220 KB prompts, instant replies, 20 at once"),
    "long-150": replace(LONG, title="220 KB prompts, instant replies, 150 at once", clients=150),
    "streams-300": replace(SLOW, title="300 slow streams"),
    "streams-3000": replace(SLOW, title="3,000 slow streams", clients=3000),
    "connections": replace(CHAT, title="chat, through two Envoy workers", envoy_workers=2),
}


def send(shape: Shape, address: str, seconds: float, *more: str) -> Report:
    """Prompts share five prefixes, and each ends in a question of its own."""
    return send_faultless_load(
        address,
        *("--prefixes=5", f"--prefix-tokens={shape.prompt_tokens - 20}", "--question-tokens=20"),
        *(f"--output-tokens={shape.output_tokens}", "--spread=0", *shape.flags, *more),
        *(f"--concurrency={shape.clients}", lasting(seconds)),
    )


def warm_up(shape: Shape, address: str, *more: str) -> None:
    brief = replace(shape, clients=min(shape.clients, 10), output_tokens=1)
    send(brief, address, 0.3, *more)


def latencies(report: Report) -> Figures:
    figures = {"whole request ms": report["request_ms"]["p50"]}
    if report["first_token_ms"]:
        figures["first token ms"] = report["first_token_ms"]["p50"]
    return {**figures, "requests/s": report["requests_per_second"]}


def measure_without_picker(shape: Shape, server: str, _repeat: int) -> Figures:
    config = EnvoyConfig(picker_port=1)
    config.bypass_picker()
    header = f"--header={DESTINATION}: {server}"
    with Envoy(config, shape.envoy_workers) as envoy:
        warm_up(shape, envoy.address, header)
        return latencies(send(shape, envoy.address, shape.seconds, header))


def measure(
    shape: Shape, start: Callable[[], Measured], sees_tokens: bool, _repeat: int
) -> Figures:
    with start() as picker:
        config = EnvoyConfig(picker.port, picker.uses_tls)
        config.trust_picker()
        if not sees_tokens:
            config.ext_proc["processing_mode"]["response_body_mode"] = "NONE"
        with Envoy(config, shape.envoy_workers) as envoy:
            time.sleep(1)
            if shape.clients:
                warm_up(shape, envoy.address)
            before = picker.cpu_seconds()
            if not shape.clients:
                time.sleep(shape.seconds)
                cores = (picker.cpu_seconds() - before) / shape.seconds
                return {"CPU ms/s": cores * 1000, "peak MiB": picker.memory_mib()}
            report = send(shape, envoy.address, shape.seconds)
            cpu = (picker.cpu_seconds() - before) / report["succeeded"]
            figures = {"CPU ms/request": cpu * 1000, "peak MiB": picker.memory_mib()}
            if shape.envoy_workers > 1 and (workers := picker.worker_cpu_seconds()):
                figures["busiest thread %"] = 100 * max(workers) / sum(workers)
            return {**figures, **latencies(report)}


def with_added_latency(pickers: Pickers, baseline: Callable[[int], Figures]) -> Pickers:
    """Each repeat's baseline runs first, and the others are set against it."""
    baselines: dict[int, Figures] = {}

    def run_baseline(repeat: int) -> Figures:
        return baselines.setdefault(repeat, baseline(repeat))

    def run(picker: Callable[[int], Figures], repeat: int) -> Figures:
        figures = picker(repeat)
        if repeat in baselines:
            column = "first token ms" if "first token ms" in figures else "whole request ms"
            figures["added ms"] = figures[column] - baselines[repeat][column]
        return figures

    return {"no picker": run_baseline, **{name: partial(run, p) for name, p in pickers.items()}}


@contextmanager
def mock_servers(shape: Shape, page: Path | None) -> Iterator[list[str]]:
    with ExitStack() as stack:
        if not (page and shape.has_full_pages):
            page = Path(stack.enter_context(tempfile.TemporaryDirectory()), "metrics")
            page.write_text(full_page() if shape.has_full_pages else TINY_PAGE)
        flags = (f"--token-interval={shape.token_interval}", f"--metrics-file={page}")
        yield [stack.enter_context(Mock(*flags)).address for _ in range(shape.pods)]


@contextmanager
def prepare(
    usual: Shape,
    peer: Program | None,
    before: list[str],
    seconds: float | None,
    envoy_workers: int | None,
    page: Path | None,
) -> Iterator[Pickers]:
    shape = replace(
        usual, seconds=seconds or usual.seconds, envoy_workers=envoy_workers or usual.envoy_workers
    )
    with mock_servers(shape, page) as servers, config_for(servers) as config:

        def row(program: Program, sees_tokens: bool = True) -> Callable[[int], Figures]:
            return partial(measure, shape, partial(Compatible, program, config), sees_tokens)

        pickers = {"usher": row(usher()), "usher, own": row(usher("--policy=usher"))}
        if usual == CHAT:
            pickers["usher, no batches"] = row(usher("--token-batch-window=0"))
        if usual in (CHAT, AGENT):
            pickers["usher, no tokens"] = row(usher(), sees_tokens=False)
        pickers |= {Path(old).name: row(replace(usher(), binary=old)) for old in before}
        if peer:
            pickers[PEER] = row(peer)
        if shape.clients:
            floor: Pickers = {"echo": partial(measure, shape, partial(Echo, servers), True)}
            baseline = partial(measure_without_picker, shape, servers[0])
            pickers = with_added_latency(floor | pickers, baseline)
        yield pickers
