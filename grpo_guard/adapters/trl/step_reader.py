"""Reads each optimizer step's metrics from the trainer, whatever its `logging_steps`.

TRL logs a KL and an entropy of 0 for a batch whose completions are all masked, and such zeros are left out. With
several processes, TRL 0.29 and older, and ms-swift, average that 0 with the other processes' values before the guard
sees it, so KL reads low there.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress

import torch

from grpo_guard.adapters.trl.capabilities import has_rewards, has_step_metrics
from grpo_guard.adapters.trl.capture import reward_weights
from grpo_guard.adapters.trl.deepspeed_norm import GroupNorms
from grpo_guard.adapters.trl.dialects import has_kl_in_reward, is_swift, masks_cut_off_completions
from grpo_guard.adapters.trl.protocols import GRPOTrainer
from grpo_guard.adapters.trl.weight_sample import WeightSample
from grpo_guard.ingest.aliases import parse_row
from grpo_guard.records import StepMetrics
from grpo_guard.run.adapter import without_uncomputed_kl

# TRL takes these over the tokens in a batch's loss, and logs 0 for a batch that has none.
_MEANS_OVER_TOKENS = ("kl", "entropy", "clip_ratio", "sampling")
_UNMASKED_ENTROPY = "entropy/mean"  # ms-swift takes it before it masks


class StepReader:
    """Is told what happens in the course of a step, and gives the step's metrics at its end.

    Args:
        trainer: The trainer to read.
        sees_phases: Whether generation and rewards are timed, so that the rest of a step is its update.

    Attributes:
        grad_norm: That of the step in progress, before clipping. None until the trainer has computed it.
    """

    def __init__(self, trainer: GRPOTrainer, *, sees_phases: bool) -> None:
        self._trainer = trainer
        self._rest_of_step = "update" if sees_phases else "whole"
        self._group_norms = GroupNorms(trainer)
        self.reset()

    def reset(self) -> None:
        """Forget all that came before, as a run begins."""
        # TRL appends to one list a metric, and drops the lists when it logs. Here is each with how much was read.
        self._read = {name: (values, len(values)) for name, values in self._lists().items()}
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._step_began = time.perf_counter()
        self._last_step_ended = self._step_began
        self._beta: float | None = None
        self._learning_rate: float | None = None
        self._weights: Mapping[str, float] = {}
        self._sample = WeightSample(self._trainer)
        self._masks_completions = False  # whether the loss leaves out some of the current round
        self._losses: list[torch.Tensor] = []
        self._row: dict[str, object] = {}
        self.grad_norm: torch.Tensor | float | None = None

    def step_begins(self) -> None:
        self.grad_norm = None
        self._group_norms.step_begins()
        self._step_began = time.perf_counter()

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Count the block's time for a phase of the step. The time of a phase within it counts only for that."""
        training = self._trainer.model.training
        began = time.perf_counter()
        counted_before = sum(self._seconds.values())
        yield
        if training:
            counted_within = sum(self._seconds.values()) - counted_before
            self._seconds[phase] += time.perf_counter() - began - counted_within

    def note_grad_norm(self, norm: torch.Tensor | float | None) -> None:
        if self.grad_norm is None:  # a second call would see clipped gradients
            self.grad_norm = norm

    def note_loss(self, loss: torch.Tensor) -> None:
        """Note this rank's loss on one batch of the step. The trainer has already divided it by their number."""
        self._losses.append(loss)

    def update_begins(self) -> None:
        """Note this step's beta, learning rate and reward weights, before the guard or a schedule changes them."""
        self._beta = self._trainer.beta
        self._learning_rate = self._trainer.optimizer.param_groups[0]["lr"]
        self._weights = reward_weights(self._trainer)
        if self._trainer.accelerator.is_main_process:
            self._sample.update_begins()

    def read(self) -> StepMetrics:
        """The metrics of the step that has just ended."""
        norm = self.grad_norm
        # DeepSpeed gives -1 for a norm that is not finite.
        if (isinstance(norm, float) and norm < 0) or self._group_norms.saw_non_finite():
            norm = math.nan
        loss = sum(self._losses) if self._losses else None
        self._losses = []
        self._row = {"learning_rate": self._learning_rate, "grad_norm": norm, **self._new_means(), "loss": loss}
        return replace(
            self._parsed(self._row), changed_share=self._sample.changed_share(), seconds=self._take_seconds()
        )

    @property
    def needs_log(self) -> bool:
        """Whether the trainer's metrics can be had only from its log. Every rank gives the same answer."""
        return not self._lists()

    def with_log(self, row: StepMetrics, logs: Mapping[str, object]) -> StepMetrics:
        """The row just read, with the means of the trainer's log for what was unknown."""
        known = {name: value for name, value in self._row.items() if value is not None}
        return replace(self._parsed({**logs, **known}), changed_share=row.changed_share, seconds=row.seconds)

    def _parsed(self, row: Mapping[str, object]) -> StepMetrics:
        metrics = without_uncomputed_kl(parse_row(self._trainer.state.global_step, row, beta=self._beta))
        if metrics.kl and metrics.length and is_swift(self._trainer) and has_kl_in_reward(self._trainer):
            metrics = replace(metrics, kl=metrics.kl / metrics.length)  # it logs the sum over a completion's tokens
        if not has_rewards(self._trainer):  # ms-swift then logs a reward of 0
            metrics = replace(metrics, reward=None, reward_std=None, reward_low=None, reward_high=None, tied_share=None)
        if metrics.reward is not None:
            metrics = replace(metrics, weights=self._weights)
        return metrics

    def _lists(self) -> Mapping[str, list[float]]:
        if not has_step_metrics(self._trainer):
            return {}
        return self._trainer._metrics["train"]

    def _new_means(self) -> dict[str, float]:
        """The mean of what each metric has gained since the last step. As in TRL's log, NaN is left out."""
        means = {}
        for name, values in self._without_empty_batches(self._new_values()).items():
            if values:
                numbers = [value for value in values if not math.isnan(value)]
                means[name] = sum(numbers) / len(numbers) if numbers else math.nan
        return means

    def _new_values(self) -> dict[str, list[float]]:
        new = {}
        for name, values in self._lists().items():
            list_read, count_read = self._read.get(name, (None, 0))
            if list_read is not values:  # the trainer has logged since
                count_read = 0
            self._read[name] = (values, len(values))
            new[name] = values[count_read:]
        return new

    def _without_empty_batches(self, new: dict[str, list[float]]) -> dict[str, list[float]]:
        """Leave out the zeros of batches whose completions were all masked. Such a one has no entropy and no KL."""
        cut_off = new.get("completions/clipped_ratio")
        if cut_off:
            self._masks_completions = any(cut_off) and masks_cut_off_completions(self._trainer)
        if not self._masks_completions:
            return new
        kept = dict(new)
        signs = [new["entropy"]] if new.get("entropy") else []
        if has_kl_in_reward(self._trainer):  # its KL is that of a whole round
            kept["kl"] = [kl for kl, share in zip(new.get("kl", ()), cut_off or (), strict=False) if share < 1]
        elif new.get("kl"):
            signs.append(new["kl"])
        has_tokens = [any(batch) for batch in zip(*signs, strict=False)]
        for name, values in kept.items():
            is_masked = name.partition("/")[0] in _MEANS_OVER_TOKENS and name != _UNMASKED_ENTROPY
            if is_masked and len(values) == len(has_tokens):
                kept[name] = list(compress(values, has_tokens))
        return kept

    def _take_seconds(self) -> dict[str, float]:
        now = time.perf_counter()
        phases = dict(self._seconds)
        phases[self._rest_of_step] = now - self._step_began - sum(phases.values())
        phases["other"] = self._step_began - self._last_step_ended
        self._seconds.clear()
        self._last_step_ended = now
        return {phase: round(max(seconds, 0.0), 6) for phase, seconds in phases.items()}
