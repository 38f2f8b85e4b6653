"""The frames around the records of a `.wandb` file, which are those of a LevelDB log with CRC-32.

W&B's newer releases read them only in their Go service, to upload a run, so they are taken apart here.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from grpo_guard.ingest.metadata import MAX_FILE_BYTES, MAX_PIECE_CHARACTERS, LogError

FILE_HEADER = b":W&B\xe1\xbe\x00"  # its last byte is the format's version
BLOCK_BYTES = 32 * 1024
_FRAME = struct.Struct("<IHB")  # checksum, length and type
_FULL, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4  # a record is cut where it crosses from one block into the next


class RecordReader:
    """Gives each whole record of a file once, however often it is called while the file grows.

    Attributes:
        damaged_blocks: How many blocks were left at a frame whose checksum fails.
    """

    def __init__(self) -> None:
        self.damaged_blocks = 0
        self._position = len(FILE_HEADER)
        self._pieces: bytearray | None = None  # of a record that has begun

    def new_records(self, file: BinaryIO) -> Iterator[bytes]:
        """Those since the last call. One that is not yet whole is left for the next."""
        for kind, data in self._frames(file):
            if kind == _FULL:
                self._pieces = None
                yield data
            elif kind == _FIRST:
                self._pieces = bytearray(data)
            elif self._pieces is not None:  # else its start was in a damaged block
                self._pieces += data
                if len(self._pieces) > MAX_PIECE_CHARACTERS:
                    raise LogError(f"a record is longer than the limit of {MAX_PIECE_CHARACTERS:,} bytes.")
                if kind == _LAST:
                    record, self._pieces = bytes(self._pieces), None
                    yield record

    def _frames(self, file: BinaryIO) -> Iterator[tuple[int, bytes]]:
        while True:
            room = BLOCK_BYTES - self._position % BLOCK_BYTES
            if room < _FRAME.size:  # padding
                self._position += room
                continue
            if file.tell() > MAX_FILE_BYTES:  # which only a packed file gets to
                raise LogError(f"it unpacks to more than the limit of {MAX_FILE_BYTES // 2**30} GiB.")
            file.seek(self._position)
            header = file.read(_FRAME.size)
            if len(header) < _FRAME.size:
                return
            checksum, size, kind = _FRAME.unpack(header)
            if kind in (_FULL, _FIRST, _MIDDLE, _LAST) and _FRAME.size + size <= room:
                data = file.read(size)
                if len(data) < size:
                    return
                if zlib.crc32(data, zlib.crc32(header[-1:])) == checksum:
                    self._position += _FRAME.size + size
                    yield kind, data
                    continue
            self.damaged_blocks += 1
            self._pieces = None
            self._position += room
