"""Sends steady traffic through Envoy to four simulated pods, and breaks one thing after another.

A pod that answers wrongly does so for a whole phase; other faults last for half of theirs.
usher and the peer run the upstream charts' stock config with default flags;
"usher, fallbacks" has --policy=usher, fallback lists and Envoy's retries.

`hack/soak --memory` checks usher's bounds on memory instead, and has a --help of its own.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial

from contenders import PEER, Program, usher
from load import lasting, send_load
from measurement import (
    add_common_arguments,
    chosen_among,
    peer_of,
    positive,
    print_rows,
    run_to_the_end,
)
from soak.faults import FAULTS, STAND_INS
from soak.stage import Stage

LOAD = ["--prefixes=12", "--prefix-tokens=1000", "--question-tokens=200", "--output-tokens=30"]
WITH_FALLBACKS = "usher, fallbacks"


@dataclass(frozen=True)
class Phase:
    fault: str
    sent: int
    lost: dict[str, int]
    memory_mib: float


def run_phase(stage: Stage, fault: str, arguments: argparse.Namespace, seed: int) -> Phase:
    stage.choose_next_victim()
    seconds = arguments.seconds
    pace = [f"--rate={arguments.rate}", lasting(seconds), f"--seed={seed}"]
    send = partial(send_load, stage.envoy.address, *LOAD, *pace, "--timeout=3s")
    if fault in STAND_INS:
        # Swapping a pod under load would cut replies, and it could be ejected for that instead.
        with FAULTS[fault](stage):
            report = send()
    else:
        with ThreadPoolExecutor(1) as pool:
            sending = pool.submit(send)
            time.sleep(seconds / 5)
            with FAULTS[fault](stage):
                time.sleep(seconds / 2)
            report = sending.result()
    stage.picker.check_alive()
    sent = report["succeeded"] + report["failed"]
    return Phase(fault, sent, report["errors"], stage.picker.memory_mib("VmRSS"))


def soak(label: str, program: Program, arguments: argparse.Namespace) -> list[Phase]:
    phases = []
    with Stage(program, lists_servers=label == WITH_FALLBACKS) as stage:
        for seed, fault in enumerate((arguments.fault or list(FAULTS)) * arguments.rounds):
            phases.append(phase := run_phase(stage, fault, arguments, seed))
            lost = sum(phase.lost.values())
            print(f"{label}: {fault}: {lost} of {phase.sent} lost, {phase.memory_mib:.0f} MiB")
            for cause, count in phase.lost.items():
                print(f"{count:>10}  {cause}", flush=True)
    return phases


def summarise(results: dict[str, list[Phase]]) -> None:
    def lost(phases: list[Phase], fault: str) -> str:
        chosen = [phase for phase in phases if phase.fault == fault]
        return f"{sum(sum(p.lost.values()) for p in chosen)} of {sum(p.sent for p in chosen)}"

    def memory(phases: list[Phase]) -> str:
        return ", ".join(f"{phases[at].memory_mib:.0f}" for at in (0, len(phases) // 2, -1))

    faults = dict.fromkeys(phase.fault for phases in results.values() for phase in phases)
    rows = [[fault, *(lost(phases, fault) for phases in results.values())] for fault in faults]
    last = ["MiB: first, middle, last", *map(memory, results.values())]
    print_rows("Requests lost", [["", *results], *rows, last])


def main() -> None:
    parser = argparse.ArgumentParser(prog="hack/soak", description=__doc__)
    add_common_arguments(parser)
    parser.add_argument("--seconds", type=positive, default=10, help="of each phase; default: 10")
    parser.add_argument("--rate", type=positive, default=40, help="requests/s; default: 40")
    parser.add_argument("--rounds", type=int, default=1, choices=range(1, 1001), metavar="N")
    parser.add_argument(
        "--fault",
        action="append",
        choices=FAULTS,
        metavar="NAME",
        help=f"repeatable; default: all of {', '.join(FAULTS)}",
    )
    arguments = parser.parse_args()
    programs = {"usher": usher(), WITH_FALLBACKS: usher("--policy=usher", "--fallback-endpoints=2")}
    if peer := peer_of(arguments):
        programs[PEER] = peer
    chosen = chosen_among(programs, arguments)
    results = {label: soak(label, programs[label], arguments) for label in chosen}
    summarise(results)
    if arguments.json:
        plain = {label: [asdict(phase) for phase in phases] for label, phases in results.items()}
        arguments.json.write_text(json.dumps(plain, indent=1))


run_to_the_end(main)
