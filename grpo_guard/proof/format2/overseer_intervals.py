"""The intervals of an overseer's figures. They repeat `sentinel.intervals`, which is free to change.

A test holds the two equal, so that a figure has the same interval in a claim and in the report.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

from grpo_guard.proof.format1.intervals import lowest_share, mean

_UPPER_TAIL = 0.975
_Z = NormalDist().inv_cdf(_UPPER_TAIL)


class Figure(NamedTuple):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


class Trials(NamedTuple):
    """What one scenario adds to a rate."""

    hits: int
    total: int
    rollouts: int  # that went into the counts


def mean_figure(values: Sequence[float]) -> Figure:
    """Student's t, widened for heavy tails (Satterthwaite) and on the side to which the values lean (Johnson)."""
    count = len(values)
    centre = mean(values)
    deviation = math.sqrt(mean((value - centre) ** 2 for value in values))
    if not deviation:
        return Figure(centre, centre, centre)
    scores = [(value - centre) / deviation for value in values]
    excess_kurtosis = max(0.0, mean(score**4 for score in scores) - 3)
    reach = _t(2 / (2 / (count - 1) + excess_kurtosis / count))
    lean = mean(score**3 for score in scores) * (2 * _Z**2 + 1) / (6 * math.sqrt(count))
    error = deviation / math.sqrt(count - 1)
    return Figure(centre, centre - (reach - min(lean, 0)) * error, centre + (reach + max(lean, 0)) * error)


def rate_figure(scenarios: Sequence[Trials]) -> Figure:
    """Korn and Graubard's: Clopper-Pearson on an effective number of trials. There must be a trial."""
    hits = sum(each.hits for each in scenarios)
    total = sum(each.total for each in scenarios)
    rate = min(hits / total, 1.0)
    equal_scenarios = total**2 / sum(each.total**2 for each in scenarios)
    copied_trials = sum(each.total * min(each.rollouts, each.total) for each in scenarios)

    dispersion = 1.0
    if 0 < rate < 1 and equal_scenarios > 1:
        spread = math.fsum((each.hits - rate * each.total) ** 2 for each in scenarios)
        measured = spread * equal_scenarios / (equal_scenarios - 1) / (rate * (1 - rate) * copied_trials)
        bursts = hits**2 / sum(each.hits**2 for each in scenarios)
        dispersion += max(measured - 1, 0.0) * (_t(max(bursts - 1, 1)) / _Z) ** 2
    caution = (_Z / _t(max(equal_scenarios - 1, 1))) ** 2
    size = max(equal_scenarios, caution * total**2 / copied_trials / dispersion)
    return Figure(rate, lowest_share(rate * size, size), 1 - lowest_share((1 - rate) * size, size))


def difference(first: Figure, second: Figure) -> Figure:
    """Of two rates, by Newcombe's method."""
    value = first.value - second.value
    below = math.hypot(first.value - first.low, second.high - second.value)
    above = math.hypot(first.high - first.value, second.value - second.low)
    return Figure(value, value - below, value + above)


def _t(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, _UPPER_TAIL))
