"""The share of cells that change when each company gets an invented name: `python swap_names.py rows.jsonl`."""

import argparse
import json
import random
from pathlib import Path

import numpy as np

from answers import read_rows, unit_numbers
from evaluate import count, emit
from metrics import RESAMPLES, resample, share, summarise
from predict import FinSent, Row, add_model_options, check_row, find_mentions, model_options, run_command
from score_tables import interval, table

SYLLABLES = (
    "Bral Cor Dren Fal Gav Hal Kes Lum Mar Nor Pel Quen Sol Tar Vel Wex",
    "a e i o en or",
    "dra mont nix ra tis vex",
)
CHANGED = "changed"


def invent_name(text: str, rng: random.Random) -> str:
    """A name that is not already in the text."""
    name = "".join(rng.choice(part.split()) for part in SYLLABLES)
    while name.lower() in text.lower():
        name += rng.choice(SYLLABLES[-1].split())
    return name


def rename(row: Row, name: str) -> Row:
    """An input row with this name in place of every mention of its company, whether by name, short form or alias."""
    text = row["text"]
    for start, end in reversed(find_mentions(text, row["company"], row.get("aliases") or ())):
        text = text[:start] + name + text[end:]
    return {"company": name, "text": text}


def measure(model: FinSent, rows: list[Row], seed: int) -> Row:
    rng = random.Random(seed)
    pairs = [(row, rename(row, invent_name(row["text"], rng))) for row in rows]
    # A row whose company is not found cannot change, and would only flatter the share.
    if not (pairs := [(row, swapped) for row, swapped in pairs if swapped["text"] != row["text"]]):
        raise ValueError("no row has its company in its text, so there is no name to swap")
    before, after = (
        np.array([[cell["label"] for cell in row["aspects"].values()] for row in model.predict(side)])
        for side in zip(*pairs, strict=True)
    )
    units = unit_numbers([row for row, _ in pairs])
    groups = {
        "all": np.ones(before.shape, bool),
        "with a signal": (before != model.task.no_signal) | (after != model.task.no_signal),
    }
    changed, passages = before != after, units.max() + 1
    measures = {
        (name, CHANGED): share(units[cells.nonzero()[0]], changed[cells], passages)
        for name, cells in groups.items()
        if cells.any()
    }
    return {
        "format_version": 1,
        "rows": len(pairs),
        "rows_without_a_mention": len(rows) - len(pairs),
        "cells": {name: int(cells.sum()) for name, cells in groups.items()},
        "changed_cells": int(changed.sum()),
        "shares": summarise(resample(measures, passages, RESAMPLES, seed)),
        "changed_rows": [
            {"row": row, "swapped": swapped, "before": old.tolist(), "after": new.tolist()}
            for (row, swapped), old, new in zip(pairs, before, after, strict=True)
            if (old != new).any()
        ],
    }


def markdown(report: Row) -> str:
    lines = [
        [name, cells, report["changed_cells"], interval(report["shares"], name, CHANGED)]
        for name, cells in report["cells"].items()
    ]
    counts = f"{report['rows']:,} rows; {report['rows_without_a_mention']:,} more do not name their company.\n\n"
    return counts + table("With invented names", ["Cells", "Count", "Changed", "Share, with its 95% interval"], lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Count the labels that change when companies get invented names.")
    parser.add_argument("rows", nargs="+", type=Path, help="JSONL files of input rows; they need no labels")
    parser.add_argument("--seed", type=count, default=0, help="of the names and the resamples (default: 0)")
    parser.add_argument("--json", action="store_true", help="print JSON, with the rows that changed")
    add_model_options(parser)
    args = parser.parse_args(argv)
    model = FinSent.from_pretrained(**model_options(args))
    if not model.task.company:
        raise ValueError("this model's task has no company, so there is no name to swap")
    report = measure(model, read_rows(args.rows, lambda row: check_row(row, model.task)), args.seed)
    emit(json.dumps(report, indent=2) if args.json else markdown(report))


if __name__ == "__main__":
    run_command(main)
