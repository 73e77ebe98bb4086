"""Scores of one system against a key, with bootstrap draws that pair up between systems."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np
from scipy import sparse, stats

from predict import Row

MACRO_F1, ACCURACY, ECE, EVIDENCE = "macro_f1", "accuracy", "ece", "evidence"
MEAN = ("mean", MACRO_F1)
BINS, RESAMPLES = 10, 2000
Measure = Callable[[np.ndarray], np.ndarray]  # From how often each draw holds each unit, (draws, units), to (draws,).
Draws = dict[tuple[str, str], np.ndarray]  # By group and metric: the score itself, and then one for each resample.


@dataclass(frozen=True)
class Cells:
    """A system's answers beside the key's."""

    units: np.ndarray  # (rows,): rows with the same number are resampled together.
    truth: np.ndarray  # (rows, aspects): class numbers, or -1 for no label,
    guess: np.ndarray  # and the same for the system.
    probs: np.ndarray  # (rows, aspects, classes), or NaN.
    found: np.ndarray  # (rows, aspects): 1 where the evidence is the key's, 0 where not, NaN where it is not scored.

    def take(self, rows: np.ndarray) -> Cells:
        return Cells(*(getattr(self, item.name)[rows] for item in fields(self)))

    def pool(self, aspects: slice) -> Cells:
        """These aspects' scored cells, flat. None are scored if the system leaves out an aspect that the key has."""
        keyed, answered = self.truth[:, aspects] >= 0, self.guess[:, aspects] >= 0
        scored = keyed & answered & (answered.any(0) >= keyed.any(0)).all()
        flat = (array[:, aspects][scored] for array in (self.truth, self.guess, self.probs, self.found))
        return Cells(self.units[scored.nonzero()[0]], *flat)

    def groups(self) -> dict[str, Cells]:
        """The two headline pools, where they have cells: every aspect but the last, and the last."""
        pools = {"aspects": self.pool(slice(None, -1)), "overall": self.pool(slice(-1, None))}
        return {name: pool for name, pool in pools.items() if len(pool.truth)}


def tally(
    units: np.ndarray, kinds: np.ndarray, shape: tuple[int, int], values: np.ndarray | None = None
) -> sparse.csr_array:
    """(units, kinds): how many cells of each kind a unit has, or the sum of their values."""
    return sparse.csr_array((np.ones(len(units)) if values is None else values.astype(float), (units, kinds)), shape)


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, np.nan)


def share(units: np.ndarray, hits: np.ndarray, count: int) -> Measure:
    counts = tally(units, hits.astype(int), (count, 2))
    return lambda weights: ratio((totals := weights @ counts)[:, 1], totals.sum(1))


def macro_f1(pool: Cells, count: int) -> Measure:
    """As scikit-learn has it, over the classes that the key or the system uses, but for many resamples at once."""
    classes = pool.probs.shape[1]
    counts = tally(pool.units, pool.truth * classes + pool.guess, (count, classes**2))

    def measure(weights: np.ndarray) -> np.ndarray:
        confusion = (weights @ counts).reshape(-1, classes, classes)
        used = confusion.sum(1) + confusion.sum(2)
        return ratio(np.nansum(ratio(2 * confusion.diagonal(0, 1, 2), used), 1), (used > 0).sum(1))

    return measure


def calibration(pool: Cells, count: int, index: int) -> Callable[[np.ndarray], np.ndarray]:
    """For one class: from weights to (2, draws, bins), each bin's mean probability and its share of true cells.

    Equal probabilities are pooled and shared out over the bins that they span, so the order of rows does not matter.
    """
    levels, ranks = np.unique(pool.probs[:, index], return_inverse=True)
    add_up = partial(tally, pool.units, ranks, (count, len(levels)))
    sizes, hits = add_up(), add_up(pool.truth == index)

    def running(values: np.ndarray) -> np.ndarray:
        return np.pad(values.cumsum(1), ((0, 0), (1, 0)))

    def bins(weights: np.ndarray) -> np.ndarray:
        masses = running(mass := weights @ sizes)
        edges = masses[:, -1:] * np.linspace(0, 1, BINS + 1)
        sums = [
            list(map(np.interp, edges, masses, running(values), strict=True))
            for values in (mass * levels, weights @ hits)
        ]
        return ratio(np.diff(sums), masses[:, -1:] / BINS)

    return bins


