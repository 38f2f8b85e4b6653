"""TensorBoard's event files.

Its own package brings a gRPC server and tensorboardX imports torch, so the few fields needed are decoded here.
"""

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

from google_crc32c import value as crc32c

from grpo_guard.ingest.aliases import meaning
from grpo_guard.ingest.console import json_object
from grpo_guard.ingest.log_file import LogFile
from grpo_guard.ingest.metadata import MAX_PIECE_CHARACTERS, LogError, LogMetadata, Row

_HEADER = struct.Struct("<QI")  # a record's length, and the checksum of that
_PACKED = {1: "<f", 2: "<d"}  # by TensorFlow's number for the type
_VARINT = 0  # a wire type
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type
# Field numbers in Event, in Summary.Value and in TensorProto.
_STEP, _SUMMARY = 2, 5
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_TYPE, _CONTENT, _FLOATS, _DOUBLES, _STRINGS = 1, 4, 5, 6, 8

_Message = dict[int, Any]  # by field number: an integer or bytes, as the wire type says


def recognises(log: LogFile) -> bool:
    return _is_header(log.head)


def read(log: LogFile, metadata: LogMetadata) -> Iterator[Row]:
    """Neighbouring events of one step make a row, until a tag repeats."""
    metadata.format = "TensorBoard events"
    row: Row = {}
    try:
        for step, value in _summary_values(log.binary(), metadata):
            tag = value.get(_TAG, b"").decode(errors="replace")
            if tag == "args/text_summary":
                _note_settings(value, metadata)
            elif not meaning(tag, metadata.names):
                metadata.note_name(tag)
            else:
                if row and (row["step"] != step or tag in row):
                    yield row
                    row = {}
                row["step"] = step
                row[tag] = _scalar(value)
    except (IndexError, AttributeError, TypeError, struct.error):
        raise LogError("it holds records that are not TensorBoard events.") from None
    yield row


def _summary_values(file: BinaryIO, metadata: LogMetadata) -> Iterator[tuple[int, _Message]]:
    for record in _records(file, metadata):
        event = dict(_fields(record))
        for _, encoded in _fields(event.get(_SUMMARY, b"")):
            yield event.get(_STEP, 0), dict(_fields(encoded))


def _note_settings(value: _Message, metadata: LogMetadata) -> None:
    tensor = dict(_fields(value.get(_TENSOR, b"")))
    text = tensor.get(_STRINGS, b"").decode(errors="replace")
    metadata.settings |= json_object(text) or {}
    metadata.plan(metadata.settings.get("max_steps"))


def _scalar(value: _Message) -> float | None:
    tensor = dict(_fields(value.get(_TENSOR, b"")))
    data = value.get(_SIMPLE_VALUE) or tensor.get(_FLOATS) or tensor.get(_DOUBLES) or tensor.get(_CONTENT, b"")
    layout = "<f" if _SIMPLE_VALUE in value else _PACKED.get(tensor.get(_TYPE, 0))
    if layout is None or len(data) != struct.calcsize(layout):
        return None
    return float(struct.unpack(layout, data)[0])


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number and its integer or bytes, from the wire format of protocol buffers."""
    position = 0
    while position < len(message):
        key, position = _varint(message, position)
        field = key >> 3
        wire_type = key & 7
        if wire_type == _VARINT:
            number, position = _varint(message, position)
            yield field, number
            continue
        size = _FIXED_SIZES.get(wire_type)
        if size is None:
            size, position = _varint(message, position)
        yield field, message[position : position + size]
        position += size


def _varint(message: bytes, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    number = 0
    for shift in range(0, 70, 7):
        byte = message[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return number, position


def _records(file: BinaryIO, metadata: LogMetadata) -> Iterator[bytes]:
    """The TFRecords whose checksums hold."""
    while len(header := file.read(_HEADER.size)) == _HEADER.size:
        size, _ = _HEADER.unpack(header)
        if not _is_header(header) or size > MAX_PIECE_CHARACTERS:
            metadata.notes.append(f"The events are damaged at byte {file.tell():,}, and the rest was not read.")
            return
        record = file.read(size)
        check = file.read(4)
        if len(check) == 4 and _checksum(record) == int.from_bytes(check, "little"):
            yield record
        else:
            metadata.unreadable += 1


def _is_header(data: bytes) -> bool:
    return len(data) >= _HEADER.size and _checksum(data[:8]) == _HEADER.unpack_from(data)[1]


def _checksum(data: bytes) -> int:
    crc: int = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
