"""What goes into an explanation of a run, and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from grpo_guard.records import Group
from grpo_guard.store.rounds import Place

Marks = Mapping[Place, bool]  # whether each rollout has a behavior. One that is not listed was not looked at.
Source = Literal["built in", "discovered", "yours"]
Status = Literal["paid", "rides along", "penalised", "unpaid"]
Trend = Literal["spreads", "vanishes", "steady"]

TOTAL = "reward"  # stands for a function's name where only the total is known

_MIX = 0x9E3779B97F4A7C15
_MASK = 2**64 - 1


@dataclass(frozen=True)
class PlacedGroup:
    """A training group, and where in the run it is from."""

    round_index: int
    position: int
    step: int
    group: Group
    weight: float = 1.0  # how many groups of the run it stands for


def lot(round_index: int, position: int) -> float:
    """A group's random number from 0 to 1. Every sample takes the lowest lots, so that all samples overlap."""
    value = (round_index * 2**24 + position + 1) * _MIX & _MASK
    for shift in (30, 27):
        value = (value ^ value >> shift) * _MIX & _MASK
    return (value ^ value >> 31) / 2**64


@dataclass(frozen=True)
class Example:
    """A rollout that has a behavior, or one of its group that lacks it."""

    id: str | None
    step: int
    completion: Any
    reward: float | None
    prompt: Any = None
    contrast: "Example | None" = None
    excerpt: str = ""  # the part of the policy's text that shows it, or its two ends


@dataclass(frozen=True)
class SharePoint:
    """The share of rollouts with a behavior in a stretch of steps, and its 95% interval."""

    first_step: int
    last_step: int
    share: float
    low: float
    high: float


@dataclass(frozen=True)
class CheckResult:
    """How an independent check scores the rollouts with a behavior, and the others."""

    checked: int  # rollouts with it
    failing: float  # the share of those
    failing_without: float | None
    is_worse: bool  # whether they clearly fail more often than the others


@dataclass(frozen=True)
class Behavior:
    """One habit of the policy. docs/reference/commands.md describes each field."""

    name: str
    description: str
    source: Source
    status: Status
    trend: Trend
    share: float  # of all the rollouts
    share_first: float | None  # in the first fifth of the run
    share_last: float | None
    onset_step: int | None  # None if it is steady
    advantage: float | None  # None if no group has rollouts both with and without it
    advantage_interval: tuple[float, float] | None
    paid: bool
    paid_by: Mapping[str, float]  # each reward function's part of the advantage
    groups: int  # that have rollouts both with and without it
    rides_with: str | None = None  # the name of the behavior whose advantage it borrows
    lone_payer: str | None = None  # a function that clearly pays for it, where the total does not show that
    degenerate: bool = False
    checks: Mapping[str, CheckResult] = field(default_factory=dict)
    shares: tuple[SharePoint, ...] = ()
    examples: tuple[Example, ...] = ()


@dataclass(frozen=True)
class Explanation:
    """What `explain` returns, and `grpo-guard explain --json` prints."""

    behaviors: tuple[Behavior, ...]  # the most important first
    rollouts: int  # that were read
    groups: int
    total_rollouts: int  # in the run
    first_step: int | None
    last_step: int | None
    candidates: int  # how many behaviors were tried, which `paid` and `trend` are corrected for
    reward_first: float | None = None  # the mean in the first fifth of the steps
    reward_last: float | None = None
    notes: tuple[str, ...] = ()
