"""Score predictions against a key: `python evaluate.py key.jsonl predictions.jsonl [NAME=other.jsonl ...]`."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sklearn.metrics import confusion_matrix, f1_score, precision_recall_fscore_support

from answers import Key, read_labelled, read_predictions
from metrics import ACCURACY, ECE, EVIDENCE, MACRO_F1, RESAMPLES, Cells, bootstrap, difference, summarise
from predict import Row, Task, run_command
from recipe import read_task
from score_tables import ABSENT, score_table, table

SECOND = "second labelling"
PLOTS = ("confusion.png", "reliability.png")


def compare(key: Key, systems: dict[str, Cells], rows: np.ndarray, resamples: int, seed: int) -> Row:
    """Each system's scores on some rows, and the first system's lead over each of the others."""
    draws = {name: bootstrap(cells.take(rows), resamples, seed) for name, cells in systems.items()}
    first, *others = (name for name in systems if name != SECOND)
    return {
        "rows": int(rows.sum()),
        "units": len(set(key.units[rows])),
        "scores": {name: summarise(own) for name, own in draws.items()},
        "differences": {f"{first} minus {name}": summarise(difference(draws[first], draws[name])) for name in others},
    }


def by_class(pool: Cells, task: Task) -> Row:
    labels = list(range(len(task.classes)))
    columns = precision_recall_fscore_support(pool.truth, pool.guess, labels=labels, average=None, zero_division=np.nan)
    confusion = confusion_matrix(pool.truth, pool.guess, labels=labels)
    return {
        name: {
            "precision": None if np.isnan(precision) else float(precision),
            "recall": None if np.isnan(recall) else float(recall),
            "f1": None if np.isnan(f1) else float(f1),
            "cells": int(support),
            "predicted": dict(zip(task.classes, counts.tolist(), strict=True)),
        }
        for name, precision, recall, f1, support, counts in zip(task.classes, *columns, confusion, strict=True)
    }


def details(cells: Cells, task: Task) -> Row:
    pools = {aspect: cells.pool(slice(index, index + 1)) for index, aspect in enumerate(task.aspects)}
    return {
        "cells": len(np.concatenate([pool.truth for pool in pools.values()])),
        "evidence_cells": int((~np.isnan(cells.found)).sum()),
        "by_aspect": {
            aspect: float(f1_score(pool.truth, pool.guess, average="macro"))
            for aspect, pool in pools.items()
            if len(pool.truth)
        },
        "by_class": {group: by_class(pool, task) for group, pool in cells.groups().items()},
    }


def evaluate(
    key: Key, systems: dict[str, Cells], by: Sequence[str] = (), resamples: int = RESAMPLES, seed: int = 0
) -> Row:
    """The whole report, as --json prints it."""
    slices = {field: key.slices(field) for field in by}
    if (second := key.second()).groups():
        systems = systems | {SECOND: second}
    return {
        "format_version": 1,
        "resamples": resamples,
        "seed": seed,
        **compare(key, systems, np.ones(len(key.rows), bool), resamples, seed),
        "details": {name: details(cells, key.task) for name, cells in systems.items()},
        "slices": {
            field: {value: compare(key, systems, rows, resamples, seed) for value, rows in values.items()}
            for field, values in slices.items()
        },
    }


def detail_tables(systems: Row) -> list[str]:
    aspects = list(dict.fromkeys(aspect for own in systems.values() for aspect in own["by_aspect"]))
    by_aspect = [[aspect, *(own["by_aspect"].get(aspect, ABSENT) for own in systems.values())] for aspect in aspects]
    classes = [
        [name, group, label, *(ABSENT if row[n] is None else row[n] for n in ("cells", "precision", "recall", "f1"))]
        for name, own in systems.items()
        for group, rows in own["by_class"].items()
        for label, row in rows.items()
    ]
    return [
        table("Macro-F1 by aspect", ["Aspect", *systems], by_aspect) * (len(aspects) > 1),
        table("By class", ["System", "Group", "Class", "Cells", "Precision", "Recall", "F1"], classes),
    ]


def markdown(report: Row) -> str:
    headline, counts = (MACRO_F1, ACCURACY), report["details"]
    scores = report["scores"].items()
    parts = [
        f"{report['rows']:,} rows in {report['units']:,} passages or groups."
        + f" Brackets hold 95% intervals from {report['resamples']:,} resamples.\n" * bool(report["resamples"]),
        score_table("Scores", ["System", "Cells"], [([n, counts[n]["cells"]], own) for n, own in scores], headline),
        score_table("Calibration", ["System"], [([n], own) for n, own in scores if n != SECOND], [ECE]),
        score_table(
            "Evidence",
            ["System", "Cells"],
            [([n, counts[n]["evidence_cells"]], own) for n, own in scores if "all" in own],
            [EVIDENCE],
        ),
        score_table(
            "Paired differences", ["Systems"], [([n], own) for n, own in report["differences"].items()], headline, True
        ),
        *detail_tables(counts),
    ]
    for field, values in report["slices"].items():
        for kind, title in (("scores", "Scores"), ("differences", "Paired differences")):
            lines = [([v, part["rows"], n], own) for v, part in values.items() for n, own in part[kind].items()]
            parts.append(
                score_table(f"{title} by {field}", [field, "Rows", "System"], lines, headline, kind != "scores")
            )
    return "\n".join(filter(None, parts))


def name_systems(given: list[str]) -> dict[str, Path]:
    """NAME=FILE, or a file that is named after its stem."""
    named: dict[str, Path] = {}
    for text in given:
        name, path = (Path(text).stem, text) if "=" not in text or Path(text).exists() else text.split("=", 1)
        if name in (*named, SECOND, ""):
            raise ValueError(f"the name {name!r} is taken; give each system its own, as in ours={path}")
        named[name] = Path(path)
    return named


def count(value: str) -> int:
    """An argparse type."""
    if not 0 <= (number := int(value)) <= 1_000_000:
        raise ValueError(value)
    return number


def add_task_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--task", type=Path, help="a task file or a model folder (default: the five aspects)")


def add_report_options(parser: argparse.ArgumentParser) -> None:
    add_task_option(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of Markdown")
    parser.add_argument(
        "--resamples", type=count, default=RESAMPLES, help="for the intervals; 0 leaves them out (default: %(default)s)"
    )


def emit(text: str) -> None:
    """Print as UTF-8, which a redirected stdout on Windows is not."""
    sys.stdout.buffer.write(f"{text.rstrip()}\n".encode())
    sys.stdout.buffer.flush()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Score predictions against a key, with paired bootstrap intervals.")
    parser.add_argument("key", type=Path, help="a JSONL file of rows with labels")
    parser.add_argument(
        "systems", nargs="+", metavar="[NAME=]FILE", help="predictions; the first is compared with each of the others"
    )
    parser.add_argument(
        "--by", action="append", default=[], metavar="FIELD", help="also score each value of this field"
    )
    parser.add_argument("--plots", type=Path, metavar="DIR", help=f"write {' and '.join(PLOTS)} here")
    parser.add_argument("--overwrite", action="store_true", help="replace plots that are already there")
    parser.add_argument("--seed", type=count, default=0, help="of the resamples (default: 0)")
    add_report_options(parser)
    args = parser.parse_intermixed_args(argv)
    paths = [args.plots / name for name in PLOTS] if args.plots else []
    if not args.overwrite and (taken := [path for path in paths if path.exists()]):
        raise FileExistsError(f"{taken[0]} is already there; give another --plots, or --overwrite")
    task, named = read_task(args), name_systems(args.systems)
    key = Key(read_labelled([args.key], task), task)
    systems = {name: key.mark(read_predictions(path, task), path) for name, path in named.items()}
    report = evaluate(key, systems, args.by, args.resamples, args.seed)
    if paths:
        import plots  # Matplotlib takes a second to load.

        args.plots.mkdir(parents=True, exist_ok=True)
        plots.plot_confusion(systems, task.classes, paths[0])
        plots.plot_reliability(systems, task.classes, paths[1])
    emit(json.dumps(report, indent=2) if args.json else markdown(report))


if __name__ == "__main__":
    run_command(main)
