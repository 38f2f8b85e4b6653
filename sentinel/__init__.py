"""Plays, replays and measures overseer policies."""

from sentinel.choices import DECISIONS
from sentinel.environment import EnvironmentFault, register_environment
from sentinel.episodes import Episode, play
from sentinel.history import HistoryError
from sentinel.metrics import SENTINEL_TASK_IDS, summarize_sentinel_history
from sentinel.protocol import Environment, Transition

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
