"""Average several models' predictions of the same rows: `python ensemble.py a.jsonl b.jsonl > mean.jsonl`."""

import argparse
import sys
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from predict import Line, Row, RowError, dumps, open_text, read_lines, run_command


def mean_cell(cells: Sequence[Row]) -> Row:
    """The mean shares, with the evidence of the model that is surest of the label that they give."""
    probs = {name: round(sum(cell["probs"][name] for cell in cells) / len(cells), 4) for name in cells[0]["probs"]}
    label = max(probs, key=probs.__getitem__)
    mean = max(cells, key=lambda cell: cell["probs"][label]) | {"label": label, "probs": probs}
    if "score" in mean:
        mean["score"] = round(sum(cell["score"] for cell in cells) / len(cells), 4)
    return mean


def mean_row(lines: Sequence[Line | None], number: int) -> Row:
    rows = [line.value for line in lines if line]
    try:
        if len(rows) < len(lines) or len({(row.get("company"), row["text"]) for row in rows}) > 1:
            raise RowError(f"row {number} is not the same row in every file")
        aspects = {name: mean_cell([row["aspects"][name] for row in rows]) for name in rows[0]["aspects"]}
        return rows[0] | {"model": "+".join(row["model"] for row in rows), "aspects": aspects}
    except AttributeError, KeyError, TypeError:
        raise RowError(f"row {number} is not a prediction for the same task in every file") from None


def main() -> None:
    parser = argparse.ArgumentParser(description="Average predict.py's outputs for one input, row by row.")
    parser.add_argument("predictions", nargs="+", type=Path)
    files = [read_lines(open_text(path)) for path in parser.parse_args().predictions]
    sys.stdout.buffer.writelines(dumps(mean_row(lines, number)) for number, lines in enumerate(zip_longest(*files), 1))


if __name__ == "__main__":
    run_command(main)
