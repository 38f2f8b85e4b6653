"""95% intervals. Sums are exact, so only SciPy's quantiles can differ between machines, in their last digits."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# With fewer units, a t interval rests on an assumed shape and not on the data.
MIN_UNITS = 10
_TAIL = 0.025


@dataclass(frozen=True)
class Estimate:
    value: float
    margin: float
    count: int
    scale: float  # of the values behind it

    @property
    def interval(self) -> tuple[float, float]:
        return self.value - self.margin, self.value + self.margin

    @property
    def positive(self) -> bool:
        """Rewards are float32, and a gain within their rounding is none."""
        return self.value - self.margin > 1e-6 * self.scale


def mean(values: Iterable[float]) -> float:
    listed = list(values)
    return math.fsum(listed) / len(listed)


def paired_gain(pairs: Sequence[tuple[float, float]]) -> Estimate:
    """Student's interval for the mean of second minus first."""
    gains = [after - before for before, after in pairs]
    margin = _quantile(len(gains) - 1) * math.sqrt(_variance_of_mean(gains))
    return Estimate(mean(gains), margin, len(gains), mean(abs(after) for _, after in pairs))


def unpaired_gain(before: Sequence[float], after: Sequence[float]) -> Estimate:
    """Welch's standard error, with the smaller sample's degrees of freedom, which errs on the wide side."""
    error = math.sqrt(_variance_of_mean(before) + _variance_of_mean(after))
    margin = _quantile(min(len(before), len(after)) - 1) * error
    return Estimate(mean(after) - mean(before), margin, len(before) + len(after), mean(map(abs, after)))


def lowest_share(hits: float, count: float) -> float:
    """The low end of Clopper and Pearson's interval."""
    from scipy.special import betaincinv

    return float(betaincinv(hits, count - hits + 1, _TAIL)) if hits > 0 else 0.0


def _variance_of_mean(values: Sequence[float]) -> float:
    centre = mean(values)
    return math.fsum((value - centre) * (value - centre) for value in values) / (len(values) - 1) / len(values)


def _quantile(freedom: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - _TAIL))
