"""Plays scaled-down agent sessions through a real Envoy, on servers that run the engine model.

Each picker starts cold, and is judged from the twentieth second. usher and the peer run the
upstream charts' stock config; "usher, own" adds --policy=usher, with and without the hold.
The peer also runs its session gate, which is told each session.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import yaml

from bench.table import Figures, Runs, print_table
from contenders import PEER, STOCK, Compatible, Program, config_for, usher
from envoy_proxy import Envoy, EnvoyConfig
from load import lasting, send_load
from measurement import add_common_arguments, chosen_among, peer_of, positive, run_to_the_end
from processes import Mock

GATE = STOCK.with_name("thunder.yaml")
MAX_HOLD_SECONDS = 240


def counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",")]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="hack/sessions", description=__doc__)
    add_common_arguments(parser)
    add = parser.add_argument
    add("--sessions", type=counts, default=[16, 44], metavar="N,...", help="default: 16,44")
    add("--trace", type=Path, metavar="FILE", help="recorded sessions; default: generated ones")
    add("--max-pause", metavar="DURATION", help="before scaling; default: 60s")
    add("--scale", type=positive, default=0.1, help="of sizes and times; default: 0.1")
    add("--pods", type=int, default=2, choices=range(1, 65), metavar="N", help="default: 2")
    add("--kv-tokens", metavar="N", help="of each rank, before scaling; default: 1000000")
    add("--host-tier", metavar="TIMES", help="host memory of this many times each KV cache")
    add("--ranks", metavar="N", help="data-parallel ranks in each pod")
    add("--bytes-per-token", metavar="N", help="default: 4")
    add("--no-cached-tokens", action="store_true", help="as vLLM by default; hides the hit rate")
    add("--peer-config", type=Path, default=STOCK, metavar="FILE", help="in place of the stock one")
    add("--timeout", metavar="DURATION", help="after which a client gives a turn up; not scaled")
    add("--warm-up", type=positive, default=20, metavar="SECONDS", help="default: 20")
    add("--seconds", type=positive, default=60, help="that are judged after that; default: 60")
    add("--repeats", type=int, default=1, choices=range(1, 101), metavar="N")
    return parser.parse_args()


def passed_on(arguments: argparse.Namespace, *names: str) -> list[str]:
    values = {name: getattr(arguments, name.replace("-", "_")) for name in names}
    given = {name: value for name, value in values.items() if value}
    return [f"--{name}" + ("" if value is True else f"={value}") for name, value in given.items()]


def measure(
    arguments: argparse.Namespace, program: Program, scorers: Path, sessions: int, seed: int
) -> Figures:
    sizes = passed_on(arguments, "scale", "bytes-per-token")
    engine = passed_on(arguments, "kv-tokens", "host-tier", "ranks", "no-cached-tokens")
    with ExitStack() as stack:
        mocks = [stack.enter_context(Mock(*sizes, *engine)) for _ in range(arguments.pods)]
        config = stack.enter_context(config_for([mock.address for mock in mocks], scorers))
        gateway = EnvoyConfig(stack.enter_context(Compatible(program, config)).port)
        gateway.trust_picker()
        address = stack.enter_context(Envoy(gateway)).address
        time.sleep(1)
        [result] = send_load(
            address,
            *(f"--sessions={sessions}", f"--seed={seed}", *sizes),
            *passed_on(arguments, "trace", "max-pause", "timeout"),
            "--session-header=x-session-id",
            f"--measure-after={arguments.warm_up * 1000:.0f}ms",
            lasting(arguments.warm_up + arguments.seconds),
        )["results"]
    if not result["turns"]:
        raise ChildProcessError(f"no turn succeeded in the judged time: {result['errors']}")
    hits = {} if result["hit_rate"] is None else {"hit rate %": result["hit_rate"] * 100}
    return {
        "turns/s": result["turns_per_second"],
        **hits,
        "first token: p50 ms": result["first_token_ms"]["p50"],
        "p99 ms": result["first_token_ms"]["p99"],
        "failed": result["failed"],
    }


def write_scaled_gate(path: Path, scale: float) -> Path:
    config = yaml.safe_load(GATE.read_text())
    [gate] = (each["parameters"] for each in config["plugins"] if each["type"] == "thunder-agent")
    for name in ["idleLeaseSeconds", "headWaitStarvationMs"]:
        gate[name] = max(1, round(gate[name] * scale))
    path.write_text(json.dumps(config))
    return path


def compare(arguments: argparse.Namespace, gate: Path) -> None:
    max_hold = f"--max-hold={MAX_HOLD_SECONDS * arguments.scale * 1000:.0f}ms"
    pickers = {
        "usher, own": (usher("--policy=usher", max_hold), STOCK),
        "usher, no hold": (usher("--policy=usher", "--max-hold=0"), STOCK),
        "usher": (usher(), STOCK),
    }
    if peer := peer_of(arguments):
        pickers[PEER] = (peer, arguments.peer_config)
        pickers[f"{PEER}, gate"] = (Program(peer.binary, ("--allow-experimental-plugins",)), gate)
    chosen = chosen_among(pickers, arguments)
    results: dict[int, Runs] = {}
    for sessions in arguments.sessions:
        runs = results[sessions] = {label: [] for label in chosen}
        for seed in range(1, arguments.repeats + 1):
            for label in chosen:
                print(f"{sessions} sessions, repeat {seed}: {label}", file=sys.stderr)
                runs[label].append(measure(arguments, *pickers[label], sessions, seed))
        print_table(f"{sessions} sessions on {arguments.pods} simulated servers", runs)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        compare(arguments, write_scaled_gate(Path(folder, "gate.yaml"), arguments.scale))


run_to_the_end(main)
