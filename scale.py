"""The scaling study: train bases x data sizes x seeds, score them on dev, and choose by a rule fixed beforehand."""

import argparse
import json
import re
import shlex
from itertools import pairwise, product
from pathlib import Path

from answers import Key, read_labelled, subset
from evaluate import emit
from grid import HEAD_READER, Run, check_options, digest, grid_parser, parse_grid, run_grid
from metrics import MACRO_F1, MEAN, Draws, difference, headline, mean, summarise
from plots import plot_scaling
from predict import Row, positive, run_command
from recipe import read_task
from score_tables import Markup, interval, plain, table

Point = tuple[str, int]  # A base and a number of rows.


def size(text: str) -> int | None:
    """An argparse type."""
    return None if text == "all" else positive(text)


def base_options(spec: str) -> list[str]:
    """train.py's options for a base, which may bring its own: "FacebookAI/roberta-base --layers 6"."""
    base, dashes, rest = spec.partition(" --")
    check_options(own := shlex.split(dashes + rest), ())
    return [*own, "--base", base]


def run_name(spec: str, rows: int, seed: int) -> str:
    short = re.sub(r"[^\w.]+", "-", Path(spec.partition(" --")[0]).name)[:60]
    return f"{short}-{digest([{'base': spec}])[:6]}-{rows}rows-seed{seed}"


def choose(scores: dict[Point, float], tolerance: float) -> Point:
    """The rule: the first point, which is the cheapest, that comes within the tolerance of the best."""
    return next(point for point, score in scores.items() if score >= max(scores.values()) - tolerance)


def study(draws: dict[Point, list[Draws]], bases: list[str], sizes: list[int], tolerance: float) -> Row:
    means = {point: mean(runs) for point, runs in draws.items()}
    scores = {point: float(own[MEAN][0]) for point, own in means.items()}
    steps = [((base, fewer), (base, more)) for base in bases for fewer, more in pairwise(sizes)]
    steps += [((smaller, sizes[-1]), (larger, sizes[-1])) for smaller, larger in pairwise(bases)]
    return {
        "format_version": 1,
        "tolerance": tolerance,
        "chosen": dict(zip(("base", "rows"), choose(scores, tolerance), strict=True)),
        "points": [
            {
                "base": point[0],
                "rows": point[1],
                "score": scores[point],
                "seeds": [float(run[MEAN][0]) for run in runs],
                "scores": summarise(means[point]),
            }
            for point, runs in draws.items()
        ],
        "steps": [{"from": a, "to": b, "gain": summarise(difference(means[b], means[a]))} for a, b in steps],
    }


def markdown(report: Row) -> str:
    groups = list(report["points"][0]["scores"])
    groups = groups if len(groups) > 2 else groups[:1]  # The mean of one score is that score.
    points = [
        [
            point["base"],
            point["rows"],
            *(interval(point["scores"], group, MACRO_F1) for group in groups),
            Markup(", ".join(f"{score:.3f}" for score in point["seeds"])),
        ]
        for point in report["points"]
    ]
    steps = [
        [
            *(f"{base}, {rows:,} rows" for base, rows in (step["from"], step["to"])),
            *(interval(step["gain"], group, MACRO_F1, signed=True) for group in groups),
        ]
        for step in report["steps"]
    ]
    parts = [
        table("Dev macro-F1, the mean over seeds, with 95% intervals", ["Base", "Rows", *groups, "Each seed"], points),
        table("Paired gains from more rows or the next base", ["From", "To", *groups], steps) * bool(steps),
        f"Chosen: {plain(report['chosen']['base'])} with {report['chosen']['rows']:,} rows,"
        f" the first in the table within {report['tolerance']} of the best.",
    ]
    return "\n".join(filter(None, parts))


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = grid_parser("Train bases x data sizes x seeds, and score them on dev. The plot is scaling.png in --out.")
    parser.add_argument("--dev", nargs="+", type=Path, required=True, help="the rows to score, pooled")
    parser.add_argument(
        "--bases", nargs="+", required=True, help='cheapest first; one may bring its own options: "BASE --lr 1e-3"'
    )
    parser.add_argument("--sizes", nargs="+", type=size, required=True, help="numbers of training rows, or all")
    parser.add_argument(
        "--tolerance", type=float, default=0.01, help="choose the cheapest run this near the best (default: 0.01)"
    )
    args = parse_grid(parser, argv)
    if not 0 <= args.tolerance < 1:
        parser.error("--tolerance must be at least 0 and under 1")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    task = read_task(args)
    rows, key = read_labelled(args.train, task), Key(read_labelled(args.dev, task), task)
    bases, sizes = list(dict.fromkeys(args.bases)), sorted({given or len(rows) for given in args.sizes})
    if sizes[-1] > len(rows):
        raise ValueError(f"--sizes has {sizes[-1]:,}, but there are {len(rows):,} training rows")
    # Training never sees dev, so that picking an epoch cannot flatter the scores.
    runs = {
        (base, count, seed): Run(
            run_name(base, count, seed),
            subset(rows, count, seed),
            [*args.options, *base_options(base), "--seed", str(seed)],
        )
        for seed, count, base in product(args.seeds, sizes, bases)
    }
    rule = {"dev": digest(key.rows), "tolerance": args.tolerance}
    answers = run_grid(list(runs.values()), key, args.out, rule=rule)
    draws = {
        (base, count): [
            headline(answers[runs[base, count, seed].name][HEAD_READER], args.resamples) for seed in args.seeds
        ]
        for base, count in product(bases, sizes)
    }
    report = study(draws, bases, sizes, args.tolerance)
    plot_scaling(report["points"], args.out / "scaling.png")
    emit(json.dumps(report, indent=2) if args.json else markdown(report))


if __name__ == "__main__":
    run_command(main)
