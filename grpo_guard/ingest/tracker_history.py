"""What W&B and trackio have in common: rows with media and a counter in them, and a nested config."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache

from grpo_guard._core.masking import Masker
from grpo_guard.ingest.mapping import NameMap
from grpo_guard.ingest.metadata import LogMetadata, Row
from grpo_guard.ingest.words import words_of

COUNTER = "_step"  # the tracker's own, which counts calls of log() unless the script passes `step=`
# The closing row of transformers' Trainer has this name, by which a finished run is known.
END_OF_TRAINING = "train_runtime"

_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}  # as both store them
_STEP_WORDS = ("step", "iteration", "iter")
# Before a step's name. With any other word it may be a measurement, such as verl's `timing_s/step`.
_PHASE_WORDS = ("train", "training", "trainer", "rollout", "global")
# transformers' Trainer never passes `step=`, so the counter can equal its step only by chance.
_TRAINERS_STEP = "train/global_step"
# A trainer logs its step within the first round, in which it may log some timings for each micro-batch.
_MAX_WAITING_ROWS = 10_000
_PLANS = ("max_steps", "actor_rollout_ref.actor.optim.total_training_steps", "trainer.total_training_steps")
_TRACKERS_OWN_SETTING = re.compile(r"_wandb$|_[A-Z]")
_DEEPEST = 20  # levels of a row or a config


class History:
    """The rows of one run. It gives each the trainer's step where there is one, and else the tracker's counter.

    One run's rows must not mix the two: TRL logs about ten rows a step, so the counter runs far ahead of it.

    Attributes:
        script_passes_steps: Whether the script is known to pass `step=`, which makes the counter the trainer's step.
    """

    def __init__(self, names: NameMap) -> None:
        self.script_passes_steps = False
        self._mapped = names.names.get("step", ())
        self._step_name = ""  # of the trainer's step, once a row has had it
        self._counter_agrees = False  # with that step, in the latest row that had both
        self._waiting: list[Row] = []
        self._last_step: object = None  # the trainer's
        self._seconds: object = 0.0  # since the run's start
        self._has_ended = False

    def add(self, logged: Mapping[str, object]) -> list[Row]:
        """The rows that are ready. Those before the first with the trainer's step wait for it, or for `flush`."""
        row = dict(_values(logged))
        self._has_ended = False
        self._seconds = row.get("_runtime", self._seconds)
        step_name = self._own_step(row)
        if not self._step_name and self.script_passes_steps:
            self._last_step = row.get(COUNTER)
        if step_name:
            self._last_step = row[step_name]
            self._step_name = step_name
            self._counter_agrees = row.get(COUNTER) == row[step_name] and step_name != _TRAINERS_STEP
        self._waiting.append(row)
        if self._step_name or len(self._waiting) == _MAX_WAITING_ROWS:
            return self.flush()
        return []

    def flush(self) -> list[Row]:
        """The rows that have waited."""
        rows, self._waiting = self._waiting, []
        for row in rows:
            counter = row.pop(COUNTER, None)
            if counter is None or (self._own_step(row) and COUNTER not in self._mapped):
                continue
            if COUNTER in self._mapped:
                row[COUNTER] = counter
            elif self._counter_agrees and self.script_passes_steps:
                row[self._step_name] = counter
            elif not self._step_name:
                row["step" if self.script_passes_steps else COUNTER] = counter
        return rows

    def end(self) -> list[Row]:
        """The rows that have waited, and one that says that training has finished, unless the last row said so."""
        if self._has_ended:
            return []
        self._has_ended = True
        return [*self.flush(), {END_OF_TRAINING: self._seconds}]

    def falls_short_of(self, planned_steps: int | None) -> bool:
        """Whether the run is known not to have got that far."""
        return isinstance(self._last_step, int | float) and self._last_step < (planned_steps or 0)

    def _own_step(self, row: Row) -> str:
        if self._step_name in row:
            return self._step_name
        for name, value in row.items():
            is_step = name in self._mapped if self._mapped else _names_a_step(name)
            if is_step and isinstance(value, int | float) and value % 1 == 0:
                return name
        return ""


def note_config(config: Mapping[str, object], metadata: LogMetadata) -> None:
    """Take a run's whole config for its settings, without secrets. A nested one is also given with dots."""
    own = {name: value for name, value in config.items() if not _TRACKERS_OWN_SETTING.match(name)}
    masked = Masker(any_field_value=True).mask(own)
    metadata.settings = masked | dict(_dotted(masked))
    for name in _PLANS:
        metadata.plan(metadata.settings.get(name))


@lru_cache(maxsize=4096)
def _names_a_step(name: str) -> bool:
    *before, last = words_of(name) or ("",)
    return name != COUNTER and last in _STEP_WORDS and all(word in _PHASE_WORDS for word in before)


def _values(logged: Mapping[str, object], prefix: str = "", depth: int = _DEEPEST) -> Iterator[tuple[str, object]]:
    """All but tables, images and histograms. A nested name is joined with slashes."""
    for name, value in logged.items():
        if isinstance(value, str):
            yield prefix + name, _NOT_FINITE.get(value, value)
        elif isinstance(value, dict):
            if depth and "_type" not in value:
                yield from _values(value, f"{prefix}{name}/", depth - 1)
        elif value is not None:
            yield prefix + name, value


def _dotted(config: Mapping[str, object], prefix: str = "", depth: int = _DEEPEST) -> Iterator[tuple[str, object]]:
    for name, value in config.items():
        if isinstance(value, dict) and value and depth:
            yield from _dotted(value, f"{prefix}{name}.", depth - 1)
        else:
            yield prefix + name, value
