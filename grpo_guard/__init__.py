"""Watch, steer and audit GRPO runs. Importing this loads neither torch nor transformers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import sentinel

__version__ = "0.1.0"

if not getattr(sentinel, "_PART_OF_GRPO_GUARD", False):
    raise ImportError(
        f"grpo-guard needs its own `sentinel` package, but another one shadows it: {sentinel.__file__}\n"
        "If that is the unrelated PyPI package, run `pip uninstall sentinel` and install grpo-guard again "
        "with --force-reinstall. If it is a file of yours, rename it."
    )

if TYPE_CHECKING:
    from grpo_guard.audit.prompt_ledger import prompt_filter
    from grpo_guard.audit.sampler import RolloutAuditSampler
    from grpo_guard.care.evaluation import EvalDuringTraining
    from grpo_guard.care.keeper import BestCheckpointKeeper
    from grpo_guard.care.stopping import EarlyStopping, OptunaPruning
    from grpo_guard.diagnosis import diagnose
    from grpo_guard.generation.generator import TextGenerator
    from grpo_guard.histories import attach_histories
    from grpo_guard.loop.run import guard_loop
    from grpo_guard.monitor.training_monitor import TrainingMonitor
    from grpo_guard.sinks.callbacks import SinkCallback, StreamCallback
    from grpo_guard.stability.callback import GRPOStabilityCallback
    from grpo_guard.trl.attach import guard
    from grpo_guard.trl.held_out import compare_held_out

__all__ = [
    "BestCheckpointKeeper",
    "EarlyStopping",
    "EvalDuringTraining",
    "GRPOStabilityCallback",
    "OptunaPruning",
    "RolloutAuditSampler",
    "SinkCallback",
    "StreamCallback",
    "TextGenerator",
    "TrainingMonitor",
    "attach_histories",
    "compare_held_out",
    "diagnose",
    "guard",
    "guard_loop",
    "prompt_filter",
]

_MODULES = {
    "BestCheckpointKeeper": "care.keeper",
    "EarlyStopping": "care.stopping",
    "EvalDuringTraining": "care.evaluation",
    "GRPOStabilityCallback": "stability.callback",
    "OptunaPruning": "care.stopping",
    "RolloutAuditSampler": "audit.sampler",
    "SinkCallback": "sinks.callbacks",
    "StreamCallback": "sinks.callbacks",
    "TextGenerator": "generation.generator",
    "TrainingMonitor": "monitor.training_monitor",
    "attach_histories": "histories",
    "compare_held_out": "trl.held_out",
    "diagnose": "diagnosis",
    "guard": "trl.attach",
    "guard_loop": "loop.run",
    "prompt_filter": "audit.prompt_ledger",
}
_TRAIN_EXTRA = ("accelerate", "torch", "transformers", "trl")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'grpo_guard' has no attribute {name!r}")
    try:
        return getattr(import_module(f"grpo_guard.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name not in _TRAIN_EXTRA:
            raise
        raise ImportError(f'{name} needs {error.name}. In a grpo-guard checkout: pip install ".[train]"') from error
