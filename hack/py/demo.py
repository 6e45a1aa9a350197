"""Simulates agents with and without the hold. Then sends the same conversations by round robin
and through usher, and compares the two."""

import argparse
import itertools
import json
import random
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from urllib.request import Request

from processes import Llama, Mock, Process, Up, direct, usher_binary

WORDS = ["river", "stone", "cloud", "bread", "light", "paper", "north", "green", "music", "table"]


@dataclass(frozen=True)
class Setup:
    title: str
    model: str
    start_server: Callable[[], Process]
    servers: int
    conversations: int
    turns: int
    at_once: int
    document_words: int
    question_words: int
    output_tokens: int


SETUPS = {
    "mock": Setup("simulated servers", "mock", Mock, 4, 24, 6, 8, 4000, 400, 24),
    # On conda-forge's build, 49 new tokens take longer to prefill than 344, which use its BLAS
    # kernels. Questions are long enough for time to follow length, as it does on a GPU.
    "llama.cpp": Setup(
        "llama.cpp servers", "smol", lambda: Llama("--metrics"), 2, 6, 4, 2, 600, 130, 4
    ),
}


@dataclass(frozen=True)
class Result:
    server: str
    first_token_seconds: float
    prompt_tokens: int
    cached_tokens: int


def rounds(setup: Setup) -> Iterator[list[bytes]]:
    """Each round takes every conversation one turn further, in a new order."""
    chance = random.Random(1)

    def message(role: str, words: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(chance.choices(WORDS, k=words))}

    histories = [[message("system", setup.document_words)] for _ in range(setup.conversations)]
    options = {
        "model": setup.model,
        "max_tokens": setup.output_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    for _ in range(setup.turns):
        chance.shuffle(histories)
        for history in histories:
            history.append(message("user", setup.question_words))
        yield [json.dumps({**options, "messages": history}).encode() for history in histories]
        for history in histories:
            history.append(message("assistant", setup.output_tokens))


def ask(address: str, body: bytes) -> Result:
    url = f"http://{address}/v1/chat/completions"
    started, first_token_at = time.monotonic(), None
    with direct.open(
        Request(url, body, {"content-type": "application/json"}), timeout=300
    ) as reply:
        for line in reply:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if first_token_at is None:
                    first_token_at = time.monotonic()
        server = reply.headers.get("x-usher-endpoint", address)
    if first_token_at is None or "usage" not in event:
        raise ConnectionError(f"the reply from {server} was cut short")
    cached = event["usage"]["prompt_tokens_details"]["cached_tokens"]
    return Result(server, first_token_at - started, event["usage"]["prompt_tokens"], cached)


def run_workload(label: str, setup: Setup, addresses: list[str]) -> list[Result]:
    results: list[Result] = []
    total, turn_about = setup.conversations * setup.turns, itertools.cycle(addresses)
    with ThreadPoolExecutor(setup.at_once) as pool:
        for bodies in rounds(setup):
            for result in pool.map(ask, itertools.islice(turn_about, len(bodies)), bodies):
                results.append(result)
                if sys.stdout.isatty():
                    bar = "#" * (30 * len(results) // total)
                    print(f"\r  {label:<12} [{bar:<30}] {len(results)}/{total}", end="", flush=True)
            if not sys.stdout.isatty():
                print(f"  {label:<12} {len(results)}/{total} requests", flush=True)
    print()
    return results


def summary(label: str, results: list[Result], servers: list[str]) -> str:
    counts = Counter(result.server for result in results)
    spread = " ".join(str(counts[server]) for server in servers)
    hit_rate = sum(r.cached_tokens for r in results) / sum(r.prompt_tokens for r in results)
    waits = [result.first_token_seconds * 1000 for result in results]
    figures = (
        statistics.mean(waits),
        statistics.median(waits),
        statistics.quantiles(waits, n=10)[8],
    )
    return f"{label:<14}{spread:<21}{hit_rate:>8.0%}" + "".join(f"{ms:>10.0f} ms" for ms in figures)


def show_the_cliff() -> None:
    print("\nCoding agents on two simulated servers, at a fiftieth of their size and time.")
    print("Once their histories outgrow the caches, each turn evicts another's.")
    print("usher holds such a turn until there is room for it.\n", flush=True)
    flags = ["--sessions=12,24,32,48", "--pods=2", "--scale=0.02", "--duration=40s"]
    command = [usher_binary(), "simulate", "--baseline=no-hold", *flags]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    print(report[report.index("Turns a second") :])


def compare(setup: Setup, stays_up: bool) -> None:
    def start_servers(stack: ExitStack) -> list[str]:
        return [stack.enter_context(setup.start_server()).address for _ in range(setup.servers)]

    print(
        f"\n{setup.conversations} conversations of {setup.turns} turns, {setup.at_once} at a time, "
        f"on {setup.servers} {setup.title} that start cold for each run.\n"
    )
    with ExitStack() as stack:
        servers = start_servers(stack)
        baseline = summary("round robin", run_workload("round robin", setup, servers), servers)
    with ExitStack() as stack:
        servers = start_servers(stack)
        up = stack.enter_context(Up(*servers))
        ours = summary("usher", run_workload("usher", setup, [up.address]), servers)
        print(f"{'':43}{'time to first token':>39}")
        print(f"{'':14}{'requests per server':<21}hit rate{'mean':>13}{'median':>13}{'p90':>13}")
        print(f"{baseline}\n{ours}\n")
        print("Round robin goes straight to the servers; usher's requests pass through Envoy.")
        if stays_up:
            print(f"\n{up.greeting}", flush=True)
            up.popen.wait()
            sys.exit(up.output() if up.popen.returncode else 0)


def main() -> None:
    parser = argparse.ArgumentParser(prog="hack/demo", description=__doc__)
    parser.add_argument("--engine", choices=SETUPS, default="mock", help="default: mock")
    parser.add_argument("--once", action="store_true", help="exit instead of staying up")
    parser.add_argument("--print-engine", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.print_engine:
        return print(arguments.engine)
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    try:
        show_the_cliff()
        compare(SETUPS[arguments.engine], stays_up=not arguments.once)
    except KeyboardInterrupt:
        print()
    except OSError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
