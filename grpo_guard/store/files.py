"""Strict JSON and JSON Lines. A number that is not finite is stored as null, with its path under `non_finite`.

Null alone means unknown. In the guard's own records, `infinite` also gives the sign of each infinity, 1 or -1, by its
dotted path. A reader should skip a last line that has no end.
"""

import json
import math
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec
from pydantic import TypeAdapter, ValidationError

from grpo_guard._core.errors import InputError
from grpo_guard._core.json_values import to_plain
from sentinel.atomic import write_atomic as write_atomic
from sentinel.locks import locked as locked

T = TypeVar("T")

_BLOCK_BYTES = 65_536


@dataclass
class Position:
    """How far a JSON Lines file has been read."""

    offset: int = 0
    lines: int = 0


def prepare_folder(folder: str | os.PathLike[str]) -> Path:
    """Create the folder if need be, and prove that it takes a file."""
    path = Path(folder).expanduser().absolute()
    probe = path / f".probe.{uuid.uuid4().hex}.tmp"
    try:
        path.mkdir(parents=True, exist_ok=True)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise type(error)(f"Cannot write to {path}: {error.strerror}. Choose a folder that is writable.") from error
    return path


def strict(record: object, *, with_infinities: bool = False) -> dict[str, Any]:
    """A mapping or dataclass as an object of strict JSON.

    Args:
        record: What to convert.
        with_infinities: Also list the sign of each infinity under `infinite`, so that `parse` can tell it from NaN.
    """
    found: dict[str, float] = {}
    row: dict[str, Any] = _without_non_finite(to_plain(record), "", found)
    if found:
        row["non_finite"] = list(found)
    signs = {path: 1 if value > 0 else -1 for path, value in found.items() if math.isinf(value)}
    if signs and with_infinities:
        row["infinite"] = signs
    return row


def parse(kind: type[T], row: Any, source: Path | str) -> T:
    """The reverse of `strict`. `source` is how an error names the place that `row` came from."""
    if isinstance(row, dict) and isinstance(row.get("non_finite"), list):
        row = _with_non_finite(row, "", _non_finite_values(row))
    try:
        record: T = _adapter(kind).validate_python(row)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "content"
        raise InputError(f"{source}: {place}: {first['msg']}.") from None
    return record


