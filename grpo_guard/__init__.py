"""Watch, steer and audit GRPO runs. Importing this loads neither torch nor transformers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import sentinel
from grpo_guard._core.version import __version__ as __version__

if not getattr(sentinel, "_PART_OF_GRPO_GUARD", False):
    raise ImportError(
        f"grpo-guard needs its own `sentinel` package, but another one shadows it: {sentinel.__file__}\n"
        "If that is the unrelated PyPI package, run `pip uninstall sentinel` and install grpo-guard again "
        "with --force-reinstall. If it is a file of yours, rename it."
    )

if TYPE_CHECKING:
    from grpo_guard.adapters.loop.run import guard_loop
    from grpo_guard.adapters.question import Question
    from grpo_guard.adapters.text_generator import TextGenerator
    from grpo_guard.adapters.trl.held_out import compare_held_out
    from grpo_guard.adapters.trl.preflight import preflight
    from grpo_guard.attach import guard
    from grpo_guard.audit.prompt_ledger import prompt_filter
    from grpo_guard.callbacks.evaluation import EvalDuringTraining
    from grpo_guard.callbacks.keeper import BestCheckpointKeeper
    from grpo_guard.callbacks.sinks import SinkCallback, StreamCallback
    from grpo_guard.callbacks.stability import GRPOStabilityCallback
    from grpo_guard.callbacks.stopping import EarlyStopping, OptunaPruning
    from grpo_guard.ingest.rollout_folder import load_rollouts
    from grpo_guard.pipeline.diagnosis import diagnose
    from grpo_guard.pipeline.explanation import explain
    from grpo_guard.rewards.histories import attach_histories
    from grpo_guard.standalone.audit_sampler import RolloutAuditSampler
    from grpo_guard.standalone.training_monitor import TrainingMonitor

__all__ = [
    "BestCheckpointKeeper",
    "EarlyStopping",
    "EvalDuringTraining",
    "GRPOStabilityCallback",
    "OptunaPruning",
    "Question",
    "RolloutAuditSampler",
    "SinkCallback",
    "StreamCallback",
    "TextGenerator",
    "TrainingMonitor",
    "attach_histories",
    "compare_held_out",
    "diagnose",
    "explain",
    "guard",
    "guard_loop",
    "load_rollouts",
    "preflight",
    "prompt_filter",
]

_MODULES = {
    "BestCheckpointKeeper": "callbacks.keeper",
    "EarlyStopping": "callbacks.stopping",
    "EvalDuringTraining": "callbacks.evaluation",
    "GRPOStabilityCallback": "callbacks.stability",
    "OptunaPruning": "callbacks.stopping",
    "Question": "adapters.question",
    "RolloutAuditSampler": "standalone.audit_sampler",
    "SinkCallback": "callbacks.sinks",
    "StreamCallback": "callbacks.sinks",
    "TextGenerator": "adapters.text_generator",
    "TrainingMonitor": "standalone.training_monitor",
    "attach_histories": "rewards.histories",
    "compare_held_out": "adapters.trl.held_out",
    "diagnose": "pipeline.diagnosis",
    "explain": "pipeline.explanation",
    "guard": "attach",
    "guard_loop": "adapters.loop.run",
    "load_rollouts": "ingest.rollout_folder",
    "preflight": "adapters.trl.preflight",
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
