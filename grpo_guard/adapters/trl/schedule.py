"""A trainer's learning rate, which its scheduler sets afresh at each step from rates of its own."""

import copy
import math
import warnings
from types import SimpleNamespace
from typing import Any

from grpo_guard.adapters.trl.optimizers import bare_scheduler
from grpo_guard.adapters.trl.protocols import Trainer

# Where the schedulers of torch, transformers and DeepSpeed keep a rate, or one for each group of parameters.
_SCHEDULERS_RATES = (
    "base_lrs", "_last_lr", "eta_min", "_init_lrs", "min_lrs", "max_lrs", "delta_lrs", "org_lrs", "min_lr",
)  # fmt: skip
# OneCycleLR keeps these in the optimizer's groups.
CYCLE_RATES = ("initial_lr", "max_lr", "min_lr")
# Longer than any warm-up, and a tenth of a second to work out.
_STEPS_AHEAD = 10_000


class Schedule:
    """Reads and scales the learning rate of the rest of a run. The schedule keeps its shape."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    @property
    def is_in_checkpoints(self) -> bool:
        """False where a resume builds the schedule anew from the settings. DeepSpeed's store only their step."""
        return not (self._trainer.args.save_only_model or _is_deepspeeds(self._scheduler))

    def highest_learning_rate(self) -> float:
        return self._highest(factor=1.0)

    def scale_learning_rate(self, factor: float) -> None:
        _scale(self._scheduler, self._trainer.optimizer.param_groups, factor)

    def set_learning_rate(self, rate: float) -> None:
        highest = self.highest_learning_rate()
        if highest <= 0:
            raise ValueError("The schedule has brought the learning rate to 0 for the rest of the run.")
        is_layerwise = hasattr(self._scheduler, "default_lr")  # it stands in for a scheduler in each layer's hook
        if is_layerwise or not math.isclose(self._highest(rate / highest), rate, rel_tol=1e-3):
            name = type(self._scheduler).__name__
            raise ValueError(f"{name} keeps its learning rate where the guard cannot change it.")
        factor = 1.0 if math.isclose(rate, highest) else rate / highest
        self.scale_learning_rate(factor)

    @property
    def _scheduler(self) -> object:
        return bare_scheduler(self._trainer)

    def _highest(self, factor: float) -> float:
        """The highest rate of the steps to come, if all were scaled by `factor`. A copy of the schedule plays them."""
        groups = [group | {"params": [], "lr": float(group["lr"])} for group in self._trainer.optimizer.param_groups]
        optimizer = SimpleNamespace(param_groups=groups, step=None, _opt_called=True, _step_count=1)
        scheduler = _copied(self._scheduler, optimizer)
        _scale(scheduler, groups, factor)
        highest: float = groups[0]["lr"]
        if scheduler is None or hasattr(scheduler, "patience"):  # it moves only when it is given a metric
            return highest
        state = self._trainer.state
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(min(state.max_steps - state.global_step - 1, _STEPS_AHEAD)):
                scheduler.step()
                highest = max(highest, float(groups[0]["lr"]))
        return highest


def _scale(scheduler: Any, groups: list[dict[str, Any]], factor: float) -> None:
    for group in groups:
        names = ["lr"]
        if "max_lr" in group:
            names += CYCLE_RATES
        for name in names:
            group[name] = group[name] * factor
    _scale_own_rates(scheduler, factor)
    # After a resume the optimizer has the checkpoint's rate, and such a scheduler those of the settings.
    if _is_deepspeeds(scheduler) and scheduler.last_batch_iteration >= 0:
        scheduler.step(scheduler.last_batch_iteration)


def _scale_own_rates(scheduler: object, factor: float) -> None:
    for name in _SCHEDULERS_RATES:
        rates = getattr(scheduler, name, None)
        if isinstance(rates, list):
            setattr(scheduler, name, [rate * factor for rate in rates])
        elif isinstance(rates, float):
            setattr(scheduler, name, rates * factor)
    for part in getattr(scheduler, "_schedulers", ()):  # of a sequence or a chain
        _scale_own_rates(part, factor)


def _copied(scheduler: Any, optimizer: object) -> Any:
    """A copy of a scheduler that drives `optimizer`. A deep one could take the model along, in a user's function."""
    if scheduler is None:
        return None
    twin = copy.copy(scheduler)
    twin.optimizer = optimizer
    if hasattr(scheduler, "_schedulers"):
        twin._schedulers = [_copied(part, optimizer) for part in scheduler._schedulers]
    return twin


def _is_deepspeeds(scheduler: object) -> bool:
    return hasattr(scheduler, "last_batch_iteration")
