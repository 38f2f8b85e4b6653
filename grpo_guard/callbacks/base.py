"""What the eval, keeper and stopping callbacks share: their trainer, its guard, and one decision for all ranks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import SupportsFloat, TypeVar

from accelerate.utils import gather_object
from transformers import TrainerCallback

from grpo_guard._core.faults import FaultLog, logger
from grpo_guard.adapters.trl.binding import GuardLink, track_trainers, trainer_of
from grpo_guard.adapters.trl.eval_context import end_on_averaged_weights, save_averaged_weights
from grpo_guard.adapters.trl.protocols import Trainer, TrainerControl, TrainerState, TrainingArguments

T = TypeVar("T")
LogRow = Mapping[str, SupportsFloat]  # as the trainer types it; users' code may log anything

# An eval can come before the first training row, and these have an `eval_` namesake.
TRAINING_METRICS = ("loss", "reward")


class BoundCallback(TrainerCallback):
    """A callback that knows its trainer, and the guard if the trainer has one. Its own failures stop no training.

    A trainer's events do not say which trainer fired them. So constructing one of these wraps `add_callback` and
    `train` of `transformers.Trainer`, once, to keep a weak reference to each trainer.
    """

    _faults: FaultLog  # made when training begins, since its lock cannot be pickled

    def __init__(self) -> None:
        self._bound_trainer: Trainer | None = None
        self._link: GuardLink | None = None
        self._link_is_new = False  # bound since training last began
        self._training = False
        self._started = False  # whether the first step of this training has begun
        track_trainers()

    def __setstate__(self, state: Mapping[str, object]) -> None:
        """A launcher may pickle a callback to a process in which none was ever constructed."""
        self.__dict__.update(state)
        track_trainers()

    def bind_trainer(self, trainer: Trainer) -> None:
        """Name the trainer. That is needed only where something other than a `transformers.Trainer` fires the events.

        Args:
            trainer: The trainer whose callback this is.
        """
        self._bound_trainer = trainer

    def bind_guard(self, link: GuardLink) -> None:
        """Connect to the guard. `guard()` does this before each `train()`.

        Args:
            link: What the callback can ask of the guard, and tell it.
        """
        self._link = link
        self._link_is_new = True

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._find_trainer(state)
        self._faults = FaultLog()
        self._started = False
        self._training = True
        self._prepare(state)
        if self._bound_trainer is not None:
            save_averaged_weights(self._bound_trainer)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if not self._started:
            self._started = True
            self._start(state)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._training = False
        if self._bound_trainer is not None:
            end_on_averaged_weights(self._bound_trainer)

    def _prepare(self, state: TrainerState) -> None:
        """When training begins. Raises for a setting that this trainer cannot honour."""

    def _start(self, state: TrainerState) -> None:
        """Before the first step. That is later than on_train_begin, so a resumed guard has its state back."""

    @property
    def _trainer(self) -> Trainer:
        """The trainer, for a callback that cannot do without it. If there is none, this raises."""
        if self._bound_trainer is None:
            raise ValueError(f"{type(self).__name__} cannot find its trainer. Call its bind_trainer(trainer) first.")
        return self._bound_trainer

    def _find_trainer(self, state: TrainerState) -> None:
        trainer = trainer_of(state)
        if trainer is not None and trainer is not self._bound_trainer:
            self._bound_trainer = trainer
            if not self._link_is_new:  # it leads to the guard of an earlier trainer
                self._link = None
        self._link_is_new = False

    def _undone(self, step: int) -> bool:
        return self._link is not None and self._link.undone(step)

    @contextmanager
    def _shield(self, where: str) -> Iterator[None]:
        """Records an error and goes on. The guard's log warns once for each place, as ours does."""
        try:
            yield
        except Exception as error:  # noqa: BLE001
            if self._link:
                self._link.record_fault(where, error)
            else:
                self._faults.record(where, error)


class MetricCallback(BoundCallback):
    """Follows one logged metric. The main rank judges, and all ranks act on its decision.

    Users' code may log on one rank alone, so ranks confer only at events that all of them are sure to reach.

    The metric is any name in the trainer's logs. `solved` also finds `eval_solved`, but `loss` and `reward` always mean
    the training values. A name that was never logged gets a warning at the end, with the names that were.
    """

    def __init__(self, metric: str) -> None:
        if not isinstance(metric, str) or not metric:
            raise ValueError(f'metric must name something that the trainer logs, such as "reward", not {metric!r}.')
        super().__init__()
        self.metric = metric
        self._logged_name: str | None = None  # the metric's name in the logs, once it has been seen there

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        super().on_train_begin(args, state, control)
        self._logged_name = None
        for row in state.log_history:
            self._look_for_name(row)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: LogRow, **kwargs: object
    ) -> None:
        if not self._training:
            return
        self._look_for_name(logs)
        if not self._started:
            return
        value = self._value_in(logs)
        if value is not None and state.is_world_process_zero:
            with self._shield(f"following {self.metric}"):
                self._observe(state, value)
        if "loss" in logs and "learning_rate" in logs:  # the trainer's own row
            self._confer(args, state, control)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if self._training and self._started:
            self._confer(args, state, control)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        super().on_train_end(args, state, control)
        if self._logged_name is None and state.is_world_process_zero:
            names: set[str] = set()
            for row in state.log_history:
                names.update(row)
            logged = ", ".join(sorted(names))
            logger.warning("%s never saw %r. The trainer logged: %s.", type(self).__name__, self.metric, logged)

    def _observe(self, state: TrainerState, value: float) -> None:
        """Take a new value of the metric. Only the main rank calls this."""

    def _confer(self, args: TrainingArguments, state: TrainerState, control: TrainerControl) -> None:
        """Act on the main rank's decision. All ranks call this at once."""

    def _history(self, state: TrainerState) -> Iterator[tuple[int, float]]:
        """Each value so far, with its step. The trainer restores its log on a resume, so no other state is needed."""
        for row in state.log_history:
            value = self._value_in(row)
            if value is not None:
                yield row["step"], value

    def _look_for_name(self, row: LogRow) -> None:
        """Learn the metric's name in the logs: `gsm8k` finds `eval_gsm8k`, unless a row has that very name."""
        if self.metric in row:
            self._logged_name = self.metric
        elif self._logged_name is None and f"eval_{self.metric}" in row and self.metric not in TRAINING_METRICS:
            self._logged_name = f"eval_{self.metric}"

    def _value_in(self, row: LogRow) -> float | None:
        if self._logged_name is None or "train_runtime" in row:  # the closing summary belongs to no step
            return None
        try:
            return float(row[self._logged_name])
        except (KeyError, TypeError, ValueError):
            return None


def from_main_rank(value: T) -> T:
    """The value that the main rank passes. Call it on every rank."""
    first: T = gather_object([value])[0]
    return first
