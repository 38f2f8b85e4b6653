"""Captures a trainer's generation rounds as it runs them, and hands each to the supervisor."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Protocol, TypeVar

from grpo_guard._core.faults import Fault, FaultLog
from grpo_guard.adapters.trl import capture, swift
from grpo_guard.adapters.trl.capture import RewardBatch
from grpo_guard.adapters.trl.checking import with_checks
from grpo_guard.adapters.trl.dialects import is_swift, round_methods
from grpo_guard.adapters.trl.protocols import GRPOTrainer
from grpo_guard.adapters.trl.step_reader import StepReader
from grpo_guard.config import GuardSettings
from grpo_guard.records import Round, Split, StepMetrics
from grpo_guard.rewards.histories import collecting_histories

Method = Callable[..., object]
Run_contra = TypeVar("Run_contra", contravariant=True)

_CAPTURING = "capturing rollouts"
_UNSEEN = "The trainer scored rollouts in a way that the guard does not know, so it has only the trainer's means."


class Wrapper(Protocol[Run_contra]):
    """Runs in place of a trainer's method during a guarded run. It calls that method, and returns what it gives."""

    def __call__(self, run: Run_contra, method: Method, /, *args: object, **kwargs: object) -> object: ...


class RoundReceiver(Protocol):
    """What takes the captured rounds: a run's supervisor, or preflight."""

    faults: FaultLog

    def on_round_shares(self, shares: Sequence[Round] | None, group_size: int) -> None: ...


class RoundCapture:
    """The wrappers of the three methods in which a trainer generates and scores a round."""

    def __init__(self, trainer: GRPOTrainer, settings: GuardSettings, reader: StepReader) -> None:
        self._trainer = trainer
        self._settings = settings
        self._reader = reader
        self._methods = round_methods(trainer)
        self._batches: list[RewardBatch] | None = None  # of the round in progress
        self._generated: object = None  # what that round's `_generate` returned
        self._samples: Sequence[swift.Sample] = ()  # what ms-swift last scored in it
        self._saw_training_round = False

    def wrappers(self) -> dict[str, Wrapper[RoundReceiver]]:
        """Each wrapper, by the name of the trainer's method that it stands in for."""
        return {
            self._methods.whole: self._generate_and_score,
            self._methods.generation: self._generate,
            self._methods.rewards: self._calculate_rewards,
        }

    def step_ends(self, run: RoundReceiver, row: StepMetrics) -> None:
        """Notice a trainer that has rewards though no round came by the wrappers."""
        if row.reward is not None and not self._saw_training_round:
            run.faults.add(Fault(_CAPTURING, _UNSEEN))

    def _generate_and_score(self, run: RoundReceiver, method: Method, /, *args: object, **kwargs: object) -> object:
        if self._batches is not None:  # a subclass that calls itself for more rollouts
            return method(*args, **kwargs)
        split: Split = "eval"
        if self._trainer.model.training:  # asked now, as Unsloth switches the mode in the course of a round
            split = "train"
            self._saw_training_round = True
        batches = self._batches = []
        try:
            with ExitStack() as stack:
                # Before TRL 0.24 generation has no method of its own, so there it is all of a round but the rewards.
                if not hasattr(self._trainer, self._methods.generation):
                    stack.enter_context(self._reader.timing("generation"))
                output = method(*args, **kwargs)
        finally:
            self._batches = None
            self._generated = None
        shares = None
        group_size = 0
        with run.faults.shield(_CAPTURING):
            group_size = capture.group_size(self._trainer, split)
            shares = self._shares(run, batches, output, split)
        self._samples = ()
        run.on_round_shares(shares, group_size)
        return output

    def _shares(self, run: RoundReceiver, batches: Sequence[RewardBatch], output: object, split: Split) -> list[Round]:
        """A round for each call of the reward step. A subclass that resamples makes several, and picks among them."""
        if not batches:
            raise RuntimeError(_UNSEEN)
        advantages = None
        if len(batches) == 1 and isinstance(output, Mapping):
            advantages = output.get("advantages")
        elif len(batches) == 1 and self._samples:
            advantages = swift.advantages(self._samples)
        shares = []
        for batch in batches:
            rollouts = capture.local_rollouts(self._trainer, batch, advantages, split, run.faults)
            if self._settings.checks and split == "train":
                with self._reader.timing("rewards"), run.faults.shield("running the checks"):
                    rollouts = with_checks(self._trainer, self._settings, batch, rollouts, run.faults)
            shares.append(capture.round_share(self._trainer, batch, rollouts, split))
        return shares

    def _generate(self, run: RoundReceiver, method: Method, /, *args: object, **kwargs: object) -> object:
        with self._reader.timing("generation"):
            self._generated = method(*args, **kwargs)
        return self._generated

    def _calculate_rewards(self, run: RoundReceiver, method: Method, /, *args: object, **kwargs: object) -> object:
        if self._batches is None:
            return method(*args, **kwargs)
        with (
            self._reader.timing("rewards"),
            collecting_histories() as histories,
            capture.watching_rewards(self._trainer) as returned,
        ):
            scores = method(*args, **kwargs)
        with run.faults.shield(_CAPTURING):
            # By position, since a subclass may give its arguments other names.
            given = inspect.signature(method).bind(*args, **kwargs).args
            if is_swift(self._trainer):
                self._samples = given[0]
                batch = swift.reward_batch(self._trainer, self._samples, scores)
            else:
                inputs, prompts, completions, ids = given[:4]
                masks = capture.policy_masks(self._generated, ids)
                batch = RewardBatch(inputs, prompts, completions, ids, scores, policy_masks=masks)
            self._batches.append(replace(batch, histories=histories, returned=returned))
        return scores
