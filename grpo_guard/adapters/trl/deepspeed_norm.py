"""Tells when the gradients of a DeepSpeed step were not finite, which its norm does not show before release 0.20.

ZeRO writes -1 for a parameter group whose norm is not finite, and then takes the norm of the groups' norms, so that
1.0 or 1.41 comes out. Where it checks for an overflow first, it skips the step and leaves the last norm standing.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch

from grpo_guard.adapters.trl.optimizers import bare_optimizer
from grpo_guard.adapters.trl.protocols import Trainer

# The methods of ZeRO's optimizers that give one group's norm, without and with offloading.
_GROUP_NORMS = ("get_grad_norm_direct", "complete_grad_norm_calculation_for_cpu_offload")

Norm: TypeAlias = torch.Tensor | float


class GroupNorms:
    """Watches the norms that a trainer's DeepSpeed optimizer computes. With any other optimizer it does nothing."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._optimizer: object = None
        self._norms: list[Norm] = []

    def step_begins(self) -> None:
        self._norms.clear()
        if not self._trainer.is_deepspeed_enabled:
            return
        optimizer = bare_optimizer(self._trainer)
        if optimizer is self._optimizer:
            return
        self._optimizer = optimizer
        for name in _GROUP_NORMS:
            if hasattr(optimizer, name):
                setattr(optimizer, name, partial(self._noting, getattr(optimizer, name)))

    def saw_non_finite(self) -> bool:
        """Whether the step that has just ended had such gradients. The answer is the same on every rank."""
        return bool(getattr(self._optimizer, "overflow", False)) or any(float(norm) < 0 for norm in self._norms)

    def _noting(self, method: Callable[..., Norm], /, *args: object, **kwargs: object) -> Norm:
        norm = method(*args, **kwargs)
        self._norms.append(norm)
        return norm
