"""Watches a small fixed sample of the trained weights, to see whether the first updates change them."""

from collections.abc import Iterator

import torch

from grpo_guard.adapters.trl.optimizers import bare_optimizer, local_shard, sees_weights
from grpo_guard.adapters.trl.protocols import Trainer

# A share of this many weights is exact to a few hundredths of a percent where it is near 0.
SAMPLE_SIZE = 16_384
# How many updates are measured. Each costs two waits for the accelerator.
MEASURED_UPDATES = 8
# The optimizers of these packages add each update to the weight as it is. Any other may carry over what rounds away.
_PLAIN_OPTIMIZERS = ("torch.optim.", "transformers.", "bitsandbytes.")


class WeightSample:
    """Compares this rank's sampled weights before and after an optimizer step. It only reads, and asks no other rank.

    A weight without a gradient is left out, such as the embedding of a token that no rollout holds.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._measured = 0
        self._before: torch.Tensor | None = None
        self._has_gradient: torch.Tensor | None = None

    def update_begins(self) -> None:
        self._before = None
        if self._measured >= MEASURED_UPDATES or not sees_weights(self._trainer):
            return
        weights = []
        gradients = []
        for group, parameter, places in _sampled(self._trainer):
            weights.append(_values(parameter, places))
            if parameter.grad is None or parameter.grad.is_sparse or not group["lr"]:
                gradients.append(torch.zeros_like(weights[-1]))
            else:
                gradients.append(_values(parameter.grad, places))
        if not weights:
            return
        gradient = _joined(gradients)
        if gradient.any() and gradient.isfinite().all():
            self._before = _joined(weights)
            self._has_gradient = gradient != 0

    def changed_share(self) -> float | None:
        """Of the update that has just ended. None if it was not measured, or was not meant to change anything."""
        before, self._before = self._before, None
        if before is None or getattr(self._trainer.optimizer, "step_was_skipped", False):
            return None
        after = _joined([_values(parameter, places) for _, parameter, places in _sampled(self._trainer)])
        changed = (after != before)[self._has_gradient]
        self._measured += 1
        return float(changed.float().mean())


def rounding_facts(trainer: Trainer) -> dict[str, object]:
    """What 16-bit rounding does to the updates. Empty where the optimizer holds 32 bits, or may make up for it.

    `movable_share` is that of the sampled weights which a step the size of the full learning rate can change.
    """
    if not sees_weights(trainer):
        return {}
    if not type(bare_optimizer(trainer)).__module__.startswith(_PLAIN_OPTIMIZERS):
        return {}
    movable = []
    has_16_bits = False
    for group, parameter, places in _sampled(trainer):
        precision = torch.finfo(parameter.dtype)
        has_16_bits |= precision.bits <= 16
        size = _values(parameter, places).abs().clamp(min=precision.smallest_normal)
        spacing = precision.eps * size.log2().floor().exp2()
        movable.append((spacing / 2 <= float(group.get("initial_lr", group["lr"]))).float())
    if not has_16_bits:
        return {}
    return {"movable_share": float(_joined(movable).mean())}


def _sampled(trainer: Trainer) -> Iterator[tuple[dict[str, float], torch.nn.Parameter, slice]]:
    """Every n-th trained weight: each tensor that has some, after its optimizer group and before their places in it."""
    trained = []
    for group in trainer.optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.requires_grad and parameter.is_floating_point():
                trained.append((group, parameter, local_shard(parameter.detach()).numel()))
    # An odd stride does not stay in one column of a matrix.
    total = sum(size for _, _, size in trained)
    stride = (total // SAMPLE_SIZE) | 1
    first = 0
    for group, parameter, size in trained:
        if first < size:
            yield group, parameter, slice(first, None, stride)
        first = (first - size) % stride


def _values(tensor: torch.Tensor, places: slice) -> torch.Tensor:
    return local_shard(tensor.detach()).reshape(-1)[places].float()


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    """A copy, on one device."""
    return torch.cat([part.to(parts[0].device) for part in parts])
