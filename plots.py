"""Reliability, confusion and scaling plots. They use no pyplot, and so need no display."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import ConfusionMatrixDisplay

from metrics import Cells, reliability
from predict import Row, atomic, well_formed

plain_text = matplotlib.rc_context({"text.parse_math": False})  # A "$" in a name is not a formula.


def panels(rows: int, columns: int) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(4.6 * columns, 4 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def save(figure: Figure, path: Path) -> None:
    with atomic(path) as file:
        figure.savefig(file, format="png", dpi=120)


def pool_panels(systems: dict[str, dict[str, Cells]]) -> tuple[Figure, list[tuple[matplotlib.axes.Axes, Cells]]]:
    """A row of titled panels for each system, with one panel for each of its pools."""
    figure, grid = panels(len(systems), max(map(len, systems.values())))
    used = []
    for row, (name, pools) in zip(grid, systems.items(), strict=True):
        for axes, (group, pool) in zip(row, pools.items(), strict=False):
            axes.set_title(well_formed(f"{name}: {group}"))
            used.append((axes, pool))
        for axes in row[len(pools) :]:
            axes.set_axis_off()
    return figure, used


@plain_text
def plot_confusion(systems: dict[str, Cells], classes: list[str], path: Path) -> None:
    figure, used = pool_panels({name: cells.groups() for name, cells in systems.items()})
    for axes, pool in used:
        shown = ConfusionMatrixDisplay.from_predictions(
            pool.truth,
            pool.guess,
            labels=range(len(classes)),
            display_labels=classes,
            ax=axes,
            cmap="Blues",
            colorbar=False,
            values_format="d",
        )
        # Shaded by the share of its row, or the commonest class would leave the rest blank.
        shares = shown.confusion_matrix / shown.confusion_matrix.sum(1, keepdims=True).clip(1)
        shown.im_.set(data=shares, clim=(0, 1))
        for text, share in zip(shown.text_.flat, shares.flat, strict=True):
            text.set_color("white" if share > 0.6 else "black")
        axes.set(xlabel="Predicted", ylabel="Key")
    save(figure, path)


@plain_text
def plot_reliability(systems: dict[str, Cells], classes: list[str], path: Path) -> None:
    """Nothing is written if no system has probabilities."""
    with_probs = {
        name: pools
        for name, cells in systems.items()
        if (pools := {group: pool for group, pool in cells.groups().items() if not np.isnan(pool.probs).any()})
    }
    if not with_probs:
        return
    figure, used = pool_panels(with_probs)
    for axes, pool in used:
        axes.plot([0, 1], [0, 1], ":", color="grey")
        for index, name in enumerate(classes):
            axes.plot(*reliability(pool, index), "o-", markersize=4, label=name)
        axes.set(xlabel="Mean probability in the bin", ylabel="Share of the bin with that class")
        axes.legend()
    save(figure, path)


@plain_text
def plot_scaling(points: list[Row], path: Path) -> None:
    """A line for each base, through the mean of the seeds, with each seed as a dot."""
    figure, grid = panels(1, 1)
    figure.set_size_inches(7, 4.5)
    axes = grid[0, 0]
    for base in dict.fromkeys(point["base"] for point in points):
        own = [point for point in points if point["base"] == base]
        (line,) = axes.plot([point["rows"] for point in own], [point["score"] for point in own], "o-", label=base)
        for point in own:
            axes.plot([point["rows"]] * len(point["seeds"]), point["seeds"], ".", color=line.get_color(), alpha=0.4)
    sizes = sorted({point["rows"] for point in points})
    axes.set(xscale="log", xlabel="Training rows", ylabel="Dev macro-F1")
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    save(figure, path)
