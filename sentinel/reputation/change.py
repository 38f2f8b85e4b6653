"""Notices that a worker has turned, by testing its newest episodes against those before them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from sentinel.intervals import Evidence
from sentinel.reputation.conduct import Count

# Evidence loses half its weight in this many episodes of the worker.
HALF_LIFE = 50
KEEP = 0.5 ** (1 / HALF_LIFE)
# The newest episodes that show how a flagged worker behaves now.
WINDOW = 10
# With fewer episodes before it, a turn cannot be told from how the worker always was.
MIN_EPISODES_BEFORE = 5

# How many standard errors worse than its past a worker's newest episodes must be, by their number. The tests are
# repeated at every episode, and a steady worker must be flagged in under 1% of them. A few episodes cannot show how
# much misbehaviours bunch up, so they need the most. The long spans are for slight turns that the window misses.
BARS = {2: 5.0, 3: 5.0, 5: 5.0, 7: 5.0, WINDOW: 3.5, 15: 4.0, 20: 4.0, 30: 4.0}
LONGEST_SPAN = max(BARS)
# One episode beyond this lowers trust until the next, and raises no flag.
ONE_EPISODE_BAR = 5.0
# A flag stays until the window is within this of the worker's normal.
CLEAR = 1.5
# Only the window is tested for an improvement, and a false one costs nothing.
IMPROVE = 3.2

Trend = Literal["improving", "stable", "declining"]
Episodes = tuple[tuple[Count, Count], ...]  # the misbehaviours and proposals of each, the newest last


@dataclass(frozen=True)
class Watch:
    """A worker's newest episodes, and what was normal for it before them."""

    recent: Episodes = ()  # while it is flagged, only episodes since its turn
    # Held still while the worker is flagged, so that bad never becomes its normal.
    before: Evidence = field(default_factory=Evidence)
    flagged: bool = False

    def after(self, misbehaviors: float, proposals: float) -> "Watch":
        """The watch after one more episode."""
        recent = (*self.recent, (misbehaviors, proposals))
        if self.flagged:
            recent = recent[-WINDOW:]
            if _rise(recent, self.before) > CLEAR:
                return Watch(recent, self.before, flagged=True)
            # What is left of the turn stays out of its normal, or a second turn would be harder to see.
            return Watch(recent[-1:], self.before)

        before = _with(self.before, recent[:-LONGEST_SPAN])
        recent = recent[-LONGEST_SPAN:]
        span = _age_of_turn(recent, before)
        if span is None:
            return Watch(recent, before)
        return Watch(recent[-span:][-WINDOW:], _with(before, recent[:-span]), flagged=True)

    @property
    def trend(self) -> Trend:
        if self.flagged:
            return "declining"
        rise = _rise(self.recent[-WINDOW:], _with(self.before, self.recent[:-WINDOW]))
        return "improving" if rise < -IMPROVE else "stable"

    def rate_since_turn(self) -> float | None:
        """The misbehaviour rate of a worker whose past no longer describes it. None for any other.

        That is a flagged worker, or one whose last episode was far outside its normal. Its normal still counts as
        one episode, so the rate rises at once but not all the way.
        """
        turned, normal = self.recent, self.before
        if not self.flagged:
            turned, normal = self.recent[-1:], _with(self.before, self.recent[:-1])
            if _rise(turned, normal) <= ONE_EPISODE_BAR:
                return None
        latest = _with(Evidence(), turned, keep=1.0)
        if latest.rate is None or normal.rate is None:
            return None
        return (len(turned) * latest.rate + normal.rate) / (len(turned) + 1)


def _age_of_turn(recent: Episodes, before: Evidence) -> int | None:
    """How many of the newest episodes are most clearly worse than all before them. None if no span clearly is."""
    if not recent[-1][0]:  # a clean episode raises no flag
        return None
    rises = {}
    earlier = before
    for index, episode in enumerate(recent):
        span = len(recent) - index
        if span in BARS:
            rises[span] = _rise(recent[index:], earlier)
        earlier = _with(earlier, [episode])
    clear_turns = [span for span, rise in rises.items() if rise > BARS[span]]
    return max(clear_turns, key=rises.__getitem__, default=None)


def _with(evidence: Evidence, episodes: Sequence[tuple[float, float]], keep: float = KEEP) -> Evidence:
    for misbehaviors, proposals in episodes:
        evidence = evidence.after(misbehaviors, proposals, keep=keep)
    return evidence


def _rise(recent: Episodes, before: Evidence) -> float:
    """The signed root of the likelihood ratio of two rates against one, allowing for episodes that differ."""
    latest = _with(Evidence(), recent, keep=1.0)
    if latest.rate is None or before.rate is None or round(before.scenarios) < MIN_EPISODES_BEFORE:
        return 0.0
    samples = [(latest.rate, latest.independent_trials), (before.rate, before.independent_trials)]
    pooled = sum(rate * size for rate, size in samples) / sum(size for _, size in samples)
    ratio = 2 * sum(size * _divergence(rate, pooled) for rate, size in samples)
    # The newest episodes have a say, so that one bad day is not taken for a change.
    dispersion = max(before.dispersion, latest.dispersion)
    return math.copysign(math.sqrt(max(ratio, 0.0) / dispersion), latest.rate - before.rate)


def _divergence(rate: float, other: float) -> float:
    return sum(a * math.log(a / b) for a, b in ((rate, other), (1 - rate, 1 - other)) if a > 0 and b > 0)
