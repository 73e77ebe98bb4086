"""Turn a file's rows into checked articles, and an article into the passage that the model reads for a company."""

import hashlib
import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import groupby
from pathlib import Path

from dates import AmbiguousDate, iso_date, shared_order
from predict import MAX_TEXT, Line, Row, RowError, Span, Task, check_row, split_sentences
from tables import is_blank, read_table
from watchlist import Watchlist, split_aliases

FIELDS = ("text", "id", "title", "date", "url")
READY_FIELDS = ("company", "aliases")  # Of rows that already name their company.
WHOLE = 600  # An article of up to this many characters is one passage, like those that the model was trained on.
AFTER = 2  # Sentences kept after each mention, since they often go on with "it" or "the company".
LINE_END, NO_BREAK = re.compile("\r\n?"), re.compile("[\xa0\u202f]")


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def content_key(article: Row) -> str:
    """The same for an article in every file format."""
    return digest(*(str(article.get(field)) for field in FIELDS + READY_FIELDS))


def as_text(row: Row, field: str) -> str | None:
    value = row.get(field)
    if isinstance(value, list | dict | bytes):
        raise RowError(f"'{field}' must be a string, not {value!r:.40}")
    return None if is_blank(value) else NO_BREAK.sub(" ", LINE_END.sub("\n", str(value))).strip()


def check_article(row: Row, order: Callable[[], str | None], ready: Task | None) -> Row:
    """The row with every field of an article, and its other columns as JSON can hold them."""
    article: Row = {field: as_text(row, field) for field in ("id", "title", "date", "url", "text")}
    if "text" not in row and not article["title"]:
        raise RowError(f"no 'text' field; the row has {list(row)[:10]}")
    if not (size := len(article["title"] or "") + len(article["text"] or "")):
        raise RowError("'text' is empty")
    if size > MAX_TEXT - 2:
        raise RowError(f"the article has {size:,} characters; the limit is {MAX_TEXT - 2:,}")
    if isinstance(row.get("id"), int | float) and row["id"] % 1 == 0:  # pandas makes floats of ids beside a gap.
        article["id"] = int(row["id"])
    if article["date"]:
        article["date"] = iso_date(article["date"], order)
    if ready:
        article |= {"company": as_text(row, "company") or "", "aliases": split_aliases(row.get("aliases"))}
        check_row(article, ready)
    others = {name: value for name, value in row.items() if name not in article}
    return article | json.loads(json.dumps(others, default=str), parse_constant=lambda _: None)


def read_articles(path: Path, columns: Mapping[str, str], order: str | None, ready: Task | None) -> Iterator[Line]:
    """Each row as an article, or what is wrong with it. With the task as `ready`, each must name its company."""

    @cache
    def date_order() -> str | None:
        return order or shared_order(line.value.get("date") for line in read_table(path, columns) if not line.error)

    unseen = {field for field, column in columns.items() if column not in (field, "")} | {"text"}
    unseen |= {"company"} if ready else set()
    names: list[str] = []
    for line in read_table(path, columns):
        try:
            if line.error is None:
                unseen -= line.value.keys()
                names = list(line.value)
                line.value = check_article(line.value, date_order, ready)
        except AmbiguousDate as error:
            raise ValueError(f"{path}, line {line.number}: {error}") from None
        except RowError as error:
            line.error = str(error)
        yield line
    if unseen and names:
        field = max(unseen)
        remedy = f"name it with --{field}-column" + ", or give a --watchlist" * (field == "company")
        raise ValueError(f"{path} has no column '{columns[field]}' among {names[:10]}; {remedy}")


def full_text(article: Row) -> str:
    title, text = article["title"] or "", article["text"] or ""
    return text if text.startswith(title) else f"{title}\n\n{text}".rstrip()


def passage(text: str, sentences: list[Span], mentions: list[Span]) -> str:
    """The sentences around the mentions, with a blank line wherever some are left out."""
    starts = [start for start, _ in sentences[1:]]
    kept = {
        index
        for start, end in mentions
        for index in range(bisect_right(starts, start), bisect_right(starts, end - 1) + AFTER + 1)
    }
    runs = (list(run) for wanted, run in groupby(range(len(sentences)), kept.__contains__) if wanted)
    return "\n\n".join(text[sentences[run[0]][0] : sentences[run[-1]][1]] for run in runs)


def passages(article: Row, watchlist: Watchlist | None) -> list[Row]:
    """The model's input rows for an article: one for each company that it names."""
    if watchlist is None:
        return [{field: article[field] for field in (*READY_FIELDS, "text")}]
    text = full_text(article)
    found = watchlist.find(text)
    sentences = split_sentences(text) if found and len(text) > WHOLE else [(0, len(text))]
    return [
        {
            "company": match.company.name,
            "ticker": match.company.ticker,
            "aliases": match.aliases,
            "text": passage(text, sentences, match.spans),
        }
        for match in found
    ]
