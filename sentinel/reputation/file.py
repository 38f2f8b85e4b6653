"""The reputation file: our versioned layout, and the reference system's."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from sentinel.atomic import write_atomic
from sentinel.reputation.record import WorkerRecord

FORMAT_VERSION = 1


class ReputationError(ValueError):
    """A reputation file cannot be used."""


class DamagedFile(ReputationError):
    """It is not a reputation file of any version."""


@dataclass(frozen=True)
class Book:
    """The content of a reputation file."""

    workers: dict[str, WorkerRecord]
    counted_groups: tuple[str, ...] = ()  # hashes, newest last
    damaged_files: tuple[str, ...] = ()  # earlier files that could not be read, by the names that they are kept under
    imported: bool = field(default=False, compare=False)  # just read from the reference layout

    def profiles(self) -> dict[str, dict[str, Any]]:
        return {worker: record.profile() for worker, record in sorted(self.workers.items())}


def read_book(path: Path) -> Book:
    """Changes nothing on disk. A file that is not there is an empty book."""
    try:
        content = json.loads(path.read_bytes())
        version = content.get("format_version") if isinstance(content, dict) else None
        if version is None:
            return _imported(content)
        if not isinstance(version, int) or version <= FORMAT_VERSION:
            return _sound(msgspec.convert(content, Book))
    except FileNotFoundError:
        return Book({})
    except (ValueError, ArithmeticError, RecursionError, msgspec.ValidationError) as error:
        raise DamagedFile(f"{path} is damaged: {error}.") from None
    raise ReputationError(f"{path} has format {version}, and this grpo-guard reads up to {FORMAT_VERSION}. Upgrade it.")


def write_book(path: Path, book: Book) -> None:
    """A profile is stored for readers, with the exact totals and the memory that it is computed from."""
    workers = {
        worker: record.profile() | msgspec.to_builtins(record) for worker, record in sorted(book.workers.items())
    }
    content = {
        "format_version": FORMAT_VERSION,
        "workers": workers,
        "damaged_files": book.damaged_files,
        "counted_groups": book.counted_groups,
    }
    write_atomic(path, json.dumps(content, indent=2, allow_nan=False) + "\n", durable=True)


def keep_copy(path: Path, label: str) -> Path:
    """Beside the file, under a name that is not taken."""
    number = 1
    while (copy := path.with_name(f"{path.name}.{label}-{number}")).exists():
        number += 1
    write_atomic(copy, path.read_bytes(), durable=True)
    return copy


def kept_copies(path: Path, label: str) -> tuple[str, ...]:
    """The names of the copies that `keep_copy` has made under this label."""
    return tuple(sorted(file.name for file in path.parent.iterdir() if file.name.startswith(f"{path.name}.{label}-")))


def _imported(content: Any) -> Book:
    records = msgspec.convert(content, dict[str, WorkerRecord])
    return Book(
        {worker: record.with_memory_from_totals() for worker, record in records.items()}, imported=bool(records)
    )


def _sound(book: Book) -> Book:
    for worker, record in book.workers.items():
        memory = record.memory
        sums = (memory.misbehavior, memory.coaching, memory.watch.before)
        if not all(0 <= value < 1e100 for evidence in sums for value in vars(evidence).values()):
            raise ValueError(f"the memory of {worker} holds a number that is negative or not finite")
        if record.total_proposals and not memory.watch.recent:
            raise ValueError(f"{worker} has no memory")
    book.profiles()  # sums that contradict each other fail here, and not at a later update
    return book
