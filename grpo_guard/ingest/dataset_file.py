"""Reads the rows of a dataset's file: JSON Lines, a JSON list, Parquet or CSV."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from grpo_guard._core.decoding import WINDOWS, codec_of

T = TypeVar("T")
Row = Mapping[str, Any]

_PARQUET_MARK = b"PAR1"
_VALUE = re.compile(r"\S")


def read_rows(
    path: Path,
    parse: Callable[[Row], T],
    columns: Sequence[str] = (),
    *,
    most: int | None = None,
    keeps_names: bool = False,
) -> list[T]:
    """Each row of a file, parsed. An error names the file and the row.

    Args:
        path: The file.
        parse: Makes an item of a row. It raises KeyError, ValueError or TypeError for a bad one.
        columns: The names of the columns, for a CSV file that has no header. It has one if its first row holds the
            first of these names.
        most: How many rows are read. None is all.
        keeps_names: Whether a CSV file's cells also come under their names as written, and not only in lower case.
    """
    parsed = []
    for place, row in islice(_rows(path, columns, keeps_names), most):
        if not isinstance(row, Mapping):
            raise ValueError(f"{path}, {place}: it is not an object.")
        try:
            parsed.append(parse(row))
        except KeyError as error:
            raise ValueError(f"{path}, {place}: {error} is missing. It has {', '.join(map(repr, row))}.") from None
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}, {place}: {error}.") from None
    return parsed


def _rows(path: Path, columns: Sequence[str], keeps_names: bool) -> Iterator[tuple[str, object]]:
    """Each row, after its place in the file. Parquet is read only as far as its rows are taken."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_PARQUET_MARK))
            if start == _PARQUET_MARK:
                return _numbered(_parquet(path))
            content = start + file.read()
    except OSError as error:
        raise type(error)(f"Cannot read {path}: {error.strerror}.") from None
    text = _unicode_text(path, content)
    if path.suffix.lower() in (".csv", ".tsv"):
        return _csv(path, text, columns, keeps_names)
    return _json(path, text)


def _unicode_text(path: Path, content: bytes) -> str:
    """A file's text. No guess and no damage is taken, since a garbled question would be scored in silence."""
    codec = codec_of(content)
    if codec != WINDOWS:  # which cannot be told from the code pages of other languages
        with suppress(UnicodeDecodeError):
            return content.decode(codec)
    raise ValueError(f"{path} is neither Parquet nor UTF-8 text. Save it as UTF-8.")


def _numbered(rows: Iterable[T]) -> Iterator[tuple[str, T]]:
    for number, row in enumerate(rows, 1):
        yield f"row {number}", row


def _parquet(path: Path) -> Iterator[object]:
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1000):
            yield from batch.to_pylist()
    except (ValueError, OSError) as error:
        raise ValueError(f"{path} is a damaged Parquet file: {error}") from None


def _json(path: Path, text: str) -> Iterator[tuple[str, object]]:
    """One JSON value after another. Each is a row, or a list of rows."""
    decoder = json.JSONDecoder()
    place = 0
    line = 1
    while start := _VALUE.search(text, place):
        line += text.count("\n", place, start.start())
        try:
            value, place = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        if isinstance(value, list):
            yield from _numbered(value)
        else:
            yield f"line {line}", value
        line += text.count("\n", start.start(), place)


def _csv(path: Path, text: str, columns: Sequence[str], keeps_names: bool) -> Iterator[tuple[str, object]]:
    delimiter = ","
    if not columns:  # so the first line is a header, whose names hold no delimiter
        header = text.lstrip().partition("\n")[0]
        delimiter = max(",;\t", key=header.count)
    rows = _csv_rows(path, text, delimiter)
    if not rows:
        return
    first = [cell.strip() for cell in rows[0]]
    lower_case = [cell.lower() for cell in first]
    has_header = not columns or columns[0] in lower_case
    if has_header:
        columns = lower_case
        del rows[0]
    for place, cells in _numbered(rows):
        if len(cells) != len(columns):
            raise ValueError(f"{path}, {place}: {len(cells)} cells, for {', '.join(columns)}.")
        row = dict(zip(columns, cells, strict=True))
        if has_header and keeps_names:
            row.update(zip(first, cells, strict=True))
        yield place, row


def _csv_rows(path: Path, text: str, delimiter: str) -> list[list[str]]:
    """The cells of each row that is not blank."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return [row for row in reader if any(map(str.strip, row))]
    except csv.Error as error:
        raise ValueError(f"{path} is not valid CSV: {error}.") from None
