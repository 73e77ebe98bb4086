"""Sum signals into the company x day x aspect table, and write tables that a spreadsheet cannot take for formulas."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from predict import Row, Task, well_formed


def daily_header(task: Task) -> list[str]:
    counts = [name.replace(" ", "_") for name in task.classes]
    return ["company", "ticker", "day", "aspect", "articles", *counts, "mean_score"]


def daily_rows(signals: Iterable[Row], task: Task) -> Iterator[list[object]]:
    """A row for each aspect of each day on which a company had news. Undated articles belong to no day."""
    groups = defaultdict(list)
    for row in signals:
        if row["day"] and row["mentioned"]:
            groups[row["company"], row["day"]].append(row)
    for (company, day), rows in sorted(groups.items()):
        for aspect in task.aspects:
            cells = [row["aspects"][aspect] for row in rows]
            counts = [sum(cell["label"] == name for cell in cells) for name in task.classes]
            mean = round(fmean(cell["score"] for cell in cells), 4)
            yield [company, rows[0].get("ticker"), day, aspect, len(cells), *counts, mean]


def inert(cell: object) -> object:
    """A text cell that opens as a formula would gets an apostrophe before it."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def as_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Text is always quoted, so that a spreadsheet that splits at semicolons cannot start a cell inside it."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([inert(cell) for cell in row] for row in (header, *rows))
    return well_formed(text.getvalue()).encode()
