"""Gives the part of a growing file that has not been read yet."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from grpo_guard._core.decoding import codec_of
from grpo_guard.ingest.formats import opened
from grpo_guard.ingest.log_file import LogFile

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_CHUNK = 2**20
# So many bytes at a file's start, and before the place that has been reached, show that it is still the same file.
_MARK_BYTES = 256
_RECORD_LENGTH = struct.Struct("<Q")
_RECORD_FRAME = 16  # of a TFRecord: its length, and two checksums
_ENTRY_START = b"\n-----"


class Rewritten(Exception):
    """What has been read of a run no longer holds, as after a resume, so all of it has to be read again."""


class FollowedFile:
    """One file, and how far it has been read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp: tuple[int, int, int] | None = None
        self._offset = 0
        self._marks = b""
        self._can_go_on = True  # False once it has been read in a way that cannot be continued

    @property
    def was_read(self) -> bool:
        return self._stamp is not None

    def has_changed(self) -> bool:
        return self._stamp != _stamp_of(self.path)

    def has_more(self) -> bool:
        """Whether it has changed, or ends in something that is not whole, and was left for later."""
        return self.has_changed() or (self._can_go_on and self._stamp is not None and self._offset < self._stamp[1])

    def was_rewritten(self) -> bool:
        """Whether it has changed in a way that puts what was read in doubt."""
        if not self.was_read or not self.has_changed():
            return False
        if not self._can_go_on:
            return True
        with self.path.open("rb") as file:
            return _marks_of(file, self._offset) != self._marks

    def skip(self) -> None:
        """Take the file as read, as it is now."""
        self._stamp = _stamp_of(self.path)

    @contextmanager
    def unread(self, grows: str, heading_lines: int = 0, *, to_the_end: bool) -> Iterator[LogFile]:
        """What is new, as a file of its own. It counts as read once the block has ended without an error.

        Args:
            grows: What is added to such a file: "lines", "cells" of CSV, debug "entries", or TensorBoard's "records".
                With "itself", and with anything else, the whole file is given.
            heading_lines: So many of the file's first lines are put before each later piece.
            to_the_end: Whether to give a last line that has no end too.
        """
        stamp = _stamp_of(self.path)
        with opened(self.path) as whole:
            file = whole.binary()
            is_plain = isinstance(file, io.BufferedReader)  # and not packed
            is_bytewise = grows == "records" or codec_of(whole.head) in ("utf-8-sig", "cp1252")
            if grows not in _ENDS or not (is_plain and is_bytewise):
                yield whole
                self._can_go_on = grows == "itself"
                self._stamp = stamp
                return

            whole_end = _ENDS[grows](file, self._offset, stamp[1])
            end = stamp[1] if to_the_end else whole_end
            file.seek(0)
            heading = b"".join(file.readline() for _ in range(heading_lines if self._offset else 0))
            yield LogFile(io.BufferedReader(_Piece(heading, file, self._offset, end), _CHUNK), self.path.name)
            self._can_go_on = end == whole_end
            self._offset = end
            self._marks = _marks_of(file, end)
            self._stamp = stamp


def _stamp_of(path: Path) -> tuple[int, int, int]:
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _marks_of(file: BinaryIO, offset: int) -> bytes:
    size = min(_MARK_BYTES, offset)
    file.seek(0)
    start = file.read(size)
    file.seek(offset - size)
    return start + file.read(size)


def _after_last(file: BinaryIO, start: int, end: int, *marks: bytes) -> int:
    """The offset after the first byte of the last of any of the marks, or `start` if there is none."""
    overlap = max(map(len, marks)) - 1
    for position in reversed(range(start, end, _CHUNK)):
        file.seek(position)
        chunk = file.read(min(_CHUNK + overlap, end - position))
        found = max(map(chunk.rfind, marks))
        if found >= 0:
            return position + found + 1
    return start


def _end_of_lines(file: BinaryIO, start: int, end: int) -> int:
    return _after_last(file, start, end, b"\n", b"\r")


def _end_of_entries(file: BinaryIO, start: int, end: int) -> int:
    """An entry is whole once the next has begun."""
    return _after_last(file, start, end, _ENTRY_START)


def _end_of_cells(file: BinaryIO, start: int, end: int) -> int:
    """A line end within quotes is part of a cell."""
    file.seek(start)
    position = whole = start
    quotes = 0
    while position < end and (line := file.readline(min(_CHUNK, end - position))):
        position += len(line)
        quotes += line.count(b'"')
        if quotes % 2 == 0 and line.endswith(b"\n"):
            whole = position
    return whole


def _end_of_records(file: BinaryIO, start: int, end: int) -> int:
    position = start
    while position + _RECORD_FRAME <= end:
        file.seek(position)
        (length,) = _RECORD_LENGTH.unpack(file.read(_RECORD_LENGTH.size))
        if position + _RECORD_FRAME + length > end:
            break
        position += _RECORD_FRAME + length
    return position


_ENDS = {"lines": _end_of_lines, "entries": _end_of_entries, "cells": _end_of_cells, "records": _end_of_records}


class _Piece(io.RawIOBase):
    """Some bytes, and then a stretch of a file."""

    def __init__(self, heading: bytes, file: BinaryIO, start: int, end: int) -> None:
        self._heading = heading
        self._file = file
        self._start = start
        self._size = len(heading) + end - start
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        wanted = max(min(len(view), self._size - self._position), 0)
        data = self._heading[self._position : self._position + wanted]
        if not data:
            self._file.seek(self._start + self._position - len(self._heading))
            data = self._file.read(wanted)
        view[: len(data)] = data
        self._position += len(data)
        return len(data)
