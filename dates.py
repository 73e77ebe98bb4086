"""Read dates as people write them, and give each the trading day on which its news could be used."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

from dateutil import parser

from predict import RowError

NUMERIC = re.compile(r"(?<![\d:./-])(\d{1,2}) ?([/.-]) ?(\d{1,2}) ?\2 ?(?:\d{4}|\d{2})(?![\d:])")
# The abbreviations of RSS feeds and European wires. Others, such as IST and BST, stand for more than one zone.
HOURS = {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "CET": 1, "CEST": 2}


class AmbiguousDate(ValueError):
    """A date whose day and month could be either way round. It stops a run, since the file's other dates are too."""


def evident_order(value: object) -> str | None:
    """ "dmy" or "mdy", if this date can be only one of them."""
    if not (isinstance(value, str) and (match := NUMERIC.search(value))):
        return None
    return "dmy" if int(match[1]) > 12 else "mdy" if int(match[3]) > 12 else None


def shared_order(values: Iterable[object]) -> str | None:
    """The order that a file's dates show, if they show just one."""
    orders = set(map(evident_order, values)) - {None}
    return orders.pop() if len(orders) == 1 else None


def named_zone(name: str | None, offset: int | None) -> tzinfo | None:
    if offset is not None:
        return timezone(timedelta(seconds=offset))
    if name == "ET":
        return ZoneInfo("America/New_York")
    if name is not None and name not in HOURS:
        raise RowError(f"the time zone {name!r} is unknown or ambiguous; write an offset, such as +01:00")
    return timezone(timedelta(hours=HOURS[name])) if name else None


def parse_text(text: str, order: Callable[[], str | None]) -> datetime:
    if re.fullmatch(r"\d{10}(\.\d+)?|\d{13}", text):
        moment = datetime.fromtimestamp(float(text) / (1000 if len(text) == 13 and text.isdigit() else 1), UTC)
        return moment if moment.time() != time() else moment.replace(tzinfo=None)  # So pandas writes a plain date.
    if re.fullmatch(r"\d{5}([.,]\d+)?", text):
        raise RowError(f"the date {text!r} is a spreadsheet's serial number; format the column as a date")
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    day_first = False
    if (match := NUMERIC.search(text)) and int(match[1]) != int(match[3]):
        if not (found := evident_order(text) or order() or ("dmy" if match[2] == "." else None)):
            raise AmbiguousDate(f"the date {text!r} could be day or month first; add --date-order dmy or mdy")
        day_first = found == "dmy"
    text = re.sub(r"(?:GMT|UTC) ?(?=[+-]\d)", "", text)  # dateutil would turn the sign of "GMT+2" round.
    first, second = (
        parser.parse(text, default=default, dayfirst=day_first, tzinfos=named_zone)
        for default in (datetime(2000, 1, 1), datetime(2004, 3, 2))
    )
    if first != second:
        raise ValueError("the year, month or day is missing")
    return first


def iso_date(value: object, order: Callable[[], str | None] = lambda: None) -> str:
    """A date in ISO 8601. Midnight with no zone is how spreadsheets write a plain date, so it counts as one."""
    try:
        moment = parse_text(" ".join(str(value).split()), order)
        if not 1000 < moment.year < 9000:
            raise ValueError(moment.year)
    except AmbiguousDate, RowError:
        raise
    except ValueError, ArithmeticError:
        raise RowError(f"the date {value!r:.60} cannot be read; write it as 2024-03-29 or 2024-03-29 14:30") from None
    return moment.date().isoformat() if moment.tzinfo is None and moment.time() == time() else moment.isoformat()


@dataclass(frozen=True)
class Calendar:
    """A time zone, and the time there at which a day closes (None for midnight)."""

    zone: tzinfo = UTC
    close: time | None = None

    def moment(self, iso: str) -> datetime:
        """The latest local time that the date could mean."""
        moment = datetime.fromisoformat(iso) if "T" in iso else datetime.combine(date.fromisoformat(iso), time.max)
        return moment.astimezone(self.zone) if moment.tzinfo else moment.replace(tzinfo=self.zone)

    def day(self, iso: str) -> str:
        """The first day that closes after the news came out."""
        moment = self.moment(iso)
        return (moment.date() + timedelta(self.close is not None and moment.time() >= self.close)).isoformat()

    def __str__(self) -> str:
        return f"{self.close.isoformat('minutes') if self.close else 'midnight'} {self.zone}"
