"""How this package's callbacks get their trainer and its guard, neither of which a callback's events carry.

Under `guard()`, `bind_callbacks` hands over both before each `train()`. A callback that is used alone looks its
trainer up with `trainer_of`, among those that `track_trainers` has seen.
"""

import sys
from collections.abc import Callable, Collection
from functools import wraps
from pathlib import Path
from typing import Protocol, runtime_checkable
from weakref import WeakValueDictionary

import transformers

from grpo_guard._core.masking import Masker
from grpo_guard.adapters.trl.protocols import Trainer, TrainerState
from grpo_guard.config import GuardSettings
from grpo_guard.records import Evaluation, Sink, Verdict
from grpo_guard.sinks.trackers import TensorBoard, Tracker, TrackerSink, Trackio, Wandb

# A trainer's constructor adds a callback too, so even one whose subclass has a `train` of its own is seen.
_TRACKED_METHODS = ("add_callback", "train")
_MARK = "_grpo_guard_tracks_trainers"

_trainers: WeakValueDictionary[int, Trainer] = WeakValueDictionary()  # by id, as a subclass may not be hashable


class GuardLink(Protocol):
    """What a callback can ask of the guard, and tell it."""

    @property
    def verdict(self) -> Verdict:
        """The guard's verdict on the run so far."""

    def known_good_steps(self) -> Collection[int]:
        """The steps whose checkpoints a rollback or a post-mortem may still need. Empty off the main rank."""

    def resume_checkpoint(self) -> Path | None:
        """The checkpoint from which the report's post-mortem says to resume, if it does. None off the main rank."""

    def undone(self, step: int) -> bool:
        """Whether a rollback has undone this step, or the guard's stop blames it."""

    def record_evaluation(self, evaluation: Evaluation) -> None:
        """Store scores with the run, for its report and its findings."""

    def record_stop(self, reason: str) -> None:
        """Say in the report why a callback ended the run early."""

    def record_fault(self, where: str, error: Exception) -> None:
        """List a callback's failure among the guard's own."""


@runtime_checkable
class SinkOwner(Protocol):
    """A callback whose sinks the guard feeds in its place. The method is private, as no user calls it."""

    def _open_sinks(self, step: int | None) -> list[Sink]:
        """Its sinks, for a run that begins at `step`. That is None for a run that failed before it began."""


def bind_callbacks(trainer: Trainer, link: GuardLink) -> None:
    """Hand the trainer and the guard to each callback that has `bind_guard`. Call it on every rank."""
    for callback in trainer.callback_handler.callbacks:
        # `bind_trainer` alone is no invitation: that of GRPOStabilityCallback takes over beta.
        if not hasattr(callback, "bind_guard"):
            continue
        if hasattr(callback, "bind_trainer"):
            callback.bind_trainer(trainer)
        callback.bind_guard(link)


def open_callback_sinks(trainer: Trainer, step: int | None, settings: GuardSettings) -> tuple[Sink, ...]:
    """The sinks of all the trainer's callbacks that have some, and one for each tracker that it reports to."""
    sinks: list[Sink] = []
    shown = Masker(any_field_value=True).mask(settings.stored())
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, SinkOwner):
            sinks += callback._open_sinks(step)
        tracker = _open_tracker(callback)
        if tracker is not None:
            sinks.append(TrackerSink(tracker, shown))
    return tuple(sinks)


def _open_tracker(callback: object) -> Tracker | None:
    """The tracker that one of transformers' callbacks has begun a run in, if it has."""
    kinds = {kind.__name__ for kind in type(callback).__mro__}
    if "TensorBoardCallback" in kinds:
        writer = getattr(callback, "tb_writer", None)
        return None if writer is None else TensorBoard(writer)
    if "WandbCallback" in kinds:
        run = getattr(sys.modules.get("wandb"), "run", None)
        return None if run is None else Wandb(run)
    if "TrackioCallback" in kinds:
        current = getattr(sys.modules.get("trackio.context_vars"), "current_run", None)
        run = None if current is None else current.get()
        levels = getattr(sys.modules.get("trackio"), "AlertLevel", None)  # old versions have no alerts
        return None if run is None or levels is None else Trackio(run, levels)
    return None


def track_trainers() -> None:
    """From now on, remember each `transformers.Trainer` that is given a callback or told to train.

    This wraps those two methods of the class, once. They do what they did, and no trainer is kept alive.
    """
    for name in _TRACKED_METHODS:
        method = getattr(transformers.Trainer, name)
        if not getattr(method, _MARK, False):
            setattr(transformers.Trainer, name, _tracking(method))


def trainer_of(state: TrainerState) -> Trainer | None:
    """The tracked trainer that fired an event. Each trainer has a state of its own, and passes it to every event."""
    for trainer in list(_trainers.values()):
        if getattr(trainer, "state", None) is state:  # one whose constructor failed may have none
            return trainer
    return None


def _tracking(method: Callable[..., object]) -> Callable[..., object]:
    @wraps(method)
    def tracked(self: Trainer, *args: object, **kwargs: object) -> object:
        _trainers[id(self)] = self
        return method(self, *args, **kwargs)

    setattr(tracked, _MARK, True)
    return tracked
