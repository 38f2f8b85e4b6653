"""Commands on their way to a run: each is a file in its folder, until the run has stored its reply.

So only those who may write to the folder can send one. A file names the attempt that it is meant for, by the start
time in `run.json`, and no two machines' clocks are ever compared.

To write `<id>.command` yourself, give it a new id, and rename it into place when it is whole. `run_id` and
`started_at` must be those in `run.json`, whose `settings.run.commands` lists the actions that the run can take.

    {"run_id": "run-...", "started_at": "...", "command": {"id": "slower-1", "action": "set", "values": {"beta": 0.1}}}
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from grpo_guard._core.errors import InputError
from grpo_guard.records import Command, CommandReply, PostMortem
from grpo_guard.store import streams
from grpo_guard.store.files import json_document, parse, read_json, write_atomic
from grpo_guard.store.reader import RunReader
from grpo_guard.store.run_info import RunInfo

# The hashes of three million prompts.
MAX_COMMAND_BYTES = 64 * 2**20
# A file that is being copied in by hand gets this long to become whole.
SETTLING_SECONDS = 2.0


@dataclass(frozen=True)
class _CommandFile:
    run_id: str
    started_at: datetime
    command: Command


@dataclass(frozen=True)
class Delivery:
    """What a command's file held."""

    id: str  # from its name
    command: Command | None  # None if it cannot be read
    objection: str = ""  # why it must be refused, if it must
    note: str = ""  # for the end of its reply


def send(folder: Path, info: RunInfo, command: Command) -> None:
    """Put a command into the folder of the run that `info` describes. The file appears whole or not at all."""
    content = json_document(_CommandFile(info.run_id, info.started_at, command))
    if len(content) > MAX_COMMAND_BYTES:
        raise InputError("That is too many prompts for one command. Send them in parts.")
    path = _path(folder, command.id)
    try:
        write_atomic(path, content)
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Only those who may write there can control the run."
        ) from None
    # The trainer may run as another user. It waits a moment for a file that it cannot read yet.
    with suppress(OSError):  # some mounts have no modes
        path.chmod(0o644)


def remove(folder: Path, command_id: str) -> None:
    """Delete a command's file, if it is there and may be deleted."""
    with suppress(OSError):
        _path(folder, command_id).unlink()


class Inbox:
    """Gives each command in a run's folder once."""

    def __init__(self, folder: Path, info: RunInfo) -> None:
        self._folder = folder
        self._address = (info.run_id, info.started_at)
        self._given: set[str] = set()
        self._unreadable_since: dict[str, float] = {}

    def new_deliveries(self, *, is_last: bool = False) -> list[Delivery]:
        """In the order in which they were written. The last call waits for no file to become whole."""
        deliveries = []
        for command_id in self._waiting():
            delivery = self._read(command_id)
            if delivery.command is None and not is_last:
                since = self._unreadable_since.setdefault(command_id, time.monotonic())
                if time.monotonic() - since < SETTLING_SECONDS:
                    continue
            if _path(self._folder, command_id).exists():  # or else its sender has withdrawn it
                self._given.add(command_id)
                deliveries.append(delivery)
        return deliveries

    def _waiting(self) -> list[str]:
        waiting = []
        with suppress(FileNotFoundError):  # the folder has been deleted, and will be made again
            for name in os.listdir(self._folder):  # noqa: PTH208  # at every step, and pathlib takes ten times as long
                if not name.endswith(streams.COMMAND_SUFFIX) or name.startswith("."):
                    continue
                command_id = name.removesuffix(streams.COMMAND_SUFFIX)
                if command_id not in self._given:
                    with suppress(FileNotFoundError):
                        waiting.append((_path(self._folder, command_id).lstat().st_mtime_ns, command_id))
        return [command_id for _, command_id in sorted(waiting)]

    def _read(self, command_id: str) -> Delivery:
        path = _path(self._folder, command_id)
        try:
            if not path.is_file() or path.is_symlink() or path.stat().st_size > MAX_COMMAND_BYTES:
                raise InputError(f"{path.name} is not a plain file of at most {MAX_COMMAND_BYTES // 2**20} MiB.")
            content = parse(_CommandFile, read_json(path), path.name)
        except (InputError, OSError) as error:
            return Delivery(command_id, None, str(error).replace(str(path), path.name))
        if content.command.id != command_id:
            return Delivery(command_id, content.command, "Its file is a copy of another command's.")
        if (content.run_id, content.started_at) != self._address:
            objection = "It is stale: it was sent before the run started or resumed. If you mean it, send it again."
            return Delivery(command_id, content.command, objection)
        return Delivery(command_id, content.command)


def set_aside_replies(reader: RunReader) -> Iterator[tuple[CommandReply, list[PostMortem]]]:
    """The last reply to each command that only the resumes' `set_aside/` knows, with that attempt's post-mortems."""
    known = {reply.id for reply in reader.read(streams.COMMANDS)}
    latest: dict[str, tuple[CommandReply, list[PostMortem]]] = {}
    for attempt in sorted(reader.attempts(), key=lambda attempt: (len(attempt.folder.name), attempt.folder.name)):
        replies = [reply for reply in attempt.read(streams.COMMANDS) if reply.id not in known]
        postmortems = list(attempt.read(streams.POSTMORTEMS)) if replies else []
        for reply in replies:
            latest.pop(reply.id, None)  # so that the order is that of the last attempt
            latest[reply.id] = (reply, postmortems)
    yield from latest.values()


def _path(folder: Path, command_id: str) -> Path:
    return folder / f"{command_id}{streams.COMMAND_SUFFIX}"
