"""Puts a dump's rollouts in the order of their steps, on disk, so that its size costs no memory.

They lie compressed in a temporary file, so TMPDIR needs room for up to a copy of the dump.
"""

import os
import pickle
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import IO, NamedTuple

from grpo_guard.ingest.dumps.entries import Entry
from grpo_guard.records import Split

# Rollouts wait in memory up to about this size, so that those of a step are written together.
_WAITING_BYTES = 16 * 2**20
_ENTRY_BYTES = 500  # beside its text
_CODEC = "lz4"


class Place(NamedTuple):
    """Where a rollout came from."""

    split: Split
    step: int
    source: int  # the number of a file, or of a table in one
    attempt: tuple[int, int]  # the number of a stream of rows, and how often its steps had gone back


@dataclass(frozen=True, slots=True)
class _Block:
    offset: int
    size: int
    unpacked_size: int


class Spool:
    """Takes rollouts in any order, and gives those of one place. Its file has no name, and goes with it."""

    def __init__(self) -> None:
        self._use(tempfile.TemporaryFile())  # noqa: SIM115
        self._blocks: defaultdict[Place, list[_Block]] = defaultdict(list)
        self._waiting: defaultdict[Place, list[tuple[object, ...]]] = defaultdict(list)
        self._waiting_bytes = 0

    def add(self, place: Place, entry: Entry, size: int) -> None:
        """`size` is that of its text."""
        self._waiting[place].append(tuple(entry))
        self._waiting_bytes += size + _ENTRY_BYTES
        if self._waiting_bytes > _WAITING_BYTES:
            self._write()

    def entries(self, place: Place) -> Iterator[Entry]:
        """In the order in which they came."""
        for block in self._blocks.get(place, ()):
            import pyarrow

            content = pyarrow.decompress(self._read(block), block.unpacked_size, _CODEC)
            yield from map(Entry._make, pickle.loads(content))  # this process has pickled them
        yield from map(Entry._make, self._waiting.get(place, ()))

    def keep_only(self, places: Collection[Place]) -> None:
        """Free the room of all the others."""
        self._waiting = defaultdict(list, {place: rows for place, rows in self._waiting.items() if place in places})
        if not self._waiting:
            self._waiting_bytes = 0
        if self._blocks.keys() <= set(places):
            return
        file = tempfile.TemporaryFile()  # noqa: SIM115
        blocks: defaultdict[Place, list[_Block]] = defaultdict(list)
        for place in places:
            for block in self._blocks.get(place, ()):
                blocks[place].append(replace(block, offset=file.tell()))
                file.write(self._read(block))
        self._close()
        self._use(file)
        self._blocks = blocks

    def _use(self, file: IO[bytes]) -> None:
        self._file = file
        self._close = weakref.finalize(self, file.close)

    def _read(self, block: _Block) -> bytes:
        self._file.seek(block.offset)
        return self._file.read(block.size)

    def _write(self) -> None:
        import pyarrow  # only now, as a small dump does without

        self._file.seek(0, os.SEEK_END)
        for place, rows in self._waiting.items():
            content = pickle.dumps(rows)
            packed = pyarrow.compress(content, _CODEC)
            self._blocks[place].append(_Block(self._file.tell(), len(packed), len(content)))
            self._file.write(packed)
        self._waiting.clear()
        self._waiting_bytes = 0
