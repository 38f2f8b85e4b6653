"""What the training process and the analysis process say to each other, as pickles through a pair of pipes."""

import io
import operator
import pickle
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from grpo_guard._core.faults import Fault, Losses
from grpo_guard._core.json_values import to_plain
from grpo_guard.control.guardrail import GuardrailRecord
from grpo_guard.detect.rollout_judge import RolloutReading
from grpo_guard.records import Finding, PostMortem, Setup, Status
from grpo_guard.run.parcel import Parcel
from grpo_guard.store.marks import RoundMarks
from grpo_guard.store.run_info import RunInfo

# The first line from the analysis process. What a start-up hook of the user's may have printed before it is skipped.
GREETING = b"grpo-guard analysis process\n"
_SHARED_PACKAGES = frozenset(
    ("builtins", "collections", "datetime", "grpo_guard", "pathlib", "pydantic_core", "sentinel")
)


@dataclass(frozen=True)
class Opening:
    """The first message to each analysis process of a run."""

    folder: Path
    info: RunInfo  # as the run began
    settings: Mapping[str, Any]  # as GuardSettings stores them
    setup: Setup
    versions: Mapping[str, object]
    takes_over_audits: bool = False  # from a process that has died, whose shortlists are to be made again


# Tasks are done in order, and each is answered by a Progress that is `done`.


@dataclass(frozen=True)
class StepTaken:
    """A row for the monitor's files."""

    step: int
    metrics: Mapping[str, object]
    guardrail: GuardrailRecord | None


@dataclass(frozen=True)
class MonitorCall:
    """A call that the user has made on the handle's monitor."""

    method: str  # of BatchMonitor
    arguments: bytes  # a pickle, so that one which cannot be opened fails only this call

    @classmethod
    def of(cls, method: str, arguments: tuple[object, ...]) -> "MonitorCall":
        return cls(method, pickle.dumps(arguments))


@dataclass(frozen=True)
class Flush:
    """Asks for nothing. Once it is done, so is all that came before it."""


@dataclass(frozen=True)
class LastMarks:
    """The last step is done: wait a little for the user's behaviors, so that its row of the log has their shares."""


@dataclass(frozen=True)
class Explain:
    """Study the behaviors now, so that the run's last verdict has what they say."""


@dataclass(frozen=True)
class Finish:
    """The run has ended: store all that is still held back."""

    status: Status
    reason: str | None


@dataclass(frozen=True)
class LastReport:
    """`run.json` is final: write the report from it."""


Task = Parcel | StepTaken | Finding | PostMortem | MonitorCall | Flush | Explain | LastMarks | Finish | LastReport


# These go ahead of the tasks that wait, and are not sent again to a new process.


@dataclass(frozen=True)
class ReadRequest:
    """Judge a training round as soon as it arrives, and answer with a Reading."""

    round_index: int
    detectors: bytes | None  # a pickle of them as the step began, or None to go on from the round before
    parcel: Parcel | None = None  # the round itself, if there is no room for it among the tasks


@dataclass(frozen=True)
class JobResult:
    """The answer to a JobRequest."""

    number: int
    result: object


# From the analysis process.


@dataclass(frozen=True)
class Progress:
    """A sign that the work moves, with what has gone wrong since the last."""

    done: bool = False  # whether the oldest task is
    result: object = None  # of that task
    faults: tuple[Fault, ...] = ()
    lost: Losses = field(default_factory=dict)
    text_weight: int = 1
    marks: tuple[RoundMarks, ...] = ()  # of the user's behaviors, since the last
    study_findings: tuple[Finding, ...] | None = None  # None unless the behaviors have been studied since the last
    is_open: bool = True  # whether it also tells that the folder has been opened, so that tasks can be begun


@dataclass(frozen=True)
class Reading:
    """The answer to a ReadRequest."""

    round_index: int
    reading: RolloutReading
    detectors: bytes  # a pickle of them after that round


@dataclass(frozen=True)
class JobRequest:
    """Do work that needs the user's own code, which cannot leave the training process."""

    number: int
    where: str  # what it does, for its fault
    job: bytes  # a pickle, which only the job's own thread opens


class _Pickler(pickle.Pickler):
    """Makes plain any object whose class the other process may lack, such as a `str` of the user's own."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type) or type(value).__module__.partition(".")[0] in _SHARED_PACKAGES:
            return NotImplemented
        return operator.getitem, ((to_plain(value),), 0)


def size_of(record: object) -> int:
    """The bytes of its pickle."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(record)
    return buffer.tell()


class Outbox:
    """The writing end of a pipe. Threads may share one."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe
        self._lock = threading.Lock()

    def send(self, *messages: object) -> bool:
        """Send these in order. Returns False if the other end has gone."""
        try:
            with self._lock:
                for message in messages:
                    _Pickler(self._pipe, pickle.HIGHEST_PROTOCOL).dump(message)
                self._pipe.flush()
        except (OSError, ValueError):
            return False
        return True


def received(pipe: IO[bytes]) -> Iterator[object]:
    """The messages until the other end has gone, which may be in the middle of one."""
    with suppress(EOFError, pickle.UnpicklingError, OSError, ValueError):
        while True:
            yield pickle.load(pipe)
