"""Refuses a trainer's optimizer step when its gradients are not finite.

The weights and the optimizer's state stay bit for bit as they were. The step count and the learning-rate schedule go
on. A NaN in a logged metric alone is no reason to refuse.
"""

import torch

from grpo_guard.adapters.trl.optimizers import bare_optimizer, local_shard, trained_parameters
from grpo_guard.adapters.trl.protocols import Trainer
from grpo_guard.adapters.trl.step_reader import StepReader

# A loss scaler halves its scale at each overflow. Once that is under 1, scaling is not what overflows.
MIN_LOSS_SCALE = 1.0


class GradientVeto:
    """Looks at the gradients just before the optimizer does, and can take them away from it."""

    def __init__(self, trainer: Trainer, reader: StepReader) -> None:
        self._trainer = trainer
        self._reader = reader

    def gradients_are_usable(self) -> bool:
        """Whether they are finite, or else fp16's loss scaler will skip this step by itself, as it often does."""
        if self._gradients_are_finite():
            return True
        scaler = self._scaler()
        if scaler is None or scaler.get_scale() < MIN_LOSS_SCALE:
            return False
        overflows = self._overflows_seen(scaler)
        return not overflows or any(overflow.item() for overflow in overflows)

    def drop_gradients(self) -> None:
        scaler = self._scaler()
        if scaler is not None and not self._overflows_seen(scaler):
            scaler.unscale_(bare_optimizer(self._trainer))  # the scaler refuses a step for which it has checked nothing
        # Zeroed gradients would still move the weights and Adam's moments.
        for parameter in trained_parameters(self._trainer):
            parameter.grad = None

    def _gradients_are_finite(self) -> bool:
        """A gradient too large to square counts as not finite.

        Clipping would turn it into zeros, and without clipping it would make Adam's second moment infinite.
        """
        norms = []
        for parameter in trained_parameters(self._trainer):
            if parameter.grad is not None:
                gradient = _local(parameter.grad)
                at_least_float32 = torch.promote_types(gradient.dtype, torch.float32)
                norms.append(torch.linalg.vector_norm(gradient, dtype=at_least_float32))
        if self._reader.grad_norm is not None:
            norms.append(_local(torch.as_tensor(self._reader.grad_norm)))
        if not norms:
            return True
        on_one_device = [norm.float().to(norms[0].device) for norm in norms]
        return bool(torch.stack(on_one_device).isfinite().all())

    def _scaler(self) -> "torch.amp.GradScaler | None":
        scaler = self._trainer.accelerator.scaler
        if scaler is None or not scaler.is_enabled():
            return None
        return scaler

    def _overflows_seen(self, scaler: "torch.amp.GradScaler") -> list[torch.Tensor]:
        """A flag for each device, or nothing if the scaler has yet to look at these gradients."""
        return list(scaler._found_inf_per_device(bare_optimizer(self._trainer)).values())


def _local(gradient: torch.Tensor) -> torch.Tensor:
    """This rank's share of a sharded gradient, or the values of a sparse one."""
    if gradient.is_sparse:
        return gradient._values()
    return local_shard(gradient)
