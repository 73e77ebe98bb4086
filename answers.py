"""Read a key and a system's predictions, and pair them row for row. A row that does not pair is an error."""

import json
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path

import numpy as np

from dataset import class_name, mapping, parse_example, read_labels, read_span, teacher_shares
from metrics import Cells
from predict import Row, RowError, Task, atomic, check_row, dumps, open_text, read_lines, split_sentences

MAX_SLICES = 100


def refuse(source: object, errors: list[str]) -> None:
    if errors:
        raise RowError("\n  ".join([f"{source}: {len(errors)} bad row{'s' * (len(errors) > 1)}", *errors[:10]]))


def read_rows[T](paths: Iterable[Path], parse: Callable[[Row], T]) -> list[T]:
    """Every row of the files, parsed, or one error that lists what is wrong with a file."""
    rows: list[T] = []
    for path in paths:
        errors, before = [], len(rows)
        with open_text(path) as file:
            for line in read_lines(file):
                try:
                    if line.error or not isinstance(line.value, dict):
                        raise RowError(line.error or "not a JSON object; put one object on each line")
                    rows.append(parse(line.value))
                except RowError as error:
                    errors.append(f"line {line.number}: {error}")
        refuse(path, errors)
        if len(rows) == before:
            raise RowError(f"no rows in {path}")
    return rows


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    with atomic(path) as file:
        file.writelines(map(dumps, rows))


def class_numbers(row: Row, field: str, task: Task) -> list[int]:
    labels = read_labels(row, field, task)
    return [task.classes.index(labels[aspect]) if aspect in labels else -1 for aspect in task.aspects]


def read_labelled(paths: Iterable[Path], task: Task) -> list[Row]:
    """Rows with labels. Unlike training, scoring keeps a row whose company cannot be found in its text."""
    lenient = replace(task, company=False)

    def parse(row: Row) -> Row:
        if isinstance(labels := row.get("labels"), dict) and labels and labels.keys().isdisjoint(task.aspects):
            raise RowError(f"'labels' has {list(labels)}, and the task has {task.aspects}; give the rows' --task")
        if not labels:
            raise RowError("no 'labels'")
        class_numbers(row, "second_labels", task)
        return parse_example(check_row(row, task), lenient, 0).row

    return read_rows(paths, parse)


def check_prediction(row: Row, task: Task) -> Row:
    if not (cells := mapping(row, "aspects", task)):
        raise RowError(f"the system failed on it: {row['error']}" if "error" in row else "no 'aspects' to score")
    for aspect, cell in cells.items():
        if not isinstance(cell, dict):
            raise RowError(f"the cell for {aspect!r} must be an object with a 'label'")
        cells[aspect] = cell | {"label": class_name(cell.get("label"), aspect, task)}
        if cell.get("probs") is not None:
            teacher_shares(cell, task)
        if cell.get("evidence") is not None:
            cells[aspect]["evidence"] = read_span(cell["evidence"], aspect)
    return row | {"aspects": cells}


def read_predictions(path: Path, task: Task) -> list[Row]:
    return read_rows([path], lambda row: check_prediction(row, task))