def classwise_ece(pool: Cells, count: int) -> Measure:
    curves = [calibration(pool, count, index) for index in range(pool.probs.shape[1])]
    return lambda weights: np.mean([np.abs(np.subtract(*curve(weights))).mean(1) for curve in curves], 0)


def reliability(pool: Cells, index: int) -> np.ndarray:
    """(2, bins): the points of one class's reliability curve."""
    count = pool.units.max() + 1
    return calibration(pool, count, index)(np.ones((1, count)))[:, 0]


def measures(cells: Cells, count: int) -> dict[tuple[str, str], Measure]:
    found = {}
    for name, pool in cells.groups().items():
        found[name, MACRO_F1] = macro_f1(pool, count)
        found[name, ACCURACY] = share(pool.units, pool.truth == pool.guess, count)
        if not np.isnan(pool.probs).any():
            found[name, ECE] = classwise_ece(pool, count)
    if (scored := ~np.isnan(cells.found)).any():
        found["all", EVIDENCE] = share(cells.units[scored.nonzero()[0]], cells.found[scored], count)
    return found


def resample(named: dict[tuple[str, str], Measure], count: int, resamples: int, seed: int) -> Draws:
    """The resamples depend only on the count of units and the seed, so two systems' draws can be subtracted."""

    def statistic(picks: np.ndarray, axis: int = -1) -> np.ndarray:
        weights = np.stack([np.bincount(draw, minlength=count) for draw in np.atleast_2d(picks)]).astype(float)
        return np.array([measure(weights) for measure in named.values()]).reshape(len(named), *picks.shape[:-1])

    scores = statistic(np.arange(count)[None])
    if named and resamples and count > 1:
        batch = max(1, 200_000 // count)  # Bounds the memory.
        result = stats.bootstrap(
            (np.arange(count),), statistic, n_resamples=resamples, batch=batch, method="percentile", rng=seed
        )
        scores = np.hstack([scores, result.bootstrap_distribution])
    return dict(zip(named, scores, strict=True))


def bootstrap(cells: Cells, resamples: int = RESAMPLES, seed: int = 0) -> Draws:
    distinct, units = np.unique(cells.units, return_inverse=True)
    return resample(measures(replace(cells, units=units), len(distinct)), len(distinct), resamples, seed)


def headline(cells: Cells, resamples: int = 0) -> Draws:
    """The macro-F1s, and under `MEAN` their mean: the one number by which epochs, settings and sizes are chosen."""
    draws = {name: values for name, values in bootstrap(cells, resamples).items() if name[1] == MACRO_F1}
    return draws | {MEAN: np.mean(list(draws.values()), 0)}


def difference(first: Draws, second: Draws) -> Draws:
    return {name: first[name] - second[name] for name in first if name in second}


def mean(runs: list[Draws]) -> Draws:
    return {name: np.mean([run[name] for run in runs], 0) for name in runs[0]}


def summarise(draws: Draws) -> Row:
    """Each score with its 95% percentile interval, by group and then by metric."""
    summary: Row = {}
    for (group, metric), values in draws.items():
        defined = values[1:][~np.isnan(values[1:])]  # A resample can miss every cell of a rare group.
        low, high = np.percentile(defined, [2.5, 97.5]).tolist() if len(defined) else (None, None)
        summary.setdefault(group, {})[metric] = {"value": float(values[0]), "low": low, "high": high}
    return summary
