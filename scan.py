"""From articles and a watch-list to signals: `python scan.py articles.jsonl --watchlist companies.csv --output DIR`."""

import argparse
import sqlite3
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import astuple, dataclass, field
from datetime import UTC, datetime, time
from pathlib import Path
from zoneinfo import ZoneInfo

from tqdm import tqdm

from articles import FIELDS, READY_FIELDS, digest, passages, read_articles
from daily import as_csv, daily_header, daily_rows
from dates import Calendar
from dedupe import originals
from predict import (
    ModelError,
    ModelFiles,
    Row,
    Task,
    add_model_options,
    atomic,
    dumps,
    extended,
    positive,
    run_command,
    sole_writer,
)
from report import render_report
from store import Store
from watchlist import Company, Watchlist, read_watchlist
from workers import label_here, label_on_ray

STATE = "scan.sqlite"
OUTPUTS = SIGNALS, DAILY, NOT_FOUND, REPORT = "signals.jsonl", "daily.csv", "not_found.csv", "report.html"
MATCHER_VERSION = 1  # Raise it with any change to matching or to passages, so that stored articles are matched again.
SHOWN = 20  # The most bad rows, or companies never found, that are printed.
WATCHLIST_FIELDS = ("company", "ticker", "aliases")

Stage = Callable[[str], AbstractContextManager[object]]


@dataclass
class Signal:
    """One article's passage on one company."""

    article: Row
    passage: Row
    copies: list[object] = field(default_factory=list)

    @property
    def key(self) -> str:
        """Names all that the model reads, so that nothing is labelled twice."""
        return digest(*(self.passage[name] for name in (*READY_FIELDS, "text")))

    def body(self) -> str:
        """The passage without the headline, which those who reprint a story often rewrite."""
        return self.passage["text"].removeprefix(f"{self.article['title']}\n\n")

    def row(self, calendar: Calendar, labels: Row) -> Row:
        day = self.article["date"] and calendar.day(self.article["date"])
        added = {"day": day, "copies": self.copies} | self.passage | labels
        fields = {name: value for name, value in self.article.items() if name != "text"}
        return extended({name: value for name, value in fields.items() if (name, value) not in added.items()}, added)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def columns(args: argparse.Namespace, fields: Sequence[str]) -> dict[str, str]:
    return {name: getattr(args, f"{name}_column") for name in fields}


def good_articles(args: argparse.Namespace, task: Task, errors: list[str]) -> Iterator[Row]:
    """The inputs' articles. Each bad row is reported, and added to `errors`."""
    fields, ready = (FIELDS, None) if args.watchlist else (FIELDS + READY_FIELDS, task)
    for path in args.input:
        good, before = 0, len(errors)
        for line in read_articles(path, columns(args, fields), args.date_order, ready):
            if line.error is None:
                good += 1
                yield line.value
            else:
                errors.append(f"{path}, line {line.number}: {line.error}")
                if len(errors) <= SHOWN:
                    say(errors[-1])
        if len(errors) > before and not good:
            raise ValueError(f"no row of {path} could be read")


def without_copies(signals: list[Signal], calendar: Calendar) -> list[Signal]:
    """The earliest of each company's near-copies, which lists the others' ids."""
    companies = defaultdict(list)
    for signal in signals:
        date = signal.article["date"]
        companies[signal.passage["company"]].append((date and calendar.moment(date).astimezone(UTC), signal))
    dropped = set()
    for dated in companies.values():
        dated.sort(key=lambda pair: pair[0] or datetime.max.replace(tzinfo=UTC))
        for index, original in enumerate(originals([(signal.body(), moment) for moment, signal in dated])):
            if original != index:
                dated[original][1].copies.append(dated[index][1].article["id"])
                dropped.add(id(dated[index][1]))
    return [signal for signal in signals if id(signal) not in dropped]


def label_new(signals: list[Signal], store: Store, files: ModelFiles, args: argparse.Namespace) -> int:
    """Label the passages that the store has no labels for, and give their number."""
    done = store.labelled()
    if not (new := {key: signal.passage for signal in signals if (key := signal.key) not in done}):
        return 0
    options = {name: getattr(args, name) for name in ("device", "int8", "threads")}
    batches = label_on_ray(new, files, options, args.ray, args.workers) if args.ray else label_here(new, files, options)
    with tqdm(total=len(new), unit=" passages", disable=None) as progress:
        for batch in batches:
            store.save_labels(batch)
            progress.update(len(batch))
    return len(new)


def write_outputs(folder: Path, rows: list[Row], task: Task, missing: list[Company], facts: Row) -> None:
    contents = {
        SIGNALS: map(dumps, rows),
        DAILY: [as_csv(daily_header(task), daily_rows(rows, task))],
        NOT_FOUND: [as_csv(WATCHLIST_FIELDS, [(c.name, c.ticker, "; ".join(c.aliases)) for c in missing])],
        REPORT: [render_report(rows, task, [company.name for company in missing], facts)],
    }
    for name, parts in contents.items():
        with atomic(folder / name) as file:
            file.writelines(parts)