def spelled(value: object) -> str:
    """A field's value as a person would type it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def identity(row: Row, fields: Sequence[str]) -> tuple[str, ...]:
    return tuple(spelled(row.get(field)) for field in fields)


def describe(row: Row) -> str:
    return f"id {row['id']!r:.60}" if row.get("id") is not None else f"the row with the text {row.get('text')!r:.60}"


def contrast(*values: object) -> str:
    """Values from where they begin to differ, with escapes, since the difference may be one that cannot be seen."""
    texts = [spelled(value) for value in values]
    start = len(commonprefix(texts))
    return " against ".join(ascii(text[max(0, start - 10) : start + 20]) for text in texts)


def unit_numbers(rows: list[Row]) -> np.ndarray:
    """The same number for rows that are not independent: those of one passage, or of one `group`."""
    units = [
        ("text", row["text"]) if row.get("group") in (None, "") else ("group", spelled(row["group"])) for row in rows
    ]
    numbers = {unit: number for number, unit in enumerate(sorted(set(units)))}
    return np.array([numbers[unit] for unit in units])


def subset(rows: list[Row], size: int | None, seed: int) -> list[Row]:
    """A seeded sample of whole passages, but for the last. With one seed, a larger sample holds each smaller one."""
    units = unit_numbers(rows)
    places = np.array(random.Random(seed).sample(range(units.max() + 1), units.max() + 1))
    return [rows[at] for at in sorted(np.argsort(places[units], kind="stable")[:size])]


class Key:
    """The right answers."""

    def __init__(self, rows: list[Row], task: Task) -> None:
        self.rows, self.task = rows, task
        self.truth = np.array([class_numbers(row, "labels", task) for row in rows])
        self.units = unit_numbers(rows)

    def pair(self, predictions: list[Row], source: object) -> list[Row]:
        """The predictions in the key's order: by id where that tells its rows apart, or else by the whole input."""
        ids = {spelled(row["id"]) for row in self.rows if row.get("id") is not None}
        have_ids = any(row.get("id") is not None for row in predictions)
        fields = ["id"] if have_ids and len(ids) == len(self.rows) else [*["id"] * bool(ids and have_ids), "text"]
        fields += ["company"] * (self.task.company and "text" in fields)
        waiting: defaultdict[tuple[str, ...], deque[Row]] = defaultdict(deque)
        for row in predictions:
            waiting[identity(row, fields)].append(row)
        paired, errors = [], []
        for row in self.rows:
            if not (queue := waiting[identity(row, fields)]):
                errors.append(f"{describe(row)} has no prediction with the same {' and '.join(fields)}")
                continue
            paired.append(match := queue.popleft())
            for name in ("text", "company"):
                if name in row and (given := match.get(name, row[name])) != row[name]:
                    errors.append(f"{describe(row)} has another '{name}' in the key: {contrast(row[name], given)}")
        known = {identity(row, fields) for row in self.rows}
        for which, queue in waiting.items():
            errors += [f"{describe(row)} is {'repeated' if which in known else 'not in the key'}" for row in queue]
        refuse(source, errors)
        return paired

    def blank(self, guess: np.ndarray) -> Cells:
        probs = np.full((*guess.shape, len(self.task.classes)), np.nan)
        return Cells(self.units, self.truth, guess, probs, np.full(guess.shape, np.nan))

    def second(self) -> Cells:
        """The key's second labelling, which may cover only some rows."""
        return self.blank(np.array([class_numbers(row, "second_labels", self.task) for row in self.rows]))

    def mark(self, predictions: list[Row], source: object = "the predictions") -> Cells:
        """Checked predictions beside the key. An aspect, or `probs`, may be left out, but not on some rows only."""
        paired, cells, errors = self.pair(predictions, source), self.blank(np.full_like(self.truth, -1)), []
        for index, aspect in enumerate(self.task.aspects):
            column = [row["aspects"].get(aspect, {}) for row in paired]
            has_probs = any(cell.get("probs") is not None for cell in column)
            for at in np.flatnonzero(self.truth[:, index] >= 0).tolist() if any(column) else ():
                if not (cell := column[at]) or (has_probs and cell.get("probs") is None):
                    errors.append(f"{describe(self.rows[at])} has no {'probs' if cell else 'cell'} for {aspect!r}")
                    continue
                cells.guess[at, index] = self.task.classes.index(cell["label"])
                if has_probs:
                    cells.probs[at, index] = [cell["probs"][name] for name in self.task.classes]
        refuse(source, errors)
        if not cells.groups():
            raise RowError(f"{source} does not cover the key's aspects, so there is nothing to score")
        if any("evidence" in cell for row in paired for cell in row["aspects"].values()):
            for at, (row, prediction) in enumerate(zip(self.rows, paired, strict=True)):
                cells.found[at] = self.evidence_found(row, prediction["aspects"])
        return cells

    def evidence_found(self, row: Row, cells: Row) -> np.ndarray:
        found, text = np.full(len(self.task.aspects), np.nan), row["text"]
        labels, spans = read_labels(row, "labels", self.task), mapping(row, "evidence", self.task)
        for aspect, span in spans.items() if spans and len(split_sentences(text)) > 1 else ():
            if aspect in cells and cells[aspect]["label"] == labels.get(aspect) != self.task.no_signal:
                given = cells[aspect].get("evidence") or (0, 0)
                wanted = text[slice(*read_span(span, aspect))]
                found[self.task.aspects.index(aspect)] = text[slice(*given)].strip() == wanted.strip()
        return found

    def slices(self, field: str) -> dict[str, np.ndarray]:
        """Which rows have each value of a field."""
        if not any(field in row for row in self.rows):
            raise ValueError(f"no row of the key has '{field}'; the first has {list(self.rows[0])}")
        values = np.array([spelled(row.get(field)) for row in self.rows], object)
        if len(names := sorted(set(values))) > MAX_SLICES:
            raise ValueError(f"'{field}' has {len(names):,} values, and slices are limited to {MAX_SLICES}")
        return {name: values == name for name in names}
