"""Lends a trainer's model to an eval or a save, and hands it back as it was.

A schedule-free optimizer is switched to its averaged weights for each eval and checkpoint, and after training.
Switching back rounds, so such a run is not bit-identical to one without these callbacks.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps

import numpy as np
import torch

from grpo_guard.adapters.trl.protocols import Trainer

_MARK = "_saves_averaged_weights"


@contextmanager
def preserve_rng_and_mode(trainer: Trainer) -> Iterator[None]:
    """Run without gradients. Afterwards every module's mode and the global generators are as before."""
    device = trainer.accelerator.device
    devices: Sequence[int] = []
    if device.type != "cpu":
        devices = range(torch.get_device_module(device).device_count())
    modes = [(module, module.training) for module in trainer.model.modules()]
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices, device_type=device.type), torch.no_grad():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for module, training in modes:
            module.training = training


@contextmanager
def evaluating(trainer: Trainer) -> Iterator[None]:
    """Put the model in eval mode, with the weights that a user would get, and leave no trace in the training."""
    with preserve_rng_and_mode(trainer), _unsloths_training_mode(trainer.model), _averaged_weights(trainer):
        trainer.model.eval()
        yield


def save_averaged_weights(trainer: Trainer) -> None:
    """Have checkpoints hold a schedule-free optimizer's averaged weights. transformers does so only for evals."""
    if getattr(trainer, _MARK, False):
        return
    save = trainer._save_checkpoint

    @wraps(save)
    def save_averaged(*args: object, **kwargs: object) -> None:
        with _averaged_weights(trainer):
            return save(*args, **kwargs)

    trainer._save_checkpoint = save_averaged
    setattr(trainer, _MARK, True)


def end_on_averaged_weights(trainer: Trainer) -> None:
    """Leave a schedule-free optimizer's averaged weights in the model, for a `save_model()` after training."""
    # A model that was just loaded from its best checkpoint has them already.
    loaded_best = trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint
    if _holds_stepping_weights(trainer) and not loaded_best:
        trainer.optimizer.eval()


@contextmanager
def _unsloths_training_mode(model: torch.nn.Module) -> Iterator[None]:
    """Unsloth's `generate` turns gradient checkpointing off, and on again only for a model that was in train mode."""
    for_training: Callable[..., object] | None = getattr(model, "for_training", None)
    if for_training is None or not model.training:
        yield
        return
    # It is True, False or the name of a kind.
    settings = [getattr(module, "gradient_checkpointing", False) for module in model.modules()]
    checkpointing = next(filter(None, settings), False)
    try:
        yield
    finally:
        for_training(use_gradient_checkpointing=checkpointing)


@contextmanager
def _averaged_weights(trainer: Trainer) -> Iterator[None]:
    """A schedule-free optimizer trains at one point, and its result is another, which its eval mode swaps in."""
    switch = _holds_stepping_weights(trainer)
    if switch:
        trainer.optimizer.eval()
    try:
        yield
    finally:
        if switch:
            trainer.optimizer.train()


def _holds_stepping_weights(trainer: Trainer) -> bool:
    """Whether the optimizer is schedule-free, and in its train mode."""
    return any(group.get("train_mode") for group in getattr(trainer.optimizer, "param_groups", ()))
