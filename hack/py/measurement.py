"""What the commands that measure pickers have in common."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from contenders import Program


def positive(text: str) -> float:
    if not 0 < (value := float(text)) < 1e6:
        raise argparse.ArgumentTypeError("expected a number above zero")
    return value


def program(text: str) -> str:
    if not (os.path.isfile(text) and os.access(text, os.X_OK)):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return os.path.abspath(text)


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # The shell script looks for --peer in full.
    parser.add_argument(
        "--peer", type=program, metavar="BINARY", help="a picker that takes the Go picker's flags"
    )
    parser.add_argument("--only", action="append", metavar="PICKER", help="as the results name it")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every run here")


def peer_of(arguments: argparse.Namespace) -> Program | None:
    return Program(arguments.peer) if arguments.peer else None


def chosen_among(labels: Iterable[str], arguments: argparse.Namespace) -> list[str]:
    known = list(labels)
    if not (chosen := [label for label in known if label in (arguments.only or known)]):
        sys.exit(f"error: --only names none of {known}")
    return chosen


def print_rows(title: str, rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"\n{title}")
    for row in rows:
        print("  " + "   ".join(map(str.ljust, row, widths)).rstrip())
    print(flush=True)


def run_to_the_end(main: Callable[[], None]) -> None:
    """A signal unwinds `main`, so that it stops what it started."""
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        sys.exit(f"error: {error}")