def require_known_format(row: object, newest: int, source: Path) -> int:
    """The `format_version` of a document, unless it has none or a later release wrote it."""
    version = row.get("format_version") if isinstance(row, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{source} has no format_version, so grpo-guard did not write it.")
    if version > newest:
        raise InputError(f"{source} has format {version}, and this grpo-guard reads up to {newest}. Upgrade it.")
    return version


def json_document(record: object) -> bytes:
    """A record as the whole content of a file."""
    return _encoded(record, indent=2)


def json_line(record: object) -> bytes:
    """A record as one line, with its end."""
    return _encoded(record, separators=(",", ":"))


def write_json(path: Path, record: object, *, durable: bool = False) -> None:
    """Replace a file with one record. `durable` also waits for the disk."""
    write_atomic(path, json_document(record), durable=durable)


def read_json(path: Path) -> Any:
    """The content of a JSON file, or an InputError that names it."""
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None


def append_bytes(path: Path, line: bytes) -> None:
    """Add a whole line or nothing, even when the disk fills halfway."""
    with path.open("a+b", buffering=0) as file:
        end = file.seek(0, os.SEEK_END)
        if end:
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a killed writer left a torn line
                line = b"\n" + line
        try:
            while line:
                line = line[file.write(line) :]
        except OSError:
            with suppress(OSError):  # the first error names the cause
                file.truncate(end)
            raise


def read_lines(path: Path, kind: type[T], position: Position | None = None, end: int | None = None) -> Iterator[T]:
    """The records of a file that may be absent or still growing. A torn last line is left out.

    Args:
        path: The file.
        kind: The type of its records.
        position: Where to begin. It moves past each record that is yielded, so a later call goes on from there.
        end: No line that begins at this offset or later is read.
    """
    position = position or Position()
    if size_of(path) <= position.offset:
        return
    with path.open("rb") as file:
        for line in _lines_from(file, position, end):
            if not line.isspace():
                yield parse_line(kind, line, path, position.lines)


def parse_line(kind: type[T], line: bytes, path: Path, number: int) -> T:
    """One record of a JSON Lines file. `path` and its line `number` are for an error."""
    record = _ordinary_record(kind, line)
    if record is not None:
        return record
    try:
        row = json.loads(line)
    except ValueError:
        row = None
    except RecursionError:
        raise InputError(f"{path} holds a record that is nested too deeply.") from None
    if not isinstance(row, dict):
        raise InputError(f"{path}, line {number}: not a JSON object.")
    return parse(kind, row, f"{path}, record {number}")


def read_record(path: Path, kind: type[T]) -> T:
    """The one record of a JSON file."""
    record = None
    with suppress(OSError):
        record = _ordinary_record(kind, path.read_bytes())
    return parse(kind, read_json(path), path) if record is None else record


def _ordinary_record(kind: type[T], content: bytes) -> T | None:
    """Several times as fast as `parse`. None for a number that is not finite, half a surrogate pair, or a mistake."""
    if is_dataclass(kind) and b'"non_finite":' not in content:
        with suppress(msgspec.MsgspecError, ValueError, RecursionError):
            return msgspec.json.decode(content, type=kind)
    return None


def trim_torn_line(path: Path) -> None:
    """Cut off the half of a last line that a killed writer has left."""
    if not size_of(path):
        return
    with path.open("r+b") as file:
        end = file.seek(0, os.SEEK_END)
        while end:
            start = file.seek(max(end - _BLOCK_BYTES, 0))
            whole, line_end, _ = file.read(end - start).rpartition(b"\n")
            end = start + len(whole) + len(line_end)
            if line_end:
                break
        file.truncate(end)


def whole_lines(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Stops at a line with no end: more of it may follow, and must not be read as a line of its own."""
    for line in lines:
        if not line.endswith(b"\n") and b"\r" not in line:  # ours hold no carriage return, so that is damage
            with suppress(ValueError, RecursionError):
                json.loads(line)
                yield line + b"\n"
            return
        yield line


def size_of(path: Path) -> int:
    """In bytes, and 0 for a file that is not there."""
    return path.stat().st_size if path.exists() else 0


def _lines_from(file: BinaryIO, position: Position, end: int | None) -> Iterator[bytes]:
    file.seek(position.offset)
    for line in whole_lines(file):
        if end is not None and position.offset >= end:
            return
        position.offset += len(line)
        position.lines += 1
        yield line


def _encoded(record: object, indent: int | None = None, separators: tuple[str, str] | None = None) -> bytes:
    plain = to_plain(record)
    try:
        text = json.dumps(plain, allow_nan=False, indent=indent, separators=separators)
    except ValueError:
        # The guard's own records are judged again on a replay or a resume, where an infinity is not a NaN.
        text = json.dumps(strict(plain, with_infinities=is_dataclass(record)), indent=indent, separators=separators)
    return text.encode() + b"\n"


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _without_non_finite(value: object, path: str, found: dict[str, float]) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        found[path[1:]] = value
        return None
    if isinstance(value, dict):
        return {key: _without_non_finite(item, f"{path}.{key}", found) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_non_finite(item, f"{path}.{index}", found) for index, item in enumerate(value)]
    return value


def _non_finite_values(row: Mapping[str, Any]) -> dict[str, float]:
    values = dict.fromkeys(map(str, row["non_finite"]), math.nan)
    if isinstance(row.get("infinite"), dict):
        for path, sign in row["infinite"].items():
            values[path] = -math.inf if sign == -1 else math.inf
    return values


def _with_non_finite(value: object, path: str, values: Mapping[str, float]) -> object:
    if isinstance(value, dict):
        return {key: _with_non_finite(item, f"{path}.{key}", values) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_non_finite(item, f"{path}.{index}", values) for index, item in enumerate(value)]
    return values.get(path[1:]) if value is None else value
