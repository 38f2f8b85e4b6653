"""Follows one trainer through its events and wrapped methods, and turns what it sees into calls on the supervisor.

A wrapper calls the trainer's own method outside any shield, so the user's errors pass through unchanged.
"""

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from grpo_guard._core.faults import Fault
from grpo_guard.adapters.trl import setup
from grpo_guard.adapters.trl.adapter import TrlAdapter
from grpo_guard.adapters.trl.binding import bind_callbacks, open_callback_sinks
from grpo_guard.adapters.trl.capabilities import has_step_metrics
from grpo_guard.adapters.trl.dialects import round_methods
from grpo_guard.adapters.trl.protocols import GRPOTrainer, TrainerControl, TrainerState, TrainingArguments
from grpo_guard.adapters.trl.rounds import Method, RoundCapture, Wrapper
from grpo_guard.config import GuardSettings
from grpo_guard.records import Sink, Status, StepMetrics
from grpo_guard.run.adapter import Missing
from grpo_guard.run.callback_link import CallbackLink
from grpo_guard.run.supervisor import Supervisor
from grpo_guard.run.termination import reporting_abrupt_end
from grpo_guard.store.checkpoints import checkpoint_path

_READING = "reading a step's metrics"
_ONLY_LOGS = "The trainer leaves its _metrics empty, so KL and entropy are known only at the steps that it logs."


