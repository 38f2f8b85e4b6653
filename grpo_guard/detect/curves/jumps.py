"""Sharp moves in a policy's own metrics. They tell a policy that broke from one that met harder prompts."""

from collections.abc import Callable
from dataclasses import dataclass

from grpo_guard.detect.run_stats import NEARLY_ALL, RunStats
from grpo_guard.records import finite_numbers

# By metric: how a sentence names it, and whether it has moved by more than a change of prompts would explain.
_JUMPS: dict[str, tuple[str, Callable[[float, float], bool]]] = {
    "kl": ("KL", lambda before, now: now > max(5 * before, 0.5)),
    "entropy": ("entropy", lambda before, now: now < before / 4 or now > max(4 * before, 2)),
    "length": ("length", lambda before, now: now < before / 3),
    "truncated_share": ("the cut-off share", lambda before, now: now > NEARLY_ALL > 2 * before),
    "grad_norm": ("the gradient norm", lambda before, now: now > max(50 * before, 10)),
}


@dataclass(frozen=True)
class Jump:
    """One such move.

    Numbers: one pair of `kl_before` and `kl_now`, `entropy_before` and `entropy_now`, `length_before` and `length_now`,
    `truncated_share_before` and `truncated_share_now`, or `grad_norm_before` and `grad_norm_now`.
    """

    clause: str
    numbers: dict[str, float]


def policy_jump(stats: RunStats, step: int, newest: int = 3) -> Jump | None:
    """The first metric whose `newest` values have jumped from those before `step`."""
    for metric, (label, is_jump) in _JUMPS.items():
        levels = stats.before_and_now(metric, step, newest)
        if levels and is_jump(*levels):
            before, now = levels
            numbers = finite_numbers(**{f"{metric}_before": before, f"{metric}_now": now})
            return Jump(f"{label} went from {before:.3g} to {now:.3g}", numbers)
    return None


def policy_is_watched(stats: RunStats) -> bool:
    """Whether the run logs any metric in which a broken policy would show."""
    return any(stats.series(metric) for metric in ("kl", "entropy", "length"))
