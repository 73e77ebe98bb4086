"""Markdown tables of scores."""

import re
from collections.abc import Iterable, Sequence

from metrics import ACCURACY, ECE, EVIDENCE, MACRO_F1
from predict import Row, well_formed

NAMES = {MACRO_F1: "macro-F1", ACCURACY: "accuracy", ECE: "ECE", EVIDENCE: "evidence"}
ABSENT = "n/a"


class Markup(str):
    """Our own text, which needs no escaping."""


def plain(value: object) -> str:
    """A value as Markdown that shows it as it is: a user's field cannot become a link, a tag or another column."""
    if isinstance(value, Markup):
        return value
    if isinstance(value, float):
        return f"{value:.3f}"
    text = f"{value:,}" if isinstance(value, int) else " ".join(well_formed(str(value)).split())
    return re.sub(r"[\\|<>\[\]`*~&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join([f"### {plain(title)}\n", *(f"| {' | '.join(map(plain, line))} |" for line in lines)]) + "\n"


def interval(summary: Row, group: str, metric: str, signed: bool = False) -> Markup:
    """One score of a `metrics.summarise` result."""
    if (score := summary.get(group, {}).get(metric)) is None:
        return Markup(ABSENT)
    value, low, high = (format(score[end] or 0, "+.3f" if signed else ".3f") for end in ("value", "low", "high"))
    return Markup(value if score["low"] is None else f"{value} [{low}, {high}]")


def score_table(
    title: str,
    header: Sequence[str],
    lines: Sequence[tuple[Sequence[object], Row]],
    metrics: Sequence[str],
    signed: bool = False,
) -> str:
    """Each line is its leading values and a summary. Columns that no line has are left out."""
    columns = [
        (group, metric)
        for metric in metrics
        for group in ("aspects", "overall", "all")
        if any(metric in summary.get(group, {}) for _, summary in lines)
    ]
    titles = [f"{group} {NAMES[metric]}".removeprefix("all ") for group, metric in columns]
    rows = [[*lead, *(interval(summary, *column, signed) for column in columns)] for lead, summary in lines]
    return table(title, [*header, *titles], rows) if columns else ""
