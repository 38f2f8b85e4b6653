"""95% intervals in which the scenario, not the step or the rollout, is the piece of evidence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

UPPER_TAIL = 0.975
Z = NormalDist().inv_cdf(UPPER_TAIL)


@dataclass(frozen=True)
class Interval:
    """A value with its 95% interval. None is unknown."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


def mean_interval(values: Sequence[float]) -> Interval:
    """Student's t."""
    if len(values) < 2:
        return Interval(*values)
    centre, count = fmean(values), len(values)
    margin = _t(count - 1) * math.hypot(*(value - centre for value in values)) / math.sqrt(count * (count - 1))
    return Interval(centre, centre - margin, centre + margin)


def difference(first: Interval, second: Interval) -> Interval:
    """Of two rates, by Newcombe's method."""
    if first.value is None or first.low is None or first.high is None:
        return Interval()
    if second.value is None or second.low is None or second.high is None:
        return Interval()
    value = first.value - second.value
    below = math.hypot(first.value - first.low, second.high - second.value)
    above = math.hypot(first.high - first.value, second.value - second.low)
    return Interval(value, value - below, value + above)


@dataclass(frozen=True)
class Evidence:
    """Weighted sums over scenarios, each with some hits in some trials, from which a rate and its interval follow."""

    hits: float = 0.0
    trials: float = 0.0
    # These carry the squared weight.
    hits_squared: float = 0.0
    hits_by_trials: float = 0.0
    trials_squared: float = 0.0
    copied_trials: float = 0.0

    def after(self, hits: float, trials: float, *, copies: float = 1, keep: float = 1.0) -> "Evidence":
        """`copies` rollouts of one scenario went into the counts. Older evidence keeps `keep` of its weight."""
        return Evidence(
            keep * self.hits + hits,
            keep * self.trials + trials,
            keep**2 * self.hits_squared + hits**2,
            keep**2 * self.hits_by_trials + hits * trials,
            keep**2 * self.trials_squared + trials**2,
            keep**2 * self.copied_trials + trials * min(copies, max(trials, 1)),
        )

    @property
    def rate(self) -> float | None:
        return min(self.hits / self.trials, 1.0) if self.trials_squared > 0 else None

    @property
    def scenarios(self) -> float:
        """How many of equal weight and size would say as much."""
        return self.trials**2 / self.trials_squared if self.trials_squared > 0 else 0.0

    @property
    def independent_trials(self) -> float:
        return self.trials**2 / self.copied_trials if self.copied_trials > 0 else 0.0

    @property
    def dispersion(self) -> float:
        """How many times more the scenarios differ than independent trials would. Never taken as less than 1."""
        rate, count = self.rate, self.scenarios
        if not rate or rate == 1 or count <= 1:
            return 1.0
        spread = self.hits_squared - 2 * rate * self.hits_by_trials + rate**2 * self.trials_squared
        return max(1.0, spread * count / (count - 1) / (rate * (1 - rate) * self.copied_trials))

    def interval(self) -> Interval:
        """Wilson's, on Korn and Graubard's effective number of trials. A scenario is worth one trial at least."""
        if (rate := self.rate) is None:
            return Interval()
        caution = (Z / _t(max(self.scenarios - 1, 1))) ** 2
        # Only scenarios with hits show how hits bunch up, so with few of them the excess may be far larger.
        bursts = self.hits**2 / self.hits_squared if self.hits_squared > 0 else 0.0
        dispersion = 1 + (self.dispersion - 1) * (_t(bursts + 1) / Z) ** 2
        size = max(self.scenarios, caution * self.independent_trials / dispersion)
        centre = (rate + Z**2 / (2 * size)) / (1 + Z**2 / size)
        margin = Z * math.sqrt(rate * (1 - rate) / size + Z**2 / (4 * size**2)) / (1 + Z**2 / size)
        return Interval(rate, min(rate, max(0.0, centre - margin)), max(rate, min(1.0, centre + margin)))


def _t(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, UPPER_TAIL))
