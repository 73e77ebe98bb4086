"""Training rows: read and check them, vary them, and group them into steps."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from predict import Row, RowError, Span, Task, check_row, find_mentions, open_text, read_lines, split_sentences


@dataclass(frozen=True)
class Example:
    row: Row
    targets: np.ndarray  # (aspects, classes): shares that sum to 1, or all 0 for an aspect with no label.
    evidence: dict[int, Span]  # By the aspect's index.


def mapping(row: Row, field: str, task: Task) -> Row:
    value = {} if row.get(field) is None else row[field]
    if not isinstance(value, dict):
        raise RowError(f"'{field}' must be an object with aspects as its keys")
    if unknown := value.keys() - set(task.aspects):
        raise RowError(f"'{field}' has the unknown aspect {min(unknown)!r}; the task has {task.aspects}")
    return {aspect: cell for aspect, cell in value.items() if cell is not None}


def class_name(label: object, aspect: str, task: Task, what: str = "the label") -> str:
    """The class that a label spells, whatever its letter case and the space around it."""
    typed = str(label).strip().casefold()
    matches = [name for name in task.classes if name == label] or [n for n in task.classes if n.casefold() == typed]
    if not isinstance(label, str) or len(matches) != 1:
        raise RowError(f"{what} for {aspect!r} is {label!r:.40}, not one of {task.classes}")
    return matches[0]


def read_labels(row: Row, field: str, task: Task) -> dict[str, str]:
    return {aspect: class_name(label, aspect, task) for aspect, label in mapping(row, field, task).items()}


def read_span(span: object, aspect: str) -> Span:
    """Evidence as [start, end]. A table with empty cells writes its whole numbers as 75.0."""
    match span:
        case [bool(), _] | [_, bool()]:
            pass
        case [int() | float() as start, int() | float() as end] if start % 1 == end % 1 == 0:
            return int(start), int(end)
    raise RowError(f"the evidence {span!r} for {aspect!r} is not [start, end]")


def teacher_shares(cell: object, task: Task) -> np.ndarray:
    probs = cell.get("probs") if isinstance(cell, dict) else None
    shares = [probs.get(name) for name in task.classes] if isinstance(probs, dict) else [None]
    numbers = np.array([share if isinstance(share, int | float) else np.nan for share in shares], float)
    if not (numbers.min() >= 0 and abs(numbers.sum() - 1) < 0.01):
        raise RowError(f"each cell of 'aspects' needs 'probs' over {task.classes}, as predict.py writes them")
    return numbers / numbers.sum()


def parse_example(value: object, task: Task, distil: float) -> Example:
    """`distil` is the weight of a teacher's predictions (the row's `aspects`) where a cell also has a label."""
    row = check_row(value, task)
    labels, spans = read_labels(row, "labels", task), mapping(row, "evidence", task)
    teacher = mapping(row, "aspects", task) if distil else {}
    if not labels and not teacher:
        raise RowError("no 'labels'" + ("; to learn from predictions, add --distil" if "aspects" in row else ""))
    for field in ("why", "why_not"):
        if not isinstance(row.get(field), str | None):
            raise RowError(f"'{field}' must be a string")
    targets, evidence = np.zeros((len(task.aspects), len(task.classes)), np.float32), {}
    for index, aspect in enumerate(task.aspects):
        span = spans.get(aspect)
        if aspect in labels:
            targets[index, task.classes.index(labels[aspect])] = 1
        if aspect in teacher:
            weight = distil if aspect in labels else 1
            targets[index] += weight * (teacher_shares(teacher[aspect], task) - targets[index])
            span = span or teacher[aspect].get("evidence")
        if span is not None:
            start, end = evidence[index] = read_span(span, aspect)
            if not 0 <= start < end <= len(row["text"]):
                raise RowError(f"the evidence {span!r} for {aspect!r} is not within the text")
    if task.company and not task.decoder and not find_mentions(row["text"], row["company"], row.get("aliases") or ()):
        if set(labels.values()) - {task.no_signal}:
            raise RowError(f"{row['company']!r} has a signal but is not in the text; give its name there in 'aliases'")
    return Example(row, targets, evidence)


def read_examples(paths: Sequence[Path], task: Task, distil: float = 0) -> list[Example]:
    """Every row of the files, or one error that lists what is wrong with them."""
    examples, errors = [], []
    for path in paths:
        with open_text(path) as file:
            for line in read_lines(file):
                try:
                    if line.error:
                        raise RowError(line.error)
                    examples.append(parse_example(line.value, task, distil))
                except RowError as error:
                    errors.append(f"{path}, line {line.number}: {error}")
    if errors:
        raise RowError("\n  ".join([f"{len(errors)} bad rows", *errors[:20]]))
    if paths and not examples:
        raise RowError(f"no rows in {', '.join(map(str, paths))}")
    return examples


def crop(example: Example, task: Task, rng: random.Random) -> Example:
    """A random run of the passage's sentences that holds the company's first mention and all the evidence.

    Its labels stay true, and it costs less to train on. Nothing is cut from the middle, where it could change what
    "the company" refers to.
    """
    row, text = example.row, example.row["text"]
    signals = {index for index, label in np.argwhere(example.targets >= 0.5) if task.classes[label] != task.no_signal}
    mentions = find_mentions(text, row["company"], row.get("aliases") or ())
    if not mentions or not example.targets.any(1).all() or signals - example.evidence.keys():
        return example
    needed, sentences = [mentions[0], *example.evidence.values()], split_sentences(text)
    start = rng.choice([0, *(start for start, _ in sentences[1:] if start <= min(a for a, _ in needed))])
    end = rng.choice([len(text), *(end for _, end in sentences[:-1] if end >= max(b for _, b in needed))])
    evidence = {index: (a - start, b - start) for index, (a, b) in example.evidence.items()}
    return replace(example, row=row | {"text": text[start:end]}, evidence=evidence)


def augment(example: Example, others: Sequence[Example], rng: random.Random) -> Example:
    """Now and then, change a company's row in a way that leaves its labels true."""
    row, draw = example.row, rng.random()
    text, shift = row["text"], 0
    if draw < 0.03:
        changed = rng.choice([text.upper(), text.lower(), text.title()])
        text = changed if len(changed) == len(text) < 300 else text
    elif draw < 0.08:
        text = text.rstrip(".")
    elif draw < 0.16 and len(text) < 400:  # Other companies' news, before or after, says nothing about this one.
        other = rng.choice(others).row["text"]
        if len(other) < 600 and not find_mentions(other, row["company"], row.get("aliases") or ()):
            shift = rng.choice([0, len(other) + 2])
            text = f"{other}\n\n{text}" if shift else f"{text}\n\n{other}"
    evidence = {index: (start + shift, end + shift) for index, (start, end) in example.evidence.items()}
    return replace(example, row=row | {"text": text}, evidence=evidence)


def plan_steps(lengths: list[int], batch_size: int, micro_batch: int, rng: random.Random) -> list[list[list[int]]]:
    """One epoch, as steps of micro-batches of row numbers.

    A micro-batch has rows of like length, so that little is padding. A step mixes several, because rows of one length
    tend to come from one source.
    """
    order = sorted(range(len(lengths)), key=lambda index: lengths[index] * rng.uniform(0.98, 1.02))
    micro = [order[at : at + micro_batch] for at in range(0, len(order), micro_batch)]
    rng.shuffle(micro)
    count = batch_size // micro_batch
    return [micro[at : at + count] for at in range(0, len(micro), count)]
