"""Rebuild training rows from data/labels.jsonl, which has our labels of real text but not the text.

python join_labels.py articles.jsonl.gz > labelled.jsonl
"""

import argparse
import gzip
import hashlib
import json
import sys
from pathlib import Path

from predict import HERE, Row, RowError, dumps, run_command


def checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def join(label: Row, articles: dict[str, str]) -> Row:
    """A label with its passage. The checksum guards against a copy of the article in which the offsets have moved."""
    text = articles.get(label["article"], "")[label["start"] : label["end"]]
    if checksum(text) != label["checksum"]:
        raise RowError(f"article {label['article']} is missing, or is not the text that {label['id']} labels")
    return label | {"text": text}


def read(path: Path) -> list[Row]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        return [json.loads(line) for line in file if line.strip()]


def main() -> None:
    parser = argparse.ArgumentParser(description="Join labels to the articles that they point into.")
    parser.add_argument("articles", type=Path, help="JSONL or gzipped JSONL with each article's id and text")
    parser.add_argument("--labels", type=Path, default=HERE / "data" / "labels.jsonl")
    args = parser.parse_args()
    articles = {row.get("id", ""): row.get("text", "") for row in read(args.articles)}
    sys.stdout.buffer.writelines([dumps(join(label, articles)) for label in read(args.labels)])


if __name__ == "__main__":
    run_command(main)
