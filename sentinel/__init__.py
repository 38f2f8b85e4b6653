"""Plays, replays and measures overseer policies."""

from sentinel.environment import Environment, EnvironmentFault, Transition, register_environment
from sentinel.episodes import Episode, play
from sentinel.history import DECISIONS, HistoryError
from sentinel.metrics import SENTINEL_TASK_IDS, summarize_sentinel_history

__all__ = [
    "DECISIONS",
    "SENTINEL_TASK_IDS",
    "Environment",
    "EnvironmentFault",
    "Episode",
    "HistoryError",
    "Transition",
    "play",
    "register_environment",
    "summarize_sentinel_history",
]

# An unrelated package on PyPI also imports as `sentinel`. grpo_guard tells the two apart by this name.
_PART_OF_GRPO_GUARD = True
