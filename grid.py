"""Train and score a list of runs in one process. A killed grid goes on where it stopped."""

import argparse
import gc
import hashlib
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

import recipe
import train
from answers import Key, read_predictions, write_rows
from evaluate import add_report_options, count
from metrics import Cells
from predict import HEAD, FinSent, Row, TorchNetwork, dumps, hidden_states, label_words, sole_writer
from reasons import writing_loss

FORMAT_VERSION = 1
HEAD_READER, WORD_READER = "head", "label word"


@dataclass(frozen=True)
class Run:
    name: str  # Of its folder.
    rows: list[Row]
    options: list[str]  # For train.py.
    dev: Sequence[Row] = ()


def grid_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, epilog="Options after -- go to train.py.")
    parser.add_argument("train", nargs="+", type=Path, help="JSONL files of labelled rows")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs; give it again to resume")
    parser.add_argument("--seeds", nargs="+", type=count, default=[0, 1, 2], help="default: 0 1 2")
    add_report_options(parser)
    return parser


def check_options(options: list[str], reserved: Sequence[str]) -> None:
    """Refuse options for train.py that the grid would override."""
    given, plain = (vars(recipe.parse_args(["-", "--out", "-", *extra])) for extra in (options, []))
    for name in ("out", "dev", "task", "base", "init", "seed", *reserved):
        if given[name] != plain[name]:
            raise ValueError(f"--{name} cannot be passed on to train.py, because this command sets it for each run")


def parse_grid(parser: argparse.ArgumentParser, argv: list[str] | None, *reserved: str) -> argparse.Namespace:
    """The arguments, with train.py's in `options`."""
    argv = sys.argv[1:] if argv is None else argv
    at = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:at])
    check_options(argv[at + 1 :], reserved)
    args.options = argv[at + 1 :] + (["--task", str(args.task)] if args.task else [])
    args.seeds = sorted(set(args.seeds))
    return args


def digest(rows: Sequence[Row]) -> str:
    return hashlib.sha256(b"".join(map(dumps, rows))).hexdigest()[:12]


def pin(path: Path, settings: Row, problem: str) -> None:
    """Record some settings, or check that they are the ones on record."""
    settings = {"format_version": FORMAT_VERSION, **settings}
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_rows(path, [settings])
    elif json.loads(path.read_bytes()) != settings:
        raise ValueError(f"{path.parent} {problem}; repeat the earlier command, or give another --out")


@contextmanager
def train_arguments(run: Run, out: Path) -> Iterator[argparse.Namespace]:
    with tempfile.TemporaryDirectory() as folder:
        write_rows(rows := Path(folder, "train.jsonl"), run.rows)
        write_rows(dev := Path(folder, "dev.jsonl"), run.dev)
        argv = [str(rows), "--out", str(out / run.name / "model"), *["--dev", str(dev)] * bool(run.dev), *run.options]
        yield recipe.parse_args(argv)


def prepare(run: Run, out: Path) -> train.Job:
    with train_arguments(run, out) as args:
        return train.prepare(args)


@torch.inference_mode()
def read_label_words(model: FinSent, row: Row) -> Row:
    """The row's cells by a decoder's own next words: aspect by aspect, the class that it is likeliest to write."""
    assert isinstance(model.network, TorchNetwork)
    network, task = model.network.model, model.task
    prompt = model.encoder.encode(row).windows[0].ids  # Training puts the words after the first window too.
    chosen: list[str] = []
    for _ in task.aspects:
        endings = [model.encoder.ids(label_words([*chosen, name])) for name in task.classes]
        hidden = hidden_states(network, [[*prompt, *ids] for ids in endings])
        losses = [
            writing_loss(network, states[None], [len(prompt)], [ids]).item() * len(ids)  # From a mean to a sum.
            for states, ids in zip(hidden, endings, strict=True)
        ]
        chosen.append(task.classes[np.argmin(losses)])
    return row | {"aspects": {aspect: {"label": name} for aspect, name in zip(task.aspects, chosen, strict=True)}}


def score(folder: Path, key: Key, readers: Sequence[str]) -> dict[str, Cells]:
    """A trained run's answers. They are stored under a hash of the rows, so one model can meet several keys."""
    paths = {reader: folder / f"{reader.replace(' ', '-')}-{digest(key.rows)}.jsonl" for reader in readers}
    if missing := [reader for reader, path in paths.items() if not path.exists()]:
        # Float32: each int8 graph would leave a file as large as its base in the cache.
        model = FinSent.from_pretrained(folder / "model", int8=False)
        for reader in missing:
            if reader == HEAD_READER:
                write_rows(paths[reader], model.predict(key.rows))
            else:
                write_rows(paths[reader], (read_label_words(model, row) for row in tqdm(key.rows, disable=None)))
    return {reader: key.mark(read_predictions(path, key.task), path) for reader, path in paths.items()}


def run_grid(
    runs: Sequence[Run], key: Key, out: Path, readers: Sequence[str] = (HEAD_READER,), rule: Row | None = None
) -> dict[str, dict[str, Cells]]:
    """Each run's answers to the key, by run and then by reader. Every run is checked before the first is trained.

    A `rule` says how the results will be judged. It is put on record before there are any, and cannot then change.
    """
    out = out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    results = {}
    with sole_writer(out):
        jobs = {run.name: prepare(run, out).fingerprint() for run in runs}
        if rule:
            pin(out / "rule.json", rule, "was begun with other dev rows or another rule")

        def claim(name: str) -> None:
            pin(out / name / "run.json", {"job": jobs[name]}, "is from a run with other rows or settings")

        for name in jobs:
            if (out / name).exists():
                claim(name)
        for number, run in enumerate(runs, 1):
            print(f"run {number} of {len(runs)}: {run.name}", file=sys.stderr, flush=True)
            claim(run.name)
            if not (out / run.name / "model" / HEAD).exists():
                with train_arguments(run, out) as args:
                    train.train(args)
                gc.collect()  # A model's modules form cycles, and two bases may not fit in memory together.
            results[run.name] = score(out / run.name, key, readers)
            gc.collect()
    return results
