"""Find out whether reasons help: train with none, positive and both, and compare them on the same rows."""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from answers import Key, read_labelled, read_rows, spelled, subset
from evaluate import count, emit
from grid import HEAD_READER, WORD_READER, Run, grid_parser, parse_grid, prepare, run_grid
from metrics import ACCURACY, MACRO_F1, Cells, bootstrap, difference, mean, summarise
from predict import Row, RowError, positive, run_command
from reasons import FIELDS
from recipe import BASE, read_task
from score_tables import NAMES, Markup, interval, table

CONTROL = "none"


def condition(text: str) -> tuple[str, list[str]]:
    """An argparse type: FIELD=VALUE, or FIELD=ONE,OTHER."""
    field, values = text.split("=", 1)
    return field, values.split(",")


def select(rows: list[Row], conditions: list[tuple[str, list[str]]], what: str) -> list[Row]:
    for field, values in conditions if rows else ():
        if absent := set(values) - {spelled(row.get(field)) for row in rows}:
            raise ValueError(f"no {what} row has {field}={min(absent)}")
        rows = [row for row in rows if spelled(row.get(field)) in values]
    return rows


def parse_reasons(row: Row) -> tuple[str, Row]:
    reasons = {field: row[field] for field in FIELDS["both"] if row.get(field)}
    if row.get("id") is None or not reasons or not all(isinstance(text, str) for text in reasons.values()):
        raise RowError("a row of reasons needs an 'id', and text in 'why' or 'why_not'")
    return spelled(row["id"]), reasons


def join_reasons(rows: list[Row], paths: list[Path]) -> list[Row]:
    """The rows whose id the files cover, with the files' reasons in place of their own."""
    pairs = read_rows(paths, parse_reasons)
    reasons = dict(pairs)
    covered = [(name, row) for row in rows if (name := spelled(row.get("id"))) in reasons]
    for where, named in (("reasons", pairs), ("training rows", covered)):
        if repeated := [name for name, times in Counter(name for name, _ in named).items() if times > 1]:
            raise RowError(f"the id {repeated[0]!r} is repeated among the {where}, so they cannot be joined")
    if not covered:
        raise RowError(f"no training row has an id from {', '.join(map(str, paths))}")
    print(f"the reasons cover {len(covered):,} of {len(rows):,} training rows", file=sys.stderr)
    return [row | reasons[name] for name, row in covered]


def compare(arms: dict[str, list[Cells]], rows: np.ndarray, resamples: int) -> Row:
    """Each arm's mean over its seeds, and its gain over the control on the same resamples."""
    draws = {arm: [bootstrap(cells.take(rows), resamples) for cells in runs] for arm, runs in arms.items()}
    return {
        arm: {
            "scores": summarise(mean(runs)),
            "gain": {} if arm == CONTROL else summarise(difference(mean(runs), mean(draws[CONTROL]))),
            "seeds": [summarise(run) for run in runs],
        }
        for arm, runs in draws.items()
    }


def markdown(report: Row, metric: str) -> str:
    parts = [f"{report['training_rows']:,} training rows; the mean over seeds {report['seeds']}, with 95% intervals.\n"]
    header = ["Slice", "Rows", "Reasons", NAMES[metric], f"Gain over {CONTROL}", "Each seed"]
    for reader, slices in report["readers"].items():
        groups = [group for group, scores in slices["all"][CONTROL]["scores"].items() if metric in scores]
        for group in groups:
            lines = [
                [
                    name,
                    report["rows"][name],
                    arm,
                    interval(own["scores"], group, metric),
                    interval(own["gain"], group, metric, signed=True),
                    Markup(", ".join(f"{seed[group][metric]['value']:.3f}" for seed in own["seeds"])),
                ]
                for name, arms in slices.items()
                for arm, own in arms.items()
                if group in own["scores"]
            ]
            parts.append(table(f"By the {reader}" + f": {group}" * (len(groups) > 1), header, lines))
    return "\n".join(parts)


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = grid_parser("Train with no reasons, with `why`, and with `why_not` too, and compare the three.")
    add = parser.add_argument
    files: Row = {"nargs": "+", "type": Path, "metavar": "FILE"}
    add("--test", required=True, help="the rows to score", **files)
    add("--dev", default=[], help="rows that pick each run's best epoch (default: keep the last)", **files)
    add("--reasons-from", default=[], help="join reasons by id, and train only on the rows that they cover", **files)
    add("--base", default=BASE, help="a Hub id or folder (default: %(default)s)")
    filters: Row = {"action": "append", "default": [], "type": condition, "metavar": "FIELD=VALUE"}
    add("--where", help="keep only these rows, in every file", **filters)
    add("--train-where", help="keep only these training and dev rows, to test transfer", **filters)
    add("--limit", type=positive, metavar="ROWS", help="train on a sample of at most this many rows")
    add("--test-limit", type=positive, metavar="ROWS", help="score a sample of at most this many rows")
    add("--sample-seed", type=count, default=0, help="of both samples (default: 0)")
    add("--by", action="append", default=[], metavar="FIELD", help="also score each value of this field")
    add("--metric", choices=(ACCURACY, MACRO_F1), help="default: accuracy for one aspect, and macro_f1 for several")
    return parse_grid(parser, argv, "reasons")


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    task, conditions = read_task(args), args.where + args.train_where
    rows = select(read_labelled(args.train, task), conditions, "training")
    rows = subset(join_reasons(rows, args.reasons_from) if args.reasons_from else rows, args.limit, args.sample_seed)
    dev = select(read_labelled(args.dev, task), conditions, "dev")
    key = Key(
        subset(select(read_labelled(args.test, task), args.where, "test"), args.test_limit, args.sample_seed), task
    )
    slices = {"all": np.ones(len(key.rows), bool)}
    slices |= {f"{field}={value}": kept for field in args.by for value, kept in key.slices(field).items()}

    options = [*args.options, "--base", args.base]
    decoder = prepare(Run(CONTROL, rows, options), args.out).task.decoder
    options += ["--label-words"] * decoder  # The paper's control writes its label too.
    runs = {  # Seed by seed, so that a stopped grid already has whole comparisons.
        (arm, seed): Run(f"{arm}-seed{seed}", rows, [*options, "--reasons", arm, "--seed", str(seed)], dev)
        for seed in args.seeds
        for arm in FIELDS
    }
    readers = [HEAD_READER, *[WORD_READER] * decoder]
    answers = run_grid(list(runs.values()), key, args.out, readers)

    report: Row = {"format_version": 1, "base": args.base, "training_rows": len(rows), "seeds": args.seeds}
    report |= {"rows": {name: int(kept.sum()) for name, kept in slices.items()}, "readers": {}}
    for reader in readers:
        arms = {arm: [answers[runs[arm, seed].name][reader] for seed in args.seeds] for arm in FIELDS}
        report["readers"][reader] = {name: compare(arms, kept, args.resamples) for name, kept in slices.items()}
    metric = args.metric or (ACCURACY if len(task.aspects) == 1 else MACRO_F1)
    emit(json.dumps(report, indent=2) if args.json else markdown(report, metric))


if __name__ == "__main__":
    run_command(main)
