"""Shares and intervals as format 2 judges and spells them, which is as the report and `review` do."""

from dataclasses import replace

from grpo_guard.proof.format1.intervals import Estimate
from grpo_guard.proof.format1.wording import figure


def has_fallen(change: Estimate) -> bool:
    """Whether the whole interval of a change lies below 0, by more than the rounding of float32."""
    return replace(change, value=-change.value).positive


def percent(share: float) -> str:
    """A rare thing is not rounded to 0%, nor a common one to 100%."""
    if 0 < share < 0.0005:
        return "<0.1%"
    return f"{share:.1%}" if 0 < share < 0.05 or 0.99 < share < 1 else f"{share:.0%}"


def signed(value: float) -> str:
    return f"+{figure(value)}" if value > 0 else figure(value)


def with_interval(value: float, interval: tuple[float, float]) -> str:
    """Such as "+0.25 (0.1 to 0.4)"."""
    return f"{signed(value)} ({figure(interval[0])} to {figure(interval[1])})"