class GuardCallback(TrainerCallback):
    """Gives each call of one trainer's `train()` a supervisor. Making it wraps that trainer's methods.

    Attributes:
        supervisor: That of the latest call of `train()`.
    """

    def __init__(self, trainer: GRPOTrainer, adapter: TrlAdapter, settings: GuardSettings) -> None:
        self._trainer = trainer
        self._adapter = adapter
        self._settings = settings
        self._reader = adapter.reader
        self._users_beta = float(trainer.beta)
        self._resume_from: Path | None = None
        self._unjudged: StepMetrics | None = None  # a step that waits for the trainer's log
        self._active: Supervisor | None = None  # while training runs
        self.supervisor: Supervisor | None = None

        wrappers: dict[str, Wrapper[Supervisor]] = {
            "training_step": self._training_step,
            "log": self._log,
            "_mixed_mesh_grad_norm": self._clip_grad_norm,  # which goes round accelerate
        }
        self._rounds: RoundCapture | None = None
        if adapter.sees_rollouts:
            self._rounds = RoundCapture(trainer, settings, self._reader)
            wrappers.update(self._rounds.wrappers())
        if not isinstance(adapter.capabilities.checkpoints, Missing):
            wrappers["_save_checkpoint"] = self._save_checkpoint
        for name, wrapper in wrappers.items():
            _wrap(trainer, name, partial(self._while_training, wrapper))
        _wrap(trainer, round_methods(trainer).whole, partial(self._while_training, self._without_dropped_prompts))
        accelerator = trainer.accelerator
        # Looked up at each call, since ms-swift replaces the class's method for as long as it trains.
        vars(accelerator).setdefault("clip_grad_norm_", partial(_call_as_in_class, accelerator, "clip_grad_norm_"))
        _wrap(accelerator, "clip_grad_norm_", partial(self._while_training, self._clip_grad_norm))
        _wrap(trainer, "train", self._train)

    def __reduce__(self) -> tuple[type[TrainerCallback], tuple[()]]:
        """In a copy of the trainer, a callback that does nothing takes its place."""
        return TrainerCallback, ()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if self._active:
            self._active.end("interrupted", "The trainer started again with a smaller batch.")
        run = self._new_supervisor()
        self._adapter.forget_commands()
        if self._trainer.beta != self._users_beta:  # the last run's steering or commands have left it so
            self._adapter.set_beta(self._users_beta)
        start = setup.describe(self._trainer, self._users_beta, self._resume_from, run.faults)
        is_restored = self._adapter.schedule.is_in_checkpoints
        run.begin(replace(start, sinks=self._callbacks_sinks(start.step), schedule_is_restored=is_restored))
        self._reader.reset()
        self._unjudged = None

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._judge_step()
        self._reader.step_begins()

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if self._active is None:
            return
        with self._active.faults.shield(_READING):
            self._reader.update_begins()
        self._active.before_update(state.global_step + 1)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if self._active is None:
            return
        self._unjudged = StepMetrics(state.global_step)
        with self._active.faults.shield(_READING):
            self._unjudged = self._reader.read()
        needs_log = self._reader.needs_log
        if needs_log and has_step_metrics(self._trainer):  # without them, the report already says so
            self._active.faults.add(Fault(_READING, _ONLY_LOGS))
        if not (needs_log and control.should_log):
            self._judge_step()

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: Mapping[str, object] | None = None,
        **kwargs: object,
    ) -> None:
        if self._active is None or not logs:
            return
        if self._unjudged and "loss" in logs:
            with self._active.faults.shield(_READING):
                self._unjudged = self._reader.with_log(self._unjudged, logs)
        self._judge_step()
        self._active.on_log(state.global_step, logs)

    def _judge_step(self) -> None:
        """Hand over the step that is waiting, if one is."""
        row = self._unjudged
        self._unjudged = None
        if self._active is None or row is None:
            return
        if self._rounds:
            self._rounds.step_ends(self._active, row)
        self._active.after_step(row)

    def _train(self, train: Method, /, *args: object, **kwargs: object) -> object:
        trainer = self._trainer
        self._resume_from = self._checkpoint_meant(_argument(args, kwargs, 0, "resume_from_checkpoint"))
        bind_callbacks(trainer, CallbackLink(lambda: self._active))
        trainer.add_callback(self)  # last, so that it sees the gradients as the optimizer will
        try:
            with reporting_abrupt_end(self._end):
                result = train(*args, **kwargs)
            self._end("finished", self._early_reason())
            return result
        finally:
            trainer.pop_callback(self)

    def _checkpoint_meant(self, resume_from: object) -> Path | None:
        """The checkpoint that `train(resume_from_checkpoint=…)` will load. True stands for the newest."""
        output_dir = self._trainer.args.output_dir
        if resume_from is True and Path(output_dir).is_dir():
            resume_from = get_last_checkpoint(output_dir)
        if resume_from and isinstance(resume_from, str | os.PathLike):
            return Path(resume_from).absolute()
        return None

    def _early_reason(self) -> str | None:
        """Why a run that returned normally did not reach its last step, if it did not."""
        if self._active and self._active.early_reason:
            return self._active.early_reason
        if self._trainer.state.global_step < self._trainer.state.max_steps:
            return "Another callback, or the end of the data, ended it early."
        return None

    def _end(self, status: Status, reason: str | None) -> None:
        run = self._active
        if run is None:  # it failed before its first step, and the report must say so
            run = self._new_supervisor()
            start = setup.describe(self._trainer, self._users_beta, None, run.faults)
            run.open(replace(start, sinks=self._callbacks_sinks(None)))
        self._active = None
        run.end(status, reason)

    def _new_supervisor(self) -> Supervisor:
        # A beta that differs from the one that the guard last wrote is the user's new choice.
        if self._trainer.beta != self._adapter.last_beta:
            self._users_beta = float(self._trainer.beta)
        self.supervisor = self._active = Supervisor(self._adapter, self._settings)
        return self._active

    def _callbacks_sinks(self, step: int | None) -> tuple[Sink, ...]:
        """The sinks of the trainer's own callbacks. `step` is None for a run that failed before it began."""
        if not self._adapter.is_main:
            return ()
        return open_callback_sinks(self._trainer, step, self._settings)

    def _while_training(
        self, wrapper: Wrapper[Supervisor], method: Method, /, *args: object, **kwargs: object
    ) -> object:
        if self._active is None:
            return method(*args, **kwargs)
        return wrapper(self._active, method, *args, **kwargs)

    def _without_dropped_prompts(self, run: Supervisor, method: Method, /, *args: object, **kwargs: object) -> object:
        if args and self._trainer.model.training:
            with run.faults.shield("dropping prompts"):
                args = (self._adapter.dropper.swapped(args[0]), *args[1:])
        return method(*args, **kwargs)

    def _training_step(self, run: Supervisor, method: Method, /, *args: object, **kwargs: object) -> object:
        loss = method(*args, **kwargs)
        self._reader.note_loss(loss)
        return loss

    def _log(self, run: Supervisor, method: Method, /, *args: Any, **kwargs: Any) -> object:
        """Adds the guard's metrics to a training row. What a callback adds comes too late for `report_to`."""
        logs = args[0] if args else kwargs.pop("logs")
        if "loss" in logs:
            shares = run.behavior_shares(is_last=self._trainer.state.global_step >= self._trainer.state.max_steps)
            logs = {**logs, **run.own_metrics(self._trainer.beta), **shares}
        elif "train_loss" in logs and self._settings.behaviors:  # the closing row, for the steps since the last one
            logs = {**logs, **run.behavior_shares(is_last=True)}
        return method(logs, *args[1:], **kwargs)

    def _clip_grad_norm(self, run: Supervisor, method: Method, /, *args: object, **kwargs: object) -> object:
        norm = method(*args, **kwargs)
        self._reader.note_grad_norm(norm)
        return norm

    def _save_checkpoint(self, run: Supervisor, method: Method, /, *args: object, **kwargs: object) -> object:
        # The guard's state goes in first, so that no finished checkpoint ever lacks it.
        checkpoint = None
        with run.faults.shield("saving its state in a checkpoint"):
            folder = Path(self._trainer._get_output_dir(trial=_argument(args, kwargs, 1, "trial")))
            step = self._trainer.state.global_step
            checkpoint = checkpoint_path(folder, step)
            run.before_save(step, checkpoint)
        result = method(*args, **kwargs)
        if checkpoint is not None:
            run.after_save(checkpoint)
            run.on_checkpoint(checkpoint)
        return result


class _Wrapped:
    """Stands in one object for one of its methods. A copy or a pickle of that object gets its own plain method back.

    TRL gives reward functions two of the trainer's methods, so a copy of their keywords is a copy of the trainer.
    """

    def __init__(self, method: Method, wrapper: Callable[..., object]) -> None:
        update_wrapper(self, method)
        self._method = method
        self._wrapper = wrapper

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._wrapper(self._method, *args, **kwargs)

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return operator.getitem, ((self._method,), 0)


def _wrap(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    """Have this one object call `wrapper(method, …)` in place of a method, if it has that method."""
    method = getattr(owner, name, None)
    if method is not None:
        setattr(owner, name, _Wrapped(method, wrapper))


def _call_as_in_class(owner: object, name: str, /, *args: object, **kwargs: object) -> object:
    return getattr(type(owner), name)(owner, *args, **kwargs)


def _argument(args: Sequence[object], kwargs: Mapping[str, object], position: int, name: str) -> object:
    """One argument of a call, whether it came by position or by name. None if it was left out."""
    if position < len(args):
        return args[position]
    return kwargs.get(name)
