"""Reads each optimizer step's metrics from the trainer, whatever its `logging_steps`."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from grpo_guard.ingest.aliases import parse_row
from grpo_guard.records import StepMetrics


class StepReader:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.reset()

    def reset(self) -> None:
        # TRL appends to one list a metric, and drops the lists when it logs.
        self._read = {name: (values, len(values)) for name, values in self._trainer._metrics["train"].items()}
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._step_began = self._last_step_ended = time.perf_counter()
        self._beta = self._learning_rate = None
        self._losses: list[Any] = []
        self.grad_norm: Any = None  # of this step, before clipping

    def step_begins(self) -> None:
        self.grad_norm = None
        self._step_began = time.perf_counter()

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        if self._trainer.model.training:
            self._seconds[phase] += time.perf_counter() - began

    def note_grad_norm(self, norm: Any) -> None:
        if self.grad_norm is None:  # a second call would see clipped gradients
            self.grad_norm = norm

    def note_loss(self, loss: Any) -> None:
        """This rank's, for one batch of the step. The trainer has already divided it by their number."""
        self._losses.append(loss)

    def update_begins(self) -> None:
        self._beta = self._trainer.beta
        self._learning_rate = self._trainer.optimizer.param_groups[0]["lr"]

    def read(self) -> StepMetrics:
        row = {"learning_rate": self._learning_rate, "grad_norm": self.grad_norm, **self._new_means()}
        row["loss"], self._losses = sum(self._losses) if self._losses else None, []
        metrics = parse_row(self._trainer.state.global_step, row)
        return replace(metrics, beta=self._beta, seconds=self._take_seconds())

    def _new_means(self) -> dict[str, float]:
        means = {}
        for name, values in self._trainer._metrics["train"].items():
            known, count = self._read.get(name, (None, 0))
            if new := values[count if known is values else 0 :]:
                numbers = [value for value in new if not math.isnan(value)]
                means[name] = sum(numbers) / len(numbers) if numbers else math.nan
            self._read[name] = (values, len(values))
        return means

    def _take_seconds(self) -> dict[str, float]:
        now, phases = time.perf_counter(), dict(self._seconds)
        phases["update"] = now - self._step_began - sum(phases.values())
        phases["other"] = self._step_began - self._last_step_ended
        self._seconds.clear()
        self._last_step_ended = now
        return {phase: round(max(seconds, 0.0), 6) for phase, seconds in phases.items()}
