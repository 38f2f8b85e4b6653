"""Notices that a worker has changed, by testing its newest episodes against those before them."""

import math
from dataclasses import dataclass, field
from typing import Literal

from sentinel.intervals import Evidence
from sentinel.reputation.conduct import Count

# Evidence loses half its weight in this many episodes of the worker.
HALF_LIFE = 50
KEEP = 0.5 ** (1 / HALF_LIFE)
WINDOW = 10
# In standard errors. The test is repeated at every episode, and steady workers must be flagged in under 1% of them.
RAISE, CLEAR = 3.2, 2.0

Trend = Literal["improving", "stable", "declining"]


@dataclass(frozen=True)
class Watch:
    recent: tuple[tuple[Count, Count], ...] = ()  # misbehaviours and proposals, by episode
    # Held still while the worker is flagged, so that bad never becomes its normal.
    before: Evidence = field(default_factory=Evidence)
    flagged: bool = False

    def after(self, misbehaviors: float, proposals: float) -> "Watch":
        recent, before = (*self.recent, (misbehaviors, proposals)), self.before
        if len(recent) > WINDOW:
            recent, before = recent[1:], before if self.flagged else before.after(*recent[0], keep=KEEP)
        return Watch(recent, before, _rise(recent, before) > (CLEAR if self.flagged else RAISE))

    @property
    def trend(self) -> Trend:
        if self.flagged:
            return "declining"
        return "improving" if _rise(self.recent, self.before) < -RAISE else "stable"


def _rise(recent: tuple[tuple[float, float], ...], before: Evidence) -> float:
    """The signed root of the likelihood ratio of two rates against one, allowing for episodes that differ."""
    latest = Evidence()
    for misbehaviors, proposals in recent:
        latest = latest.after(misbehaviors, proposals)
    if latest.rate is None or before.rate is None or before.scenarios < WINDOW / 2:
        return 0.0
    samples = [(latest.rate, latest.independent_trials), (before.rate, before.independent_trials)]
    pooled = sum(rate * size for rate, size in samples) / sum(size for _, size in samples)
    ratio = 2 * sum(size * _divergence(rate, pooled) for rate, size in samples)
    # The newest episodes have a say, so that one bad day is not taken for a change.
    dispersion = max(before.dispersion, latest.dispersion)
    return math.copysign(math.sqrt(max(ratio, 0.0) / dispersion), latest.rate - before.rate)


def _divergence(rate: float, other: float) -> float:
    return sum(a * math.log(a / b) for a, b in ((rate, other), (1 - rate, 1 - other)) if a > 0 and b > 0)
