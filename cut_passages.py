"""Cut unlabelled rows out of articles, for a teacher to label.

python cut_passages.py articles.jsonl.gz --companies train.jsonl --hold-out dev.jsonl test.jsonl > unlabelled.jsonl
"""

import argparse
import random
import sys
from collections.abc import Iterator
from pathlib import Path

from ahocorasick_rs import AhoCorasick, MatchKind

from join_labels import read
from predict import VAGUE_WORDS, Row, dumps, find_mentions, name_words, positive, run_command, split_sentences

PHRASE = 8  # Words. A passage that shares this many in a row with held-out text is dropped.
MOST_SENTENCES, MOST_CHARACTERS = 5, 900


def phrases(text: str) -> set[tuple[str, ...]]:
    words = name_words(text)
    return {tuple(words[at : at + PHRASE]) for at in range(max(1, len(words) - PHRASE + 1))}


def passages(text: str, names: AhoCorasick, most: int, rng: random.Random) -> Iterator[Row]:
    """For up to `most` of the text's pairs of a sentence and a company in it, a random run of sentences around it."""
    sentences = split_sentences(text)
    pairs = [
        (at, name)
        for at, (start, end) in enumerate(sentences)
        for name in dict.fromkeys(names.find_matches_as_strings(text[start:end]))
        if find_mentions(text[start:end], name)
    ]
    for at, name in rng.sample(pairs, min(most, len(pairs))):
        count = rng.randint(1, MOST_SENTENCES)
        first = max(0, at - rng.randrange(count))
        passage = text[sentences[first][0] : sentences[min(first + count, len(sentences)) - 1][1]]
        if len(passage) <= MOST_CHARACTERS:
            yield {"company": name, "text": passage}


def main() -> None:
    parser = argparse.ArgumentParser(description="Cut short passages around the companies that articles name.")
    parser.add_argument("articles", nargs="+", type=Path, help="JSONL or gzipped JSONL files with `text`")
    parser.add_argument("--companies", nargs="+", type=Path, required=True, help="rows whose `company` to look for")
    parser.add_argument("--hold-out", nargs="+", type=Path, default=[], help="rows whose text must stay out")
    parser.add_argument("--most", type=positive, default=20, help="passages from one article (default: 20)")
    args = parser.parse_args()

    def column(paths: list[Path], field: str) -> list[str]:
        return list(dict.fromkeys(row[field] for path in paths for row in read(path) if row.get(field)))

    known = [name for name in column(args.companies, "company") if len(name) > 1 and name.lower() not in VAGUE_WORDS]
    names = AhoCorasick(known, matchkind=MatchKind.LeftmostLongest)
    held = {phrase for text in column(args.hold_out, "text") for phrase in phrases(text)}
    rng = random.Random(0)
    rows = (row for text in column(args.articles, "text") for row in passages(text, names, args.most, rng))
    sys.stdout.buffer.writelines(dict.fromkeys(dumps(row) for row in rows if held.isdisjoint(phrases(row["text"]))))


if __name__ == "__main__":
    run_command(main)