def print_summary(rows: list[Row], missing: list[Company], bad: int, folder: Path) -> None:
    if undated := sum(row["day"] is None for row in rows):
        say(f"Rows with no date, left out of {DAILY}: {undated:,}. --date-column names the column of dates.")
    if missing:
        names = "; ".join(company.name for company in missing[:SHOWN]) + "; ..." * (len(missing) > SHOWN)
        say(f"Companies never found, which may need an alias: {len(missing):,} ({names}). {NOT_FOUND} lists them.")
    if bad:
        say(f"Rows that could not be read: {bad:,}. Mend them and scan again to add them.")
    say(f"Wrote {len(rows):,} rows to {folder / SIGNALS}. Open {folder / REPORT}.")


def update(args: argparse.Namespace, store: Store, files: ModelFiles, companies: list[Company], stage: Stage) -> int:
    """Bring an output folder up to date, and give the number of bad rows."""
    calendar, model = Calendar(args.timezone, args.close), files.digest[:8]
    errors: list[str] = []
    with stage("read"):
        kind = "articles for a watch-list" if companies else "rows that name their company"
        added = store.add(good_articles(args, files.task, errors), model, kind)
    with stage("match"):
        watchlist = Watchlist(companies) if companies else None
        store.match(digest(MATCHER_VERSION, *map(astuple, companies)), lambda article: passages(article, watchlist))
    with stage("de-duplicate"):
        found = [Signal(*pair) for pair in store.passages()]
        signals = without_copies(found, calendar) if companies and not args.keep_copies else found
    with stage("model"):
        labelled = label_new(signals, store, files, args)
    with stage("write"):
        rows = [signal.row(calendar, store.labels(signal.key)) for signal in signals]
        named = {row["company"] for row in rows}
        missing = [company for company in companies if company.name not in named]
        facts = {"articles": store.count(), "copies": len(found) - len(rows), "calendar": calendar, "model": model}
        write_outputs(args.output, rows, files.task, missing, facts)
        store.finish()
    say(f"New articles: {added:,}. Passages labelled: {labelled:,}. Near-copies dropped: {facts['copies']:,}.")
    print_summary(rows, missing, len(errors), args.output)
    return len(errors)


def scan(args: argparse.Namespace, stage: Stage = nullcontext) -> int:
    """Run a scan, each of its steps inside `stage(name)`, and give the exit status."""
    files = ModelFiles(args.model, args.revision)
    if not (files.task.company and files.task.polarity):
        raise ModelError(f"{args.model} cannot scan: that takes a model with a company and a polarity")
    companies = read_watchlist(args.watchlist, columns(args, WATCHLIST_FIELDS)) if args.watchlist else []
    state = args.output / STATE
    inputs = {path.resolve() for path in (*args.input, args.watchlist) if path}
    for path in (args.output / name for name in OUTPUTS):
        if path.exists() and (not state.exists() or path.resolve() in inputs):
            raise ValueError(f"the scan would overwrite {path}; move it, or name a new output folder")
    args.output.mkdir(parents=True, exist_ok=True)
    try:
        with sole_writer(state), closing(Store(state)) as store:
            return int(update(args, store, files, companies, stage) > 0)
    except sqlite3.Error as error:
        raise OSError(f"{state}: {error}") from None


def zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except KeyError, OSError, ValueError:
        raise argparse.ArgumentTypeError(f"{name!r} is not a time zone such as America/New_York") from None


def closing_time(value: str) -> time | None:
    hour, _, minute = value.partition(":")
    try:
        return None if int(hour) in (0, 24) and not int(minute or 0) else time(int(hour), int(minute or 0))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{value!r} is not a time such as 16 or 16:30") from None


def parse_args(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Label a watch-list's companies in articles, and sum up by day.")
    add = parser.add_argument
    add("input", nargs="+", type=Path, help="articles: .jsonl, .csv or .tsv (each may add .gz), or .parquet")
    add("--watchlist", type=Path, help="companies, in any of those formats; without it, each row names its company")
    add("--output", type=Path, required=True, help="a folder; scanning into it again resumes, and adds new articles")
    add("--timezone", type=zone, default=UTC, help="of the days, and of times that have no offset (default: UTC)")
    add("--close", type=closing_time, help="HH or HH:MM: later news, or news with no time, counts for the next day")
    add("--date-order", choices=["dmy", "mdy"], help="how to read 01/02/2024, if the file's other dates do not tell")
    add("--keep-copies", action="store_true", help="do not drop syndicated near-copies")
    add("--ray", metavar="ADDRESS", help="label on a running Ray cluster: HOST:PORT, or auto")
    add("--workers", type=positive, help="the most Ray workers (default: as many as fit)")
    add_model_options(parser)
    names = parser.add_argument_group("column names", "Case and spaces do not matter. '' ignores an optional column.")
    for name in FIELDS + WATCHLIST_FIELDS:
        names.add_argument(f"--{name}-column", default=name, metavar="NAME", help="default: %(default)s")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    arguments = parse_args()
    run_command(lambda: scan(arguments))
