"""An open log, as the table of formats and the readers see it."""

from collections.abc import Iterator
from functools import cached_property
from typing import BinaryIO, TextIO

from grpo_guard._core.decoding import open_text
from grpo_guard.ingest.metadata import MAX_PIECE_CHARACTERS, LogError

_HEAD_BYTES = 4096
_HEAD_CHARACTERS = 2**18


class LogFile:
    """A log's start, by which its format is recognised, and its whole content as a stream of bytes or of text.

    Args:
        file: The content, unpacked and seekable.
        name: The file's, where it is known.

    Attributes:
        head: Its first bytes.
    """

    def __init__(self, file: BinaryIO, name: str = "") -> None:
        self.name = name
        self._file = file
        self.head = file.read(_HEAD_BYTES)

    @cached_property
    def text_head(self) -> str:
        """Its first characters."""
        return self.text().read(_HEAD_CHARACTERS)

    def binary(self) -> BinaryIO:
        """The bytes, from the start."""
        self._file.seek(0)
        return self._file

    def text(self, skip: int = 0) -> TextIO:
        """The text, after its first `skip` characters."""
        self._text.seek(0)
        self._text.read(skip)
        return self._text

    def lines(self, skip: int = 0) -> Iterator[str]:
        """The lines of that text. One that is too long to hold in memory raises."""
        text = self.text(skip)
        while line := text.readline(MAX_PIECE_CHARACTERS):
            if len(line) == MAX_PIECE_CHARACTERS:
                raise LogError(f"a line is longer than the limit of {MAX_PIECE_CHARACTERS:,} characters.")
            yield line

    @cached_property
    def _text(self) -> TextIO:
        return open_text(self._file)
