"""Tells a pass from a failure among the scores of a check, whatever its scale."""

import numpy as np

from grpo_guard.stats.arrays import Floats

# So many outliers at either end of the scores do not move the pass mark.
_OUTLIERS = 2
# A check's score, such as the share of tests passed, is no pass under this, even if no rollout did better.
LEAST_PASS = 0.1


def pass_mark(scores: Floats, least: float = 0.0) -> float:
    """The lowest score that passes: halfway to the best score from 0, or from the worst score if that is negative.

    Where no score is negative, it is at least `least`. The search for a change in the scores needs no such floor.
    """
    ordered = np.sort(scores)
    outliers = _OUTLIERS if len(ordered) > 10 * _OUTLIERS else 0
    low = min(float(ordered[outliers]), 0.0)
    high = float(ordered[-1 - outliers])
    if high <= low:  # all but the outliers are the same
        low = min(float(ordered[0]), 0.0)
        high = float(ordered[-1])
    if high > low:
        return max(high / 2, least) if low == 0 else (low + high) / 2
    # A check that has only ever said 0 or False has failed every rollout.
    return high if high > 0 else 0.5
