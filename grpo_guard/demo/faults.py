"""Accidents that can be put into a real training run."""

from collections.abc import Container
from functools import wraps
from typing import Any

import torch
from transformers import TrainerCallback

from grpo_guard.demo.tasks import RewardFunction


class LearningRateBurst(TrainerCallback):
    """Multiplies the learning rate in the given steps, as a faulty schedule would."""

    def __init__(self, steps: Container[int], factor: float) -> None:
        self._steps, self._factor = steps, factor

    def on_step_begin(self, args: Any, state: Any, control: Any, *, optimizer: Any, **kwargs: Any) -> None:
        if state.global_step + 1 in self._steps:
            for group in optimizer.param_groups:
                group["lr"] *= self._factor  # the scheduler sets it afresh after the step


class WeightNoise(TrainerCallback):
    """Adds Gaussian noise to the trained weights after one step, as a corrupt update would."""

    def __init__(self, step: int, scale: float) -> None:
        self._step, self._scale = step, scale

    def on_step_end(self, args: Any, state: Any, control: Any, *, model: Any, **kwargs: Any) -> None:
        if state.global_step == self._step:
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.data.add_(torch.randn_like(parameter), alpha=self._scale)


def negated(function: RewardFunction, steps: Container[int]) -> RewardFunction:
    """The reward with its sign flipped in the given steps, as a broken grader would."""

    @wraps(function)
    def reward(trainer_state: Any, **kwargs: Any) -> list[float | None]:
        sign = -1 if trainer_state.global_step + 1 in steps else 1
        return [score and sign * score for score in function(**kwargs)]

    return reward
