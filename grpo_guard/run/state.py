"""How a guarded run begins, and the guard's state that travels in each of the trainer's checkpoints."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from grpo_guard._core.faults import FaultLog
from grpo_guard.control.policy import PolicyState
from grpo_guard.detect.judge import JudgeState
from grpo_guard.records import CommandReply, Sink
from grpo_guard.run.migration import state_from_format_1
from grpo_guard.store.checkpoints import GUARD_STATE
from grpo_guard.store.files import parse, read_json, require_known_format, write_json
from grpo_guard.store.resume import Bookmark
from grpo_guard.store.stamps import Stamp, stamp_of

STATE_FORMAT = 2
LEFT_OVER = "The guard's state in the checkpoint was not used: it is of an earlier run, whose files were overwritten."

Spans = tuple[tuple[int, int], ...]  # first and last steps


@dataclass(frozen=True)
class RunStart:
    """What an adapter knows of a run before its first step."""

    step: int
    max_steps: int
    beta: float  # as the user set it
    learning_rate: float
    output_dir: Path
    checkpoint: Path | None  # that training resumes from
    settings: Mapping[str, Mapping[str, Any]]  # by section
    versions: Mapping[str, Any] = field(default_factory=dict)  # the supervisor fills them in
    notes: tuple[str, ...] = ()  # what the guard cannot see or do in this set-up
    sinks: tuple[Sink, ...] = ()  # those of the trainer's own callbacks
    restored_learning_rate: float | None = None  # the peak of the schedule that the checkpoint has brought, if known
    schedule_is_restored: bool = True  # False where a resume builds it anew, from `learning_rate`


@dataclass(frozen=True)
class GuardState:
    """The content of a checkpoint's `grpo_guard_state.json`."""

    bookmark: Bookmark | None
    rounds: Mapping[str, int]  # how many so far, by split
    policy: PolicyState
    judge: JudgeState
    beta: float  # as the user set it
    learning_rate: float  # the configured one that the checkpoint's schedule stands for
    undone: Spans = ()
    format_version: int = STATE_FORMAT
    output_dir: Path | None = None  # where the run kept its checkpoints
    stamp: Stamp | None = None  # None in format 1, and if the trainer was killed as it saved
    commands: tuple[CommandReply, ...] = ()  # whose changes hold
    highest_learning_rate: float | None = None  # of the steps to come, if a command has set it


def read_state(checkpoint: Path, faults: FaultLog) -> GuardState | None:
    """The guard's state in a checkpoint. None if it has none, or one that cannot be read, which is a fault."""
    path = checkpoint / GUARD_STATE
    if not path.exists():
        return None
    with faults.shield("reading its state from the checkpoint"):
        row = read_json(path)
        if require_known_format(row, STATE_FORMAT, path) == 1:
            row = state_from_format_1(row, path)
        return parse(GuardState, row, path)
    return None


def stamp_state(checkpoint: Path) -> None:
    """Add to the state in a finished checkpoint which files it belongs to."""
    path = checkpoint / GUARD_STATE
    stamp = stamp_of(checkpoint)
    if stamp is not None and path.exists():
        write_json(path, read_json(path) | {"stamp": stamp}, durable=True)
        with suppress(OSError):  # some mounts keep their own times
            os.utime(path, ns=(stamp.written_ns, stamp.written_ns))


def write_state(checkpoint: Path, state: GuardState) -> None:
    """Put the guard's state into a checkpoint's folder, which the trainer may be yet to make."""
    checkpoint.mkdir(parents=True, exist_ok=True)
    write_json(checkpoint / GUARD_STATE, state, durable=True)
