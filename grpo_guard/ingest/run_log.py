"""What every reader gives in the end: one run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from grpo_guard.records import Round, Setup, StepMetrics
from grpo_guard.stats.columns import Columns
from grpo_guard.store.run_info import RunInfo

Keeps = Callable[[int, int], bool]  # whether a training group is wanted, from its round's index and its position


class Records(Protocol):
    """Gives a run's rounds and steps in order, each step after its rounds. A group that is not kept is empty."""

    def __call__(self, keeps: Keeps | None = None) -> Iterator[Round | StepMetrics]: ...


@dataclass(frozen=True)
class Rollouts:
    """What a dump adds to a run."""

    records: Records
    size: tuple[int, int]  # the rollouts in training, and the characters of their completions
    checks: tuple[str, ...]  # the names of its independent checks
    is_alone: bool  # with no log beside it
    has_text: bool
    has_total: bool  # and not only the functions' scores


@dataclass(frozen=True)
class Log:
    """One training run, as a log or a run folder tells it."""

    path: Path
    format: str  # its name, for a person
    steps: Callable[[], Iterator[StepMetrics]]  # each call starts from the first
    batches: Callable[[], Iterator[Columns]]  # the same steps, many at a time
    numbered: bool = True  # False where the rows carry no steps, and were counted
    planned_steps: int | None = None
    finished: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # what was left out or assumed
    steps_are_updates: bool = True  # False for W&B's own counter
    setup: Setup = field(default_factory=Setup)
    error: str | None = None  # what the run crashed with
    info: RunInfo | None = None  # set for a guarded run, whose folder is `path`
    name: str = ""  # that its owner gave the run, such as TRL's `run_name`
    rollouts: Rollouts | None = None  # set for a foreign run that has a dump
    past: object = None  # of a foreign run that is followed: the same object for as long as it has only grown
    archive: Path | None = None  # the zipped pack of which `path` is a temporary copy

    @property
    def shown_path(self) -> Path:
        """Where the run is, for a message."""
        return self.archive or self.path
