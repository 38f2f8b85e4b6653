"""Finds a trainer's optimizer, scheduler and trained weights, inside the wrappers that accelerate puts round them."""

import torch

from grpo_guard.adapters.trl.protocols import Trainer


def bare_optimizer(trainer: Trainer) -> torch.optim.Optimizer:
    """The optimizer inside accelerate's wrapper. Under DeepSpeed that is ZeRO's own."""
    return getattr(trainer.optimizer, "optimizer", trainer.optimizer)


def bare_scheduler(trainer: Trainer) -> torch.optim.lr_scheduler.LRScheduler:
    """The learning-rate scheduler inside accelerate's wrapper."""
    return getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)


def optimizer_name(trainer: Trainer) -> str:
    """The trainer's `optim` setting, such as "adamw_torch"."""
    return str(getattr(trainer.args.optim, "value", trainer.args.optim))


def sees_weights(trainer: Trainer) -> bool:
    """Whether there is an optimizer whose tensors can be read. DeepSpeed updates copies of its own, in 32 bits."""
    return trainer.optimizer is not None and not trainer.is_deepspeed_enabled


def trained_parameters(trainer: Trainer) -> list[torch.nn.Parameter]:
    """The parameters that the trainer's optimizer updates, in its order."""
    parameters = []
    for group in trainer.optimizer.param_groups:
        parameters.extend(group["params"])
    return parameters


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor that may be sharded."""
    if hasattr(tensor, "to_local"):
        return tensor.to_local()
    return tensor
