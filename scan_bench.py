"""Measure scan.py: `speed` times each stage of a scan, and `matching` scores the matcher against labelled articles."""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import scan
from articles import FIELDS, full_text, read_articles
from predict import HERE, Row, dumps, open_text, positive, read_lines, run_command
from watchlist import Watchlist, read_watchlist


def load_articles(path: Path) -> list[Row]:
    return [line.value for line in read_articles(path, {name: name for name in FIELDS}, None, None) if not line.error]


def stage_times(articles: list[Row], options: list[str], clock: Callable[[], float]) -> Counter[str]:
    """Scan the articles into a new folder."""
    seconds: Counter[str] = Counter()

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        start = clock()
        yield
        seconds.update({name: clock() - start})

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "articles.jsonl")).write_bytes(b"".join(map(dumps, articles)))
        scan.scan(scan.parse_args([str(path), "--output", str(Path(folder, "out")), *options]), stage)
    return seconds


def speed(args: argparse.Namespace, options: list[str]) -> None:
    articles = load_articles(args.articles)
    random.Random(0).shuffle(articles)
    options = ["--watchlist", str(args.watchlist), *options]
    clock = time.process_time if args.cpu_time else time.perf_counter
    stage_times(articles[:30], options, clock)  # Imports and the model's first compilation happen once.
    for index, size in enumerate(args.sizes):
        seconds = stage_times(articles[:size], options, clock)
        if index == 0:
            print("| Articles | " + " | ".join(f"{name} (s)" for name in seconds) + " | The rest / model |")
            print("|---" * (len(seconds) + 2) + "|")
        share = (seconds.total() - seconds["model"]) / seconds["model"]
        cells = " | ".join(f"{value:.2f}" for value in seconds.values())
        print(f"| {len(articles[:size]):,} | {cells} | {share:.1%} |", flush=True)


def ratio(hits: int, total: int) -> str:
    return f"{hits / total:.3f} ({hits}/{total})" if total else "none"


def matching(args: argparse.Namespace) -> None:
    """A pair is an article and a ticker. The labels list apart the companies that only an alias could find."""
    with open_text(args.labels) as file:
        labels = {line.value["id"]: line.value for line in read_lines(file)}
    articles = {article["id"]: article for article in load_articles(args.articles)}
    if absent := labels.keys() - articles.keys():
        raise ValueError(f"{args.articles} lacks {len(absent)} of the labelled articles")
    watchlist = Watchlist(read_watchlist(args.watchlist, {name: name for name in scan.WATCHLIST_FIELDS}))
    found = {(key, match.company.ticker) for key in labels for match in watchlist.find(full_text(articles[key]))}
    named, other = ({(key, t) for key in labels for t in labels[key][name]} for name in ("named", "by_other_name"))
    print("precision:", ratio(len(found & (named | other)), len(found)))
    print("recall:", ratio(len(found & named), len(named)))
    print("recall, with brands and former names:", ratio(len(found & (named | other)), len(named | other)))
    print("wrong:", *sorted(found - named - other), "\nmissed:", *sorted(named - found), file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="speed hands any other option to scan.py.")
    parser.add_argument("measure", choices=["speed", "matching"])
    parser.add_argument("articles", type=Path)
    parser.add_argument("--watchlist", type=Path, required=True)
    parser.add_argument("--sizes", type=positive, nargs="+", default=[100, 2000], help="articles drawn for each scan")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, not time on the clock")
    parser.add_argument("--labels", type=Path, default=HERE / "data" / "matching" / "test.jsonl")
    args, options = parser.parse_known_args()
    if options and args.measure == "matching":
        parser.error(f"unrecognized arguments: {' '.join(options)}")
    run_command(lambda: speed(args, options) if args.measure == "speed" else matching(args))


if __name__ == "__main__":
    main()
