"""The table of log formats: how each is recognised from a file's content, and what reads it.

To add a format, write a module with two functions, and add `Format(mine.recognises, mine.read)` to FORMATS. Unpacking,
decoding, the names of metrics and the splitting into runs are done for it.

    def recognises(log):
        return log.text_head.startswith("MINE")

    def read(log, metadata):
        metadata.format = "mine"
        for line in log.lines(skip=len("MINE") + 1):
            step, reward = line.split(">")
            yield {"global_step": step, "reward_mean": reward}
"""

import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

from grpo_guard.ingest import (
    console,
    delimited,
    json_document,
    json_lines,
    parquet,
    tensorboard,
    trackio_database,
    wandb_files,
)
from grpo_guard.ingest.log_file import LogFile
from grpo_guard.ingest.metadata import MAX_FILE_BYTES, LogError, LogMetadata, Row

_GZIP_START = b"\x1f\x8b"
# Control, private-use and damaged characters: what any encoding makes of a binary file.
_NO_TEXT = re.compile("[\x00-\x07\x0e-\x1a\ue000-\uf8ff\ufffd]")
_NO_LOGS = {
    b"PK\x03\x04": "it is a zip archive, a spreadsheet or a PyTorch file. Unpack it, or save the sheet as CSV.",
    b"\xd0\xcf\x11\xe0": "it is a spreadsheet. Save it as CSV.",
    b"version https://git-lfs": "it is a Git LFS pointer, not the log itself. Run `git lfs pull`.",
}


@dataclass(frozen=True)
class Format:
    """One kind of log.

    Attributes:
        recognises: Whether a file is of this kind, going by its `head` or `text_head`.
        read: Gives its rows, under the file's own names. It sets the metadata's `format`, and what else it learns.
        binary: Whether it may be a file that is no text.
        grows: How a file that is still being written can be followed. "lines" and "records" are added at its end.
            With "itself", `read` is called again with the same metadata, and gives only the rows that are new.
            If empty, the file has to be read anew.
    """

    recognises: Callable[[LogFile], bool]
    read: Callable[[LogFile, LogMetadata], Iterator[Row]]
    binary: bool = False
    grows: str = ""


def _read_console(log: LogFile, metadata: LogMetadata) -> Iterator[Row]:
    return console.rows_of(log.lines(), metadata)


CONSOLE = Format(lambda log: True, _read_console, grows="lines")
# The first that recognises a file reads it. Text that none recognises is read as console output.
FORMATS = [
    Format(parquet.recognises, parquet.read, binary=True),
    Format(tensorboard.recognises, tensorboard.read, binary=True, grows="records"),
    Format(wandb_files.recognises, wandb_files.read, binary=True, grows="itself"),
    Format(trackio_database.recognises, trackio_database.read, binary=True, grows="itself"),
    Format(json_lines.recognises, json_lines.read, grows="lines"),
    Format(json_document.recognises, json_document.read),
    Format(delimited.recognises, delimited.read, grows="lines"),
]


def read_rows(path: Path, metadata: LogMetadata) -> Iterator[Row]:
    """The rows of a log in any of the formats, packed with gzip or not. What else it says goes into `metadata`."""
    with opened(path) as log:
        yield from format_of(log).read(log, metadata)


@contextmanager
def opened(path: Path) -> Iterator[LogFile]:
    """A log, unpacked if it is gzip. A file past the limits, or damage met within the block, raises LogError."""
    if not path.exists():
        raise LogError("there is no such file or folder.")
    if not path.is_file():
        raise LogError("it is not a regular file.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise LogError(f"it is larger than the limit of {MAX_FILE_BYTES // 2**30} GiB.")
    try:
        with path.open("rb") as file:
            yield LogFile(_unpacked(file), path.name)
    except RecursionError:
        raise LogError("it is nested deeper than the limit of about 1,000 levels.") from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise LogError(f"it is a damaged gzip file: {error}.") from None


def format_of(log: LogFile) -> Format:
    """The format of a file, told from its start. One that is no log raises LogError."""
    for start, problem in _NO_LOGS.items():
        if log.head.startswith(start):
            raise LogError(problem)
    for format_ in FORMATS:
        if format_.binary and format_.recognises(log):
            return format_
    _require_text(log.text_head)
    for format_ in FORMATS:
        if not format_.binary and format_.recognises(log):
            return format_
    return CONSOLE


def _require_text(head: str) -> None:
    if not head.strip():
        raise LogError("it is empty.")
    start = head[:4096]
    if len(_NO_TEXT.findall(start)) > len(start) / 20 and "reward" not in head:
        raise LogError("it is a binary file, and neither TensorBoard events nor parquet.")


def _unpacked(file: BinaryIO) -> BinaryIO:
    start = file.read(len(_GZIP_START))
    file.seek(0)
    if start == _GZIP_START:
        return cast(BinaryIO, _BoundedGzip(fileobj=file))
    return file


class _BoundedGzip(gzip.GzipFile):
    def read1(self, size: int = -1) -> bytes:
        if self.tell() > MAX_FILE_BYTES:
            raise LogError(f"it unpacks to more than the limit of {MAX_FILE_BYTES // 2**30} GiB.")
        return super().read1(size)
