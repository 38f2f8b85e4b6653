"""A run's steps at a glance: a few of them, spread over the file, without reading the rest."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from grpo_guard._core.errors import InputError
from grpo_guard.store import streams
from grpo_guard.store.files import parse_line, whole_lines
from grpo_guard.store.reader import RunReader

T = TypeVar("T")

_TAIL_BYTES = 2**16


def spread_steps(reader: RunReader, kind: type[T], places: int, in_a_row: int = 1) -> Iterator[list[T]]:
    """Some consecutive steps from each of so many evenly spaced places, in order. None comes twice."""
    size = reader.size(streams.STEPS)
    if not size:
        return
    with reader.path(streams.STEPS).open("rb") as file:
        for place in range(places):
            offset = size * place // places
            if offset > file.tell():
                file.seek(offset - 1)
                file.readline()
            if records := _parsed(reader, kind, list(islice(whole_lines(file), in_a_row))):
                yield records


def last_steps(reader: RunReader, kind: type[T], count: int) -> list[T]:
    """At most so many of the newest."""
    size = reader.size(streams.STEPS)
    if not size:
        return []
    with reader.path(streams.STEPS).open("rb") as file:
        if size > _TAIL_BYTES:
            file.seek(size - _TAIL_BYTES)
            file.readline()
        return _parsed(reader, kind, list(whole_lines(file))[-count:])


def _parsed(reader: RunReader, kind: type[T], lines: list[bytes]) -> list[T]:
    """A damaged line is passed over. Whoever reads the whole file is told of it."""
    records = []
    path = reader.path(streams.STEPS)
    for line in lines:
        with suppress(InputError):
            records.append(parse_line(kind, line, path, 0))
    return records
