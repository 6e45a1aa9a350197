"""Draws bar charts from the JSON of hack/bench and of usher simulate."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.table import median
from contenders import PEER

Series = dict[str, dict[str, float]]
BENCH_ROWS = {"usher": "usher, stock config", "usher, own": "usher, own policy", "echo": "echo"}


def draw(series: Series, title: str, path: Path) -> None:
    groups = list(next(iter(series.values())))
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(series)
    for number, (label, values) in enumerate(series.items()):
        places = [groups.index(group) - 0.4 + (number + 0.5) * width for group in values]
        axes.bar(places, list(values.values()), width, label=label)
    axes.set_xticks(range(len(groups)), groups, fontsize=9)
    axes.set_title(title, loc="left")
    axes.set_axisbelow(True)
    axes.grid(axis="y", alpha=0.4)
    figure.legend(loc="outside lower center", ncols=len(series), frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def cpu_ratios(path: Path) -> Series:
    series: Series = {label: {} for label in BENCH_ROWS.values()}
    for shape, runs in json.loads(path.read_text()).items():
        column = next(name for name in runs[PEER][0] if name.startswith("CPU"))
        for row in BENCH_ROWS.keys() & runs.keys():
            series[BENCH_ROWS[row]][shape] = median(runs[PEER], column) / median(runs[row], column)
    return series


def capacity_shares(path: Path) -> Series:
    capacities: Series = {}
    for row in json.loads(path.read_text())["results"]:
        policy = Path(row["policy"]).name.removesuffix(".yaml")
        capacities.setdefault(policy, {})[row["workload"]] = row["capacity"]
    ours = capacities.pop("usher")
    return {
        policy: {workload: 100 * capacity / ours[workload] for workload, capacity in its.items()}
        for policy, its in capacities.items()
    }


def main() -> None:
    bench, simulation, folder = map(Path, sys.argv[1:])
    folder.mkdir(exist_ok=True)
    matplotlib.rcParams["svg.fonttype"] = "none"
    matplotlib.rcParams["svg.hashsalt"] = "usher"
    draw(cpu_ratios(bench), "Times less CPU than the Go picker", folder / "cpu.svg")
    title = "Simulated capacity, in percent of usher's"
    draw(capacity_shares(simulation), title, folder / "capacity.svg")


if __name__ == "__main__":
    main()
