"""Prints repeated runs as medians and ranges."""

import statistics
from collections.abc import Callable

from contenders import PEER
from measurement import print_rows

Figures = dict[str, float]
Runs = dict[str, list[Figures]]
# Each takes the number of the repeat, and makes one run.
Pickers = dict[str, Callable[[int], Figures]]

# Lower is better in these, so the peer's figure is also given as a multiple of each row's.
COMPARED = ("CPU", "peak", "whole request")


def number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def median(runs: list[Figures], column: str) -> float:
    return statistics.median(run[column] for run in runs)


def cell(all_runs: Runs, label: str, column: str) -> str:
    values = [run[column] for run in all_runs[label] if column in run]
    if not values:
        return "-"
    middle = statistics.median(values)
    text = f"{number(middle)} ({number(min(values))} to {number(max(values))})"
    if PEER in all_runs and label != PEER and column.startswith(COMPARED) and middle > 0:
        text += f" {median(all_runs[PEER], column) / middle:.1f}x"
    return text


def print_table(title: str, runs: Runs) -> None:
    columns = list(dict.fromkeys(c for some in runs.values() for run in some for c in run))
    rows = [["", *columns], *([label, *(cell(runs, label, c) for c in columns)] for label in runs)]
    print_rows(title, rows)
