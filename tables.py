"""Read JSONL, CSV, TSV and Parquet files, gzipped or not, as rows with known field names."""

import csv
import gzip
import zlib
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import IO

from predict import MAX_LINE, SURROGATE, Line, Row, read_lines

HEADER_LINES = 20  # A spreadsheet may have a title and notes above its header.
NO_DELIMITER = "\x1f"  # In a file of one column, a comma is part of the value.


def column_key(name: str) -> str:
    """A header without its case, spaces and punctuation."""
    return "".join(filter(str.isalnum, name.casefold()))


def is_blank(value: object) -> bool:
    """Whether a cell is empty. NaN is how pandas writes that."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def open_table(path: Path) -> IO[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape")


def utf8_lines(file: IO[str]) -> Iterator[str]:
    for number, text in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        if len(text) > MAX_LINE:
            raise ValueError(f"line {number} is past the limit of {MAX_LINE:,} characters")
        if SURROGATE.search(text) or "\0" in text:
            raise ValueError(f"line {number} is not UTF-8 text, or holds a NUL; save the file as CSV UTF-8")
        yield text


def find_header(lines: list[str], column: str) -> tuple[int, str]:
    """The index of the line that names the column, and that line's delimiter."""
    found = []
    for index, line in enumerate(lines):
        for delimiter in (NO_DELIMITER, ",", ";", "\t", "|"):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if column_key(column) in map(column_key, cells):
                found.append((-sum(map(bool, cells)), -len(cells), index, delimiter))
    if not found:
        first = next((line.strip() for line in lines if line.strip()), "")
        raise ValueError(f"no column is named '{column}'; the file starts with {first[:120]!r}")
    return min(found)[2:]  # The fullest line, because a title above it may be the same word.


def delimited_rows(path: Path, column: str) -> Iterator[Line]:
    csv.field_size_limit(MAX_LINE)
    with open_table(path) as file:
        lines = utf8_lines(file)
        top = list(islice(lines, HEADER_LINES))
        skipped, delimiter = find_header(top, column)
        reader = csv.reader(chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
        number = skipped + 1
        try:
            header = [name.strip() for name in next(reader)]
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise ValueError(f"two columns are named '{twice[0]}'")
            number = skipped + reader.line_num + 1
            for cells in reader:
                if any(cell.strip() for cell in cells[len(header) :]):
                    yield Line(number, "", error=f"more cells than the header; quote any value that has {delimiter!r}")
                elif [cell.strip() for cell in cells] != header:  # Joined files repeat their header.
                    padded = zip(header, chain(cells, [""] * len(header)), strict=False)
                    yield Line(number, "", {name: cell for name, cell in padded if name})
                number = skipped + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f'line {number} has a stray quotation mark ({error}); inside quotes, write ""') from None


def parquet_rows(path: Path) -> Iterator[Line]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(256))
        yield from (Line(number, "", row) for number, row in enumerate(rows, 1))


def raw_rows(path: Path, column: str) -> Iterator[Line]:
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind in (".jsonl", ".ndjson", ".json"):
        with open_table(path) as file:
            yield from read_lines(file)
    elif kind in (".csv", ".tsv", ".tab", ".txt"):
        yield from delimited_rows(path, column)
    elif kind in (".parquet", ".pq"):
        yield from parquet_rows(path)
    else:
        raise ValueError("the name must end in .jsonl, .csv, .tsv (each may add .gz) or .parquet; export it as one")


def renamed(row: Row, fields: Mapping[str, str], ignored: list[str]) -> Row:
    """The row with each wanted column under its field's name. Another column of that name gets `input_` before it."""
    result = {}
    for name, value in row.items():
        key = column_key(name)
        field = fields.get(key) or (f"input_{name}" if key in ignored else name)
        if field in result:
            raise ValueError(f"two columns could be '{field}'; remove or rename one")
        result[field] = value
    return result


def read_table(path: Path, columns: Mapping[str, str]) -> Iterator[Line]:
    """The rows that are not blank. `columns` gives each field's column ("" for none), the required field first."""
    fields = {column_key(column): field for field, column in columns.items() if column}
    try:
        for line in raw_rows(path, next(iter(columns.values()))):
            if line.error is None and not isinstance(line.value, dict):
                line.error = f"a {type(line.value).__name__}, not an object; put one object on each line"
            if line.error is None:
                if all(map(is_blank, line.value.values())):
                    continue
                line.value = renamed(line.value, fields, list(columns))
            yield line
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
