"""Puts a trainer's weights and optimizer back to an earlier state: from a checkpoint, from memory, or from a rank.

TRL's adaptive entropy bonus goes back too, and buffered rollouts are dropped. TRL sends weights to vLLM once for each
step number, and an evaluation may already have sent the bad ones, so it is made to send them again.

A snapshot holds the trained weights and the optimizer's state in each rank's RAM. With AdamW in float32 that is 12
bytes a trained parameter: 84 GB for a full 7B model, and 0.24 GB for a 20M adapter.
"""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate.utils import broadcast, broadcast_object_list

from grpo_guard.adapters.trl.optimizers import bare_optimizer, trained_parameters
from grpo_guard.adapters.trl.protocols import GRPOTrainer
from grpo_guard.adapters.trl.schedule import CYCLE_RATES
from grpo_guard.run.adapter import NothingRestored
from grpo_guard.store.files import read_json

# What TRL's adaptive entropy bonus remembers: the trainer's attributes, each with its key in a checkpoint's file.
_ENTROPY_STATE = {"entropy_coef": "entropy_coef", "_last_world_entropy": "last_world_entropy"}
_ENTROPY_FILE = "entropy_ctrl_state.json"


@dataclass(frozen=True)
class _Snapshot:
    weights: list[torch.Tensor]  # of the trained parameters
    optimizer_state: object
    entropy_state: dict[str, float]


class TrainerRollback:
    """Restores a trainer in the middle of its run. Its step, its schedule and its place in the data go on."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer
        self._snapshots: dict[int, _Snapshot] = {}

    def restore_checkpoint(self, checkpoint: Path) -> None:
        entropy_state = {}
        try:  # read first, so that a damaged file leaves the weights as they are
            optimizer_state = torch.load(checkpoint / "optimizer.pt", map_location="cpu", weights_only=True)
            if self._entropy_state() and (checkpoint / _ENTROPY_FILE).exists():
                stored = read_json(checkpoint / _ENTROPY_FILE)
                entropy_state = {name: stored[key] for name, key in _ENTROPY_STATE.items()}
        except Exception as error:
            raise NothingRestored(f"{checkpoint} cannot be read: {error}") from error
        self._trainer._load_from_checkpoint(str(checkpoint))
        self._go_on_with(optimizer_state, entropy_state)

    def take_snapshot(self, step: int, keep: Collection[int]) -> None:
        for saved in set(self._snapshots).difference(keep):
            del self._snapshots[saved]
        weights = [_cpu_copy(parameter) for parameter in trained_parameters(self._trainer)]
        optimizer_state = _with_tensors(self._trainer.optimizer.state_dict(), _cpu_copy)
        self._snapshots[step] = _Snapshot(weights, optimizer_state, self._entropy_state())

    def restore_snapshot(self, step: int) -> None:
        snapshot = self._snapshots[step]
        # A CPU optimizer would update the snapshot in place.
        optimizer_state = _with_tensors(snapshot.optimizer_state, _cpu_copy)
        with torch.no_grad():
            for parameter, saved in zip(trained_parameters(self._trainer), snapshot.weights, strict=True):
                parameter.copy_(saved)
        self._go_on_with(optimizer_state, snapshot.entropy_state)

    def forget_snapshots(self) -> None:
        self._snapshots.clear()

    def copy_main_rank(self) -> None:
        """Give every rank the main rank's state, one tensor at a time, so that it takes little accelerator memory."""
        trainer = self._trainer
        device = trainer.accelerator.device
        is_main = trainer.accelerator.is_main_process
        for parameter in trained_parameters(trainer):
            parameter.data.copy_(broadcast(parameter.data.to(device).contiguous()))

        def send(tensor: torch.Tensor) -> None:
            broadcast(tensor.to(device).contiguous())

        def receive(outline: torch.Tensor) -> torch.Tensor:
            received: torch.Tensor = broadcast(torch.empty(outline.shape, dtype=outline.dtype, device=device))
            return received.cpu()

        own_state = trainer.optimizer.state_dict() if is_main else None
        outline = _with_tensors(own_state, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        outline, entropy_state = broadcast_object_list([outline, self._entropy_state()])
        if is_main:
            _with_tensors(own_state, send)
            self._drop_rollouts()
        else:
            self._go_on_with(_with_tensors(outline, receive), entropy_state)

    def _entropy_state(self) -> dict[str, float]:
        if not getattr(self._trainer, "use_adaptive_entropy", False):
            return {}
        return {name: getattr(self._trainer, name) for name in _ENTROPY_STATE}

    def _go_on_with(self, optimizer_state: object, entropy_state: dict[str, float]) -> None:
        """With the weights restored: load the optimizer at its present rates, and drop what the old weights made."""
        trainer = self._trainer
        rates = []
        for group in trainer.optimizer.param_groups:
            rates.append({name: group[name] for name in ("lr", *CYCLE_RATES) if name in group})
        _load_optimizer(trainer, optimizer_state)
        for group, of_group in zip(trainer.optimizer.param_groups, rates, strict=True):
            group.update(of_group)
        for name, value in entropy_state.items():
            setattr(trainer, name, value)
        self._drop_rollouts()

    def _drop_rollouts(self) -> None:
        self._trainer._buffered_inputs = None
        self._trainer._last_loaded_step = -1  # vLLM's copy of the weights is stale too


def _load_optimizer(trainer: GRPOTrainer, state: object) -> None:
    """Load a state into the trainer's optimizer.

    bitsandbytes would load paged state into the GPU's own memory, so that goes back into the tensors that it was in.
    """
    bare = bare_optimizer(trainer)
    if not getattr(bare, "is_paged", False):
        trainer.optimizer.load_state_dict(state)
        return
    earlier = dict(bare.state)
    bare.load_state_dict(state, move_to_device=False)
    for parameter, loaded in bare.state.items():
        for name, value in loaded.items():
            if not isinstance(value, torch.Tensor):
                continue
            place = earlier.get(parameter, {}).get(name)
            if getattr(place, "is_paged", False):
                loaded[name] = place.copy_(value)
            else:
                loaded[name] = value.to(parameter.device)


def _cpu_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def _with_tensors(value: object, change: Callable[[torch.Tensor], object]) -> object:
    """A deep copy, with `change(tensor)` in the place of each tensor."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: _with_tensors(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_with_tensors(item, change) for item in value)
    return copy.deepcopy(value)
