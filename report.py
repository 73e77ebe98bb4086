"""Draw a scan's signals as one page of HTML, with no script and nothing to fetch."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from predict import Row, Task, well_formed

TEMPLATE = Path(__file__).with_name("report_template.html")
RANKED = 10  # Companies in the best list, and in the worst.
QUOTES = 10  # Sentences shown for a company, for and against.
QUOTE_LENGTH = 500
BARS = 60


@dataclass
class Tally:
    good: int = 0
    bad: int = 0

    @property
    def tone(self) -> float:
        """From -1 to 1. The 2 keeps one lone label from outranking a run of them."""
        return (self.good - self.bad) / (self.good + self.bad + 2)

    def add(self, good: bool) -> None:
        self.good += good
        self.bad += not good


@dataclass
class Quote:
    row: Row
    text: str
    good: bool
    strength: float = 0
    aspects: list[str] = field(default_factory=list)


@dataclass
class Summary:
    """What the page shows of one company."""

    name: str
    ticker: str | None
    rows: list[Row] = field(default_factory=list)
    total: Tally = field(default_factory=Tally)
    aspects: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    days: dict[date, Tally] = field(default_factory=lambda: defaultdict(Tally))
    quotes: list[Quote] = field(default_factory=list)
    anchor: str = ""

    def add(self, row: Row, polarity: Sequence[str]) -> None:
        self.rows.append(row)
        quotes: dict[tuple[str, bool], Quote] = {}
        for aspect, cell in row["aspects"].items():
            if cell["label"] in polarity:
                good = cell["label"] == polarity[0]
                self.total.add(good)
                self.aspects[aspect].add(good)
                if row["day"]:
                    self.days[date.fromisoformat(row["day"])].add(good)
                text = row["text"][slice(*cell.get("evidence") or [None])]
                quote = quotes.setdefault((text, good), Quote(row, text, good))
                quote.aspects.append(aspect)
                quote.strength += abs(cell["score"])
        self.quotes += quotes.values()

    def strongest(self, good: bool) -> list[Quote]:
        return sorted((quote for quote in self.quotes if quote.good == good), key=lambda q: -q.strength)[:QUOTES]


@dataclass(frozen=True)
class Timeline:
    """The time axis that all the charts share."""

    first: date
    last: date

    @property
    def step(self) -> int:
        """Days in a bar."""
        return math.ceil(((self.last - self.first).days + 1) / BARS)

    @property
    def slots(self) -> int:
        return (self.last - self.first).days // self.step + 1

    def bars(self, days: dict[date, Tally]) -> list[Row]:
        slots: dict[int, Counter[str]] = defaultdict(Counter)
        for day, tally in days.items():
            slots[(day - self.first).days // self.step].update(good=tally.good, bad=tally.bad)
        return [
            {"slot": slot, "start": date.fromordinal(self.first.toordinal() + slot * self.step), **counts}
            for slot, counts in sorted(slots.items())
        ]


def web_link(url: str | None) -> str | None:
    """The URL, if it leads to a web page. Other schemes can run script."""
    return url if url and re.match(r"https?://[^\s/]", url, re.IGNORECASE) else None


def summarise(signals: Sequence[Row], polarity: Sequence[str]) -> list[Summary]:
    """Each company's summary, from the best tone to the worst."""
    companies: dict[str, Summary] = {}
    for row in signals:
        if row["company"] not in companies:
            companies[row["company"]] = Summary(row["company"], row.get("ticker"))
        companies[row["company"]].add(row, polarity)
    ranked = sorted(companies.values(), key=lambda company: (-company.total.tone, company.name))
    for index, company in enumerate(ranked):
        company.anchor = f"company-{index}"
    return ranked


def render_report(signals: Sequence[Row], task: Task, missing: Sequence[str], facts: Row) -> bytes:
    """The page. `facts` has the scan's `articles`, `copies`, `calendar` and `model`."""
    companies = summarise(signals, task.polarity or ())
    days = sorted(row["day"] for row in signals if row["day"])
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    page = environment.from_string(TEMPLATE.read_text("utf-8")).render(
        companies=companies,
        most_covered=sorted(companies, key=lambda company: -len(company.rows)),
        best=[company for company in companies if company.total.tone > 0][:RANKED],
        worst=[company for company in reversed(companies) if company.total.tone < 0][:RANKED],
        timeline=Timeline(date.fromisoformat(days[0]), date.fromisoformat(days[-1])) if days else None,
        rows=len(signals),
        undated=len(signals) - len(days),
        task=task,
        missing=missing,
        web_link=web_link,
        quote_length=QUOTE_LENGTH,
        **facts,
    )
    return well_formed(page).encode()
