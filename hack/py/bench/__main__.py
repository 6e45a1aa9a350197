"""Measures pickers behind a real Envoy, in turn, and reports medians and ranges.

usher and the peer run the upstream charts' stock config with default flags; "usher, own" adds
--policy=usher. The floor is a service that only echoes. The path shapes measure `usher up` with its
Envoy, beside routers that are their own proxy. `hack/bench sessions` plays agent sessions instead,
and has options of its own.
"""

import argparse
import json
import sys
from pathlib import Path

from bench import cost, exact, placement, replicas, whole_path
from bench.table import Runs, print_table
from measurement import (
    add_common_arguments,
    chosen_among,
    peer_of,
    positive,
    program,
    run_to_the_end,
)

USUAL = ["chat", "agent", "agent-tiny", "prompt", "idle"]
TITLES = {
    **{name: shape.title for name, shape in cost.SHAPES.items()},
    **{name: shape.title for name, shape in placement.SHAPES.items()},
    **{name: shape.title for name, shape in whole_path.SHAPES.items()},
    **exact.TITLES,
    "replicas": replicas.TITLE,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="hack/bench",
        description=__doc__,
        epilog="shapes:\n" + "\n".join(f"  {name:<16}{title}" for name, title in TITLES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"default: {' '.join(USUAL)}")
    add_common_arguments(parser)
    parser.add_argument(
        "--before",
        type=program,
        action="append",
        default=[],
        metavar="BINARY",
        help="an earlier usher, whose costs get a row under its file's name",
    )
    for flag in ("--smg", "--vllm-router"):
        parser.add_argument(flag, type=program, metavar="BINARY", help="a peer in the path shapes")
    parser.add_argument(
        "--envoy-workers",
        type=int,
        choices=range(1, 65),
        metavar="N",
        help="in the shapes of a picker's cost; default: the shape's own, mostly 1",
    )
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 101), metavar="N")
    parser.add_argument("--seconds", type=positive, help="of each run; default: the shape's own")
    parser.add_argument("--page", type=Path, metavar="FILE", help="a saved scrape for the servers")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.shapes if name not in TITLES]:
        parser.error(f"{unknown[0]!r} is no shape; choose from {', '.join(TITLES)}")
    if arguments.envoy_workers and (fixed := set(arguments.shapes) - set(cost.SHAPES)):
        parser.error(f"--envoy-workers has no effect on {min(fixed)}")
    if (arguments.smg or arguments.vllm_router) and not whole_path.SHAPES.keys() & arguments.shapes:
        parser.error(f"--smg and --vllm-router run only in {' and '.join(whole_path.SHAPES)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    peer = peer_of(arguments)
    results: dict[str, Runs] = {}
    for name in arguments.shapes or USUAL:
        if name in cost.SHAPES:
            setting = cost.prepare(
                cost.SHAPES[name],
                peer,
                arguments.before,
                arguments.seconds,
                arguments.envoy_workers,
                arguments.page,
            )
        elif name in whole_path.SHAPES:
            setting = whole_path.prepare(
                whole_path.SHAPES[name],
                arguments.smg,
                arguments.vllm_router,
                arguments.seconds,
                arguments.page,
            )
        elif name in exact.TITLES:
            setting = exact.prepare(name, peer, arguments.seconds)
        elif name == "replicas":
            setting = replicas.prepare(arguments.seconds)
        else:
            setting = placement.prepare(placement.SHAPES[name], peer, arguments.seconds)
        with setting as pickers:
            chosen = chosen_among(pickers, arguments)
            runs = results[name] = {label: [] for label in chosen}
            for repeat in range(arguments.repeats):
                print(f"{name}: repeat {repeat + 1} of {arguments.repeats}", file=sys.stderr)
                for label in chosen:
                    runs[label].append(pickers[label](repeat))
        workers = f"; Envoy workers: {arguments.envoy_workers}" if arguments.envoy_workers else ""
        print_table(f"{name}: {TITLES[name]}{workers}", runs)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))


run_to_the_end(main)
