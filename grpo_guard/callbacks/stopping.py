"""Ends a run early: when a metric stops improving, or when Optuna gives up on the trial."""

import math
from typing import Protocol

from grpo_guard._core.faults import logger
from grpo_guard._core.validation import require_choice, require_count, require_number
from grpo_guard.adapters.trl.protocols import TrainerControl, TrainerState, TrainingArguments
from grpo_guard.callbacks.base import TRAINING_METRICS, MetricCallback, from_main_rank
from grpo_guard.detect.verdict import BAD_VERDICTS
from grpo_guard.stats.metrics import lower_is_better
from grpo_guard.stats.plateau import Plateau

# On public runs, a reward averaged over 10 steps stopped 8 of 9 healthy runs too early, and over 50 steps 1 or 2.
STEADY_STEPS = 50


class Trial(Protocol):
    """What pruning uses of an `optuna.Trial`."""

    def report(self, value: float, step: int) -> None: ...

    def should_prune(self) -> bool: ...


class _Stopper(MetricCallback):
    """Ends the run on all ranks once the main rank has a reason. The events tell it all that it needs."""

    stop_reason: str | None = None
    _pending_reason: str | None = None  # the main rank's, until the ranks confer

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        super().on_train_begin(args, state, control)
        self.stop_reason = None
        self._pending_reason = None

    def _reason_to_stop(self) -> str | None:
        return self._pending_reason

    def _confer(self, args: TrainingArguments, state: TrainerState, control: TrainerControl) -> None:
        reason = from_main_rank(self._reason_to_stop())
        if reason is None or self.stop_reason is not None:
            return
        self.stop_reason = reason
        control.should_training_stop = True
        if args.save_strategy == "steps":  # as at a run's planned end
            control.should_save = True
        if state.is_world_process_zero:
            logger.warning("Stopping at step %d. %s", state.global_step, reason)
        if self._link:
            self._link.record_stop(reason)


class EarlyStopping(_Stopper):
    """Stops once the mean of the last `window` values has set no record for `patience` values in a row.

    The run then ends in the ordinary way, with a checkpoint if it saves by steps. A step's reward is very noisy, so
    prefer an eval score: a window of fewer than 50 steps on `reward` or `loss` gets a warning. transformers' own
    `EarlyStoppingCallback` works beside this, but sees neither `eval_fn` scores, suites nor the training reward.

    Args:
        metric: A name in the trainer's logs. `solved` also finds `eval_solved`. A value that is not finite is no gain.
        patience: How many logged values, not steps, may pass without a record.
        mode: "max" or "min". By default "min" for the name of a cost, such as `eval_ppl` or `eval_error_rate`.
        min_delta: By how much a record must be beaten, in the metric's units.
        window: How many values are averaged; by default `patience`. 1 gives the classic rule.

    Attributes:
        stop_reason: Why it stopped the latest run, or None if it did not.
    """

    def __init__(
        self,
        metric: str,
        patience: int = 10,
        *,
        mode: str | None = None,
        min_delta: float = 0.0,
        window: int | None = None,
    ) -> None:
        super().__init__(metric)
        if window is None:
            window = patience
        require_count("patience", patience, at_least=1)
        require_count("window", window, at_least=1)
        require_choice("mode", mode, ("max", "min", None))
        require_number("min_delta", min_delta, at_least=0)
        minimize = lower_is_better(metric) if mode is None else mode == "min"
        self._empty_plateau = Plateau(patience, window, min_delta, minimize)
        self._plateau = self._empty_plateau

    def _start(self, state: TrainerState) -> None:
        if state.is_world_process_zero:
            self._warn_of_noise(state)
        with self._shield(f"following {self.metric}"):
            self._replay(state)

    def _warn_of_noise(self, state: TrainerState) -> None:
        steps_averaged = self._empty_plateau.window * state.logging_steps
        if self.metric in TRAINING_METRICS and steps_averaged < STEADY_STEPS:
            logger.warning(
                "EarlyStopping judges %s by its mean over only %d steps, so noise may stop a healthy run. "
                "Raise patience and window to %d or more.",
                self.metric,
                steps_averaged,
                math.ceil(STEADY_STEPS / max(state.logging_steps, 1)),
            )

    def _observe(self, state: TrainerState, value: float) -> None:
        if self._plateau.step is not None and self._undone(self._plateau.step):
            self._replay(state)
        else:
            self._plateau = self._plateau.after(state.global_step, value)
        self._pending_reason = None
        # A run that has reached its end was not stopped early.
        if self._plateau.exhausted and state.global_step < state.max_steps:
            self._pending_reason = self._plateau.describe(self.metric)

    def _replay(self, state: TrainerState) -> None:
        """Start again from the trainer's log, without the steps that a rollback undid."""
        self._plateau = self._empty_plateau
        for step, value in self._history(state):
            if not self._undone(step):
                self._plateau = self._plateau.after(step, value)


class OptunaPruning(_Stopper):
    """Reports a metric to an Optuna trial, and ends the run if the pruner says so or the guard's verdict is bad.

    Training ends in the ordinary way, so that nothing looks like a crash. End the objective with `return result()`.
    The bad verdicts are "wasted", "diverged" and "hacked". Install `optuna` yourself.

    Args:
        trial: The trial, of a study with one objective. Ranks other than the main one pass None.
        metric: A name in the trainer's logs. `solved` also finds `eval_solved`.

    Attributes:
        stop_reason: Why the latest run was pruned, or None if it was not.
    """

    def __init__(self, trial: Trial | None, metric: str) -> None:
        super().__init__(metric)
        if trial is not None and not (hasattr(trial, "report") and hasattr(trial, "should_prune")):
            raise TypeError(f"trial must be an Optuna trial, not {type(trial).__name__}.")
        study = getattr(trial, "study", None)
        if len(getattr(study, "directions", ())) > 1:
            raise ValueError("Optuna cannot prune a study that has several objectives.")
        self._trial = trial
        self._last_value: float | None = None

    def result(self) -> float:
        """The metric's last value, for the objective to return. Raises `optuna.TrialPruned` for a pruned run."""
        import optuna

        if self.stop_reason is not None:
            raise optuna.TrialPruned(self.stop_reason)
        if self._last_value is None:
            raise ValueError(f"No {self.metric!r} was logged. Call result() after train(), and check the name.")
        return self._last_value

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        super().on_train_end(args, state, control)
        last_value = None
        for step, value in self._history(state):
            if not self._undone(step):
                last_value = value
        # The guard may have ended the run itself, between two logs.
        reason = self.stop_reason or self._bad_verdict()
        self._last_value, self.stop_reason = from_main_rank((last_value, reason))

    def _prepare(self, state: TrainerState) -> None:
        if self._trial is None and state.is_world_process_zero:
            raise ValueError("OptunaPruning needs the trial on the main rank. Only the other ranks may pass None.")

    def _observe(self, state: TrainerState, value: float) -> None:
        if self._trial is None:
            return
        self._trial.report(value, state.global_step)
        if state.global_step < state.max_steps and self._trial.should_prune():
            self._pending_reason = f"Optuna pruned the trial, with {self.metric} at {value:.4g}."

    def _reason_to_stop(self) -> str | None:
        return self._bad_verdict() or self._pending_reason

    def _bad_verdict(self) -> str | None:
        if self._link is None or self._link.verdict not in BAD_VERDICTS:
            return None
        return f"The Optuna trial was pruned, because the guard's verdict is {self._link.verdict}."
