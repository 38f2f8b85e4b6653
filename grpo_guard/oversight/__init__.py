"""Evidence about overseers, and the plug-in through which a guarded run reaches `sentinel`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from grpo_guard.oversight.comparison import record_comparison
    from grpo_guard.oversight.evaluation import evaluate_overseer

__all__ = ["evaluate_overseer", "record_comparison"]

_MODULES = {"evaluate_overseer": "evaluation", "record_comparison": "comparison"}


def __getattr__(name: str) -> object:
    # Lazy, so that a layer that loads one extension does not load the report with it.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
