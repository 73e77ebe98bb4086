"""The record that a scan keeps in its output folder, so that it can resume, and add tomorrow's articles.

It is one SQLite file, and each step is a transaction: a killed run leaves whole steps or none.
"""

import json
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from articles import content_key
from predict import ModelError, Row

FORMAT_VERSION = 1
SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS articles (number INTEGER PRIMARY KEY, key TEXT UNIQUE, id TEXT, fields TEXT, text TEXT);
CREATE INDEX IF NOT EXISTS article_ids ON articles (id);
CREATE TABLE IF NOT EXISTS passages (article INTEGER, fields TEXT);
CREATE TABLE IF NOT EXISTS labels (key TEXT PRIMARY KEY, fields TEXT);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Store:
    """Articles are numbered as they arrive. The settings `matched` and `finished` say how far each step has come."""

    def __init__(self, path: Path) -> None:
        self.folder = path.parent
        self.db = sqlite3.connect(path)
        if (found := self.value("PRAGMA user_version")) > FORMAT_VERSION:
            raise ValueError(f"{path} has format version {found}, which needs a newer FinSent")
        self.db.executescript(SCHEMA)

    def close(self) -> None:
        self.db.close()

    def value(self, query: str, *arguments: object) -> int:
        return (self.db.execute(query, arguments).fetchone() or [0])[0] or 0

    def get(self, name: str) -> str | None:
        return (self.db.execute("SELECT value FROM settings WHERE name = ?", [name]).fetchone() or [None])[0]

    def put(self, name: str, value: object) -> None:
        self.db.execute("REPLACE INTO settings VALUES (?, ?)", [name, str(value)])

    def count(self) -> int:
        return self.value("SELECT max(number) FROM articles")

    def add(self, articles: Iterable[Row], model: str, kind: str) -> int:
        """Keep the articles that are new, and give their number. If the input is refused, none is kept."""
        if (other := self.get("model")) not in (None, model):
            raise ModelError(f"{self.folder} has rows from model {other}, not {model}; name a new output folder")
        if (other := self.get("kind")) not in (None, kind):
            raise ValueError(f"{self.folder} holds {other}, not {kind}; name a new output folder")
        before, seen = self.count(), Counter[str]()
        unfinished = self.db.execute("SELECT key FROM articles WHERE number > ?", [int(self.get("finished") or 0)])
        awaited = {key for (key,) in unfinished}
        with self.db:
            for article in articles:
                seen[content := content_key(article)] += 1
                awaited.discard(key := f"{content}-{seen[content]}")
                if not self.value("SELECT 1 FROM articles WHERE key = ?", key):
                    self.insert(key, article, before)
            if awaited:
                raise ValueError(
                    f"the unfinished scan in {self.folder} has {len(awaited):,} articles that this input lacks or has "
                    "changed; finish it with its own input, or name a new output folder"
                )
            self.put("model", model)
            self.put("kind", kind)
        return self.count() - before

    def insert(self, key: str, article: Row, earlier: int) -> None:
        """Add an article, unless its id belongs to another one among the `earlier` first."""
        name = None if article["id"] is None else json.dumps(str(article["id"]))
        query = "SELECT key FROM articles WHERE id = ? AND number <= ?"
        contents = {other.partition("-")[0] for (other,) in self.db.execute(query, [name, earlier])}
        if contents and key.partition("-")[0] not in contents:
            raise ValueError(
                f"the article with id {name} is not the one scanned into {self.folder} before; "
                "name a new output folder, or ignore ids with --id-column ''"
            )
        fields = article | {"id": key[:12] if name is None else article["id"], "text": None}
        self.db.execute(
            "INSERT INTO articles (key, id, fields, text) VALUES (?, ?, ?, ?)",
            [key, name, json.dumps(fields), json.dumps(article["text"])],
        )

    def match(self, rules: str, passages: Callable[[Row], list[Row]]) -> None:
        """Find the passages of the new articles, or of them all if the `rules` have changed."""
        done = int(self.get("matched") or 0) if self.get("rules") == rules else 0
        with self.db:
            self.db.execute("DELETE FROM passages WHERE article > ?", [done])
            articles = self.db.execute("SELECT number, fields, text FROM articles WHERE number > ?", [done])
            for number, fields, text in articles:
                rows = passages(json.loads(fields) | {"text": json.loads(text)})
                self.db.executemany("INSERT INTO passages VALUES (?, ?)", [(number, json.dumps(row)) for row in rows])
            self.put("rules", rules)
            self.put("matched", self.count())

    def passages(self) -> Iterator[tuple[Row, Row]]:
        """Each passage with its article's fields, in the order of arrival."""
        query = "SELECT a.fields, p.fields FROM passages p JOIN articles a ON a.number = p.article ORDER BY p.rowid"
        return ((json.loads(article), json.loads(passage)) for article, passage in self.db.execute(query))

    def labelled(self) -> set[str]:
        return {key for (key,) in self.db.execute("SELECT key FROM labels")}

    def labels(self, key: str) -> Row:
        return json.loads(self.db.execute("SELECT fields FROM labels WHERE key = ?", [key]).fetchone()[0])

    def save_labels(self, labels: Iterable[tuple[str, str]]) -> None:
        with self.db:
            self.db.executemany("INSERT OR IGNORE INTO labels VALUES (?, ?)", labels)

    def finish(self) -> None:
        with self.db:
            self.put("finished", self.count())
