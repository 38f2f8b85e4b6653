"""The one place where a user's bytes become text. charset_normalizer says which encodings fit them.

It is shown a file's start, up to its first characters beyond ASCII. If those very characters are damaged, UTF-8 may be
taken for Windows' encoding, which garbles later names with accents. UTF-16 that begins with text in another script
needs its BOM.
"""

import io
import re
from typing import BinaryIO, TextIO

from charset_normalizer import from_bytes

WINDOWS = "cp1252"

# The encodings that the library may name, each with the codec that reads it and its rank. Nearly any bytes are valid
# UTF-16, and most UTF-8 is valid cp1252, so where several fit the lowest rank holds, and then the library's order.
_CANDIDATES = {
    "utf_8": ("utf-8-sig", 0),
    "cp1252": (WINDOWS, 1),
    "cp850": ("utf-8-sig", 2),  # it takes any byte, so damaged text gets this name and not UTF-16's
    "utf_16": ("utf-16", 3),
    "utf_16_le": ("utf-16-le", 3),
    "utf_16_be": ("utf-16-be", 3),
    "utf_32": ("utf-32", 3),
}
# A log is far messier than the prose that the library expects. UTF-16, read a byte at a time, scores 4.
_MAX_MESS = 3.0

_HEAD_BYTES = 8192
# One cut or damaged character makes the library rule an encoding out. So it is shown no more than it needs, in
# units of four bytes, which split no character of UTF-16 or UTF-32.
_SAMPLE = re.compile(
    rb"""
    (?:[\0-\x7f]{4}){0,1024}                        # ASCII,
    (?:.{4})*?                                      # the first characters beyond it,
    (?: (?:[\0-\x7f]{4}){1,64} | [^\0]{1,6}\n\Z )   # and a little more ASCII, or the file's end
    |
    """,
    re.DOTALL | re.VERBOSE,
)
# It also takes a terminal's escapes and backspaces for signs of a wrong encoding.
_TERMINAL_CODES = bytes.maketrans(b"\x1b\b", b"  ")


def codec_of(content: bytes) -> str:
    """The name of the codec that reads a file, from its content or the start of it."""
    sample = _SAMPLE.findall(content[:_HEAD_BYTES])[0].translate(_TERMINAL_CODES)
    matches = from_bytes(sample, threshold=_MAX_MESS, cp_isolation=list(_CANDIDATES), preemptive_behaviour=False)
    fitting = [_CANDIDATES[match.encoding] for match in matches]
    codec, _ = min(fitting, key=lambda candidate: candidate[1], default=_CANDIDATES["utf_8"])
    return codec


def open_text(file: BinaryIO) -> TextIO:
    """A seekable file as a stream of text, in which a damaged character is U+FFFD.

    A carriage return ends a line too, which parts a progress bar from what is printed over it.
    """
    file.seek(0)
    codec = codec_of(file.read(_HEAD_BYTES))
    file.seek(0)
    return io.TextIOWrapper(file, encoding=codec, errors="replace", newline=None)
