"""The suite's chart: the ratios to PyTorch, and how a step grows with tokens and experts."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sections import Row


def draw_ratios(axes: Axes, rows: list[Row]) -> None:
    bars = axes.barh([row["work"] for row in rows], [row["times PyTorch"] for row in rows])
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="grey")
    axes.set(xscale="log", xlabel="times as fast as PyTorch", xmargin=0.1, xlim=(0.5, None))
    axes.invert_yaxis()


def draw_growth(axes: Axes, label: str, rows: list[Row]) -> None:
    sizes = [row[label] for row in rows]
    for column in ("ms", "ms, one thread", "MB"):
        axes.loglog(sizes, [row[column] for row in rows], "o-", label=column)
    axes.set_xticks(sizes, map(str, sizes))
    axes.set_xticks([], minor=True)
    axes.set(xlabel=label, title=f"A training step, by {label}")
    axes.legend()


def draw(tables: dict[str, list[Row]], path: Path) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hyperexpert"})
    figure = Figure(figsize=(9, 7.5), layout="constrained")
    top, bottom = figure.subfigures(2, 1, squeeze=False)[:, 0]
    races = [row for name in ("expert", "flagship", "model") for row in tables.get(name, [])]
    if finished := [row for row in races if row["times PyTorch"]]:
        draw_ratios(top.add_subplot(), finished)
    for place, label in enumerate(("tokens", "experts"), start=1):
        if label in tables:
            draw_growth(bottom.add_subplot(1, 2, place), label, tables[label])
    figure.savefig(path, metadata={"Date": None})
