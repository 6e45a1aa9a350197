"""Measures pickers behind a real Envoy, in turn, and reports medians and ranges.

usher and the peer run the upstream charts' stock config with default flags; "usher, own" adds
--policy=usher. The floor is a service that only echoes.
"""

import argparse
import json
import os
import signal
import sys
from pathlib import Path

from bench import cost, placement
from bench.table import Runs, print_table
from contenders import Program

USUAL = ["chat", "agent", "agent-tiny", "prompt", "idle"]


def parse_arguments() -> argparse.Namespace:
    shapes: dict[str, cost.Shape | placement.Shape] = {**cost.SHAPES, **placement.SHAPES}
    parser = argparse.ArgumentParser(
        prog="hack/bench",
        description=__doc__,
        epilog="shapes:\n" + "\n".join(f"  {name:<16}{s.title}" for name, s in shapes.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"default: {' '.join(USUAL)}")
    parser.add_argument("--peer", metavar="BINARY", help="a picker with the Go picker's flags")
    parser.add_argument("--repeats", type=int, default=3, help="default: 3")
    parser.add_argument("--seconds", type=float, help="of each run; default: the shape's own")
    parser.add_argument("--only", action="append", metavar="PICKER", help="a row's name")
    parser.add_argument("--page", type=Path, metavar="FILE", help="a saved scrape for the servers")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every run here")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.shapes if name not in shapes]:
        parser.error(f"{unknown[0]!r} is no shape; choose from {', '.join(shapes)}")
    if arguments.repeats < 1 or (arguments.seconds is not None and arguments.seconds <= 0):
        parser.error("--repeats and --seconds must be above zero")
    if arguments.peer and not os.access(arguments.peer, os.X_OK):
        parser.error(f"--peer {arguments.peer} is not a program")
    return arguments


def measure_all(arguments: argparse.Namespace) -> None:
    peer = Program(os.path.abspath(arguments.peer)) if arguments.peer else None
    results: dict[str, Runs] = {}
    for name in arguments.shapes or USUAL:
        if name in cost.SHAPES:
            title = cost.SHAPES[name].title
            setting = cost.prepare(cost.SHAPES[name], peer, arguments.seconds, arguments.page)
        else:
            title = placement.SHAPES[name].title
            setting = placement.prepare(placement.SHAPES[name], peer, arguments.seconds)
        with setting as pickers:
            chosen = [label for label in pickers if label in (arguments.only or pickers)]
            runs = results[name] = {label: [] for label in chosen}
            for repeat in range(arguments.repeats):
                print(f"{name}: repeat {repeat + 1} of {arguments.repeats}", file=sys.stderr)
                for label in chosen:
                    runs[label].append(pickers[label](repeat))
        print_table(f"{name}: {title}", runs)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))


def main() -> None:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        measure_all(arguments)
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        sys.exit(f"error: {error}")


main()
