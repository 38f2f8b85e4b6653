"""What `run.json` says of a run: its state, its settings and its history of resumes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from grpo_guard._core.errors import InputError
from grpo_guard._core.faults import Fault
from grpo_guard.config import GuardSettings
from grpo_guard.records import Status

FORMAT_VERSION = 2
HEARTBEAT_SECONDS = 10
# Several missed beats: a busy machine or a slow disk can delay one or two.
SILENCE_SECONDS = 6 * HEARTBEAT_SECONDS

KILLED = "The training process was killed, or died without a word: SIGKILL, too little memory, or a native crash."


def now() -> datetime:
    return datetime.now(timezone.utc)


@dataclass(frozen=True)
class Resume:
    """One time that the run went on from a checkpoint, and how the attempt before it had ended."""

    step: int  # of the checkpoint
    steps_set_aside: int
    earlier_status: Status
    earlier_reason: str | None

    @property
    def was_killed(self) -> bool:
        return self.earlier_status == "running" or self.earlier_reason == KILLED


@dataclass(frozen=True)
class Parent:
    """The run that wrote the checkpoint from which this one has branched off."""

    run_id: str
    step: int  # of that checkpoint
    labelled: int = 0  # its samples up to that step that had a label when this run began
    labelled_hacks: int = 0  # those of them that were labelled as hacks


@dataclass(frozen=True)
class Imported:
    """Where the records come from, of a run that the guard had no part in. The source's files are not copied.

    Such a run's status is "running" while it is watched, "crashed" if its log ends in an error, "interrupted" if
    `watch` was stopped while storing, and else "finished". Its notes say which name was taken for what.
    """

    source: str = ""  # the name of a file or a folder
    format: str = ""  # its name, for a person
    framework: str = ""  # the trainer that wrote it, if that is known
    numbered: bool = True  # False where the source has no steps, and its rows were counted
    steps_are_updates: bool = True  # False where the steps are a logger's own counter
    changed_at: datetime | None = None  # when `watch` last found something new


@dataclass(frozen=True)
class RunInfo:
    """The content of `run.json`."""

    run_id: str  # the name of its folder
    started_at: datetime  # of the latest start or resume
    heartbeat: datetime  # renewed every HEARTBEAT_SECONDS
    format_version: int = FORMAT_VERSION
    status: Status = "running"
    reason: str | None = None  # why it stopped or crashed
    step: int = 0  # the newest
    max_steps: int = 0  # as planned, or 0 if that is not known
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by section
    notes: tuple[str, ...] = ()  # what the guard cannot see or do in this set-up
    faults: tuple[Fault, ...] = ()  # the guard's own errors
    resumes: tuple[Resume, ...] = ()
    dropped: Mapping[str, tuple[int, str]] = field(default_factory=dict)  # events, and the first reason, by sink
    keeps_infinities: bool = False  # in release 0.1's records an infinity cannot be told from NaN
    parent: Parent | None = None  # set for a branch
    lost: Mapping[str, int] = field(default_factory=dict)  # records that were never stored, by their kind in faults.py
    text_weight: int = 1  # past its budget, one group in so many keeps its text
    imported: Imported | None = None  # set for a folder that `import` or `watch` made

    @property
    def guard(self) -> GuardSettings:
        """The settings that the run was guarded with."""
        try:
            return GuardSettings.from_stored(self.settings.get("guard", {}))
        except (ValueError, TypeError) as error:
            raise InputError(f"run.json, settings.guard: {error}") from None

    @property
    def silent(self) -> bool:
        """Whether the process seems to have died without a word."""
        return self.status == "running" and now().timestamp() - self.heartbeat.timestamp() > SILENCE_SECONDS
