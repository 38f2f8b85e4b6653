"""The one table of metric names: a logged row goes in, StepMetrics comes out."""

from collections.abc import Mapping
from typing import Any

from grpo_guard.records import StepMetrics

# The first name that holds a number wins.
ALIASES = {
    "reward": ("reward",),
    "length": ("completions/mean_length", "completion_length"),
    "tied_share": ("frac_reward_zero_std",),
    "truncated_share": ("completions/clipped_ratio",),
    "kl": ("kl", "objective/kl"),
    "entropy": ("entropy", "policy/entropy"),
    "clip_ratio": ("clip_ratio/region_mean", "clip_ratio", "objective/clip_ratio"),
    "grad_norm": ("grad_norm",),
    "learning_rate": ("learning_rate",),
}


def parse_row(step: int, row: Mapping[str, Any]) -> StepMetrics:
    values: dict[str, Any] = {field: _first_number(row, names) for field, names in ALIASES.items()}
    parts = (key for key in row if key.startswith("rewards/") and key.endswith("/mean"))
    rewards = {key.removeprefix("rewards/").removesuffix("/mean"): _first_number(row, (key,)) for key in parts}
    return StepMetrics(step, rewards=rewards, **values)


def _first_number(row: Mapping[str, Any], names: tuple[str, ...]) -> float | None:
    for name in names:
        if (value := row.get(name)) is not None:
            try:
                return float(value)
            except (TypeError, ValueError):
                continue
    return None
