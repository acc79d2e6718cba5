"""Draws docs/speed.svg from `bench --suite --json` records, and prints their table. Needs matplotlib."""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np


def sides(case):
    """`native`'s result, and the fastest peer's. Results come fastest first."""
    ours = next(result for result in case["results"] if result["backend"] == "native")
    return ours, next(result for result in case["results"] if result is not ours)


def ratio(case):
    ours, peer = sides(case)
    return peer["median_seconds"] / ours["median_seconds"]


def print_table(records):
    for cases in zip(*(record["cases"] for record in records), strict=True):
        first, (ours, peer) = cases[0], sides(cases[0])
        cells = [first["name"], f"{first['dtype']} {','.join(map(str, first['shape']))}"]
        cells += [f"{ours['median_seconds'] * 1e6:,.0f}", f"{peer['backend']} {peer['median_seconds'] * 1e6:,.0f}"]
        cells += [*(f"{ratio(case):.2f}" for case in cases), f"{ours['share_of_copy']:.0%}"]
        errors = (
            f"{error:.1f}" if error < 1000 else f"{error:.0e}" for error in (ours["error_eps"], peer["error_eps"])
        )
        print("|", " | ".join([*cells, " / ".join(errors)]), "|")


def draw(records):
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 7), layout="constrained")
    names, height = [case["name"] for case in records[0]["cases"]], 0.8 / len(records)
    for number, record in enumerate(records):
        ratios = [ratio(case) for case in record["cases"]]
        label = f"threads: {record['threads']}, mean {statistics.geometric_mean(ratios):.2f}x"
        axes.barh(np.arange(len(names)) - 0.4 + height * (number + 0.5), ratios, height, label=label)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.4, -0.6))
    axes.set_xlabel("the fastest peer's time over softmaxkit's")
    axes.legend()
    figure.savefig(Path(__file__).parents[1] / "docs/speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    records = [json.loads(Path(path).read_text()) for path in sys.argv[1:]]
    print_table(records)
    draw(records)
