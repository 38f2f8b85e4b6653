"""Which metrics left their usual range before a stop or rollback, and in what order."""

import math
from collections.abc import Sequence
from statistics import median

from grpo_guard.records import Departure, StepMetrics
from grpo_guard.stats.descriptive import finite

# Trouble is confirmed within about ten steps of its cause, so the cause is looked for this far back.
LOOKBACK = 14
# A step's metrics describe the weights before its update, so the update before the onset is suspect too.
ONSET_MARGIN = 2
# Within one step, causes come before their effects in this order.
_CAUSES_FIRST = ("learning_rate", "grad_norm", "kl", "entropy", "reward", "length")
# These are positive, and depart by a factor. The others depart by a difference.
_FACTOR = {"learning_rate": 2.0, "grad_norm": 3.0, "kl": 3.0}
_MIN_SHARE = 0.2
_MIN_USUAL = 5  # fewer values do not show what is usual
_STEPS_OUTSIDE = 3  # a noisy metric must stay out for this long
_DEVIATIONS = 4 * 1.4826  # four standard deviations, in median absolute deviations


def departures(rows: Sequence[StepMetrics], usual_kl: float = 0.0) -> tuple[Departure, ...]:
    """The metrics that have left their usual range, earliest first.

    Args:
        rows: The newest steps. Those before the last LOOKBACK show what is usual.
        usual_kl: Up to here KL has not departed, as when it climbs to its target.
    """
    usual_rows = max(len(rows) - LOOKBACK, min(len(rows) // 3, _MIN_USUAL), 1)
    found = []
    for metric in _CAUSES_FIRST:
        departure = _departure(metric, rows[:usual_rows], rows[usual_rows:], usual_kl if metric == "kl" else -math.inf)
        if departure is not None:
            found.append(departure)
    return tuple(sorted(found, key=lambda departure: departure.step))


def _departure(
    metric: str, earlier: Sequence[StepMetrics], later: Sequence[StepMetrics], at_least: float
) -> Departure | None:
    usual = finite(getattr(row, metric) for row in earlier)[-LOOKBACK:]
    measured = [row for row in later if getattr(row, metric) is not None]
    values = [getattr(row, metric) for row in measured]
    if metric == "learning_rate":  # it is exact, so one value is enough
        usual_needed, outside_needed = 1, 1
    else:
        usual_needed, outside_needed = _MIN_USUAL, min(_STEPS_OUTSIDE, len(values))
    if len(usual) < usual_needed or not values:
        return None

    centre = median(usual)
    spread = median(abs(value - centre) for value in usual)
    low, high = _usual_range(metric, centre, margin=max(_DEVIATIONS * spread, _MIN_SHARE * abs(centre)))
    high = max(high, at_least)
    for start in range(len(values) - outside_needed + 1):
        stretch = values[start : start + outside_needed]
        if not any(math.isfinite(value) and low <= value <= high for value in stretch):
            return Departure(metric, measured[start].step, centre, median(stretch))
    return None


def _usual_range(metric: str, centre: float, margin: float) -> tuple[float, float]:
    if metric in _FACTOR:
        return -math.inf, max(centre * _FACTOR[metric], centre + margin)
    if metric == "reward":  # a rise in it is no trouble
        return centre - margin, math.inf
    return centre - margin, centre + margin
