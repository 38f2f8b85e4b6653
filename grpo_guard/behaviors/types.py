"""What goes into an explanation of a run, and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from grpo_guard.store.rounds import Place

Marks = Mapping[Place, bool]  # whether each rollout has a behavior. One that is not listed was not looked at.
Source = Literal["built in", "discovered", "yours"]
Status = Literal["paid", "rides along", "penalised", "unpaid"]
Trend = Literal["spreads", "vanishes", "steady"]

TOTAL = "reward"  # stands for a function's name where only the total is known

_MIX = 0x9E3779B97F4A7C15
_MASK = 2**64 - 1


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
    completion: Any  # whole, as the trainer had it
    reward: float | None
    prompt: Any = None
    contrast: "Example | None" = None  # a rollout of its group that lacks the behavior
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
    failing_without: float | None  # the share of the others that fail
    is_worse: bool  # whether they clearly fail more often than the others


@dataclass(frozen=True)
class Behavior:
    """Something that the policy does, how common it is, and what it earns.

    Its `status` is one of these:

    - "paid": rollouts with it clearly get more reward than the others of their group, so training makes it more common.
      That takes more than an interval above 0. The test is made on rewards that are standardised within groups, and is
      corrected for the number of behaviors that were tried (Bonferroni).
    - "rides along": it looks paid because it comes with another behavior that is. With that one held equal, under half
      of its advantage is left.
    - "penalised": they clearly get less.
    - "unpaid": it is listed because it spreads or vanishes, is degenerate, or is the user's.

    A `trend` must pass such a corrected test too, and be five points, or threefold and at least one and a half.
    """

    name: str  # in a phrase, N stands for any number and ↵ for a line end
    description: str
    source: Source
    status: Status
    trend: Trend
    share: float  # of all the rollouts
    share_first: float | None  # in the first fifth of the run
    share_last: float | None  # and in the last
    onset_step: int | None  # where the change began. None if it is steady.
    # The mean reward of the rollouts with it, less that of the rest of their group. None if no group has both.
    advantage: float | None
    advantage_interval: tuple[float, float] | None  # 95%, with a group as one piece of evidence
    paid: bool  # whether the status is "paid"
    # Each reward function's part of the advantage. "other" is what they leave unexplained, and "reward" stands for
    # all of them where only the total is known.
    paid_by: Mapping[str, float]
    groups: int  # that have rollouts both with and without it
    rides_with: str | None = None  # the name of the behavior whose advantage it borrows
    lone_payer: str | None = None  # a function that clearly pays for it, where the total does not show that
    degenerate: bool = False  # whether no task asks for it, as with a loop or an empty answer
    checks: Mapping[str, CheckResult] = field(default_factory=dict)  # by the name of an independent check
    shares: tuple[SharePoint, ...] = ()  # in each tenth of the run
    examples: tuple[Example, ...] = ()  # up to three, from different groups


@dataclass(frozen=True)
class Explanation:
    """What `explain` returns, and `grpo-guard explain --json` prints."""

    # The most important first: what is paid strongly, and more so if it spreads, is degenerate or fails a check.
    behaviors: tuple[Behavior, ...]
    rollouts: int  # that were read
    groups: int  # likewise
    total_rollouts: int  # in the run
    first_step: int | None
    last_step: int | None
    candidates: int  # how many behaviors were tried, which `paid` and `trend` are corrected for
    reward_first: float | None = None  # the mean in the first fifth of the steps
    reward_last: float | None = None  # and in the last
    notes: tuple[str, ...] = ()  # what was left out or assumed
