"""Measures overseer policies from their episode histories."""

from sentinel.history import HistoryError
from sentinel.metrics import SENTINEL_TASK_IDS, summarize_sentinel_history

__all__ = ["SENTINEL_TASK_IDS", "HistoryError", "summarize_sentinel_history"]

# An unrelated package on PyPI also imports as `sentinel`. grpo_guard tells the two apart by this name.
_PART_OF_GRPO_GUARD = True
