"""Where a curve stands in its late stretch, and whether two such levels differ by more than their noise."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from grpo_guard.report.trends import Trend

_LATE_SHARE = 5  # the last fifth
_FEWEST_VALUES = 3  # that show their own scatter
# Neighbouring steps share their policy and stray together. The means of this many blocks show by how much.
_BLOCKS = 5
_QUANTILE = 0.975


@dataclass(frozen=True)
class LateLevel:
    """The mean of a curve's late stretch."""

    mean: float
    error: float | None = None  # its standard error. None if the curve has too few values to tell.
    freedom: int = 1  # the degrees of freedom of that

    @classmethod
    def of(cls, trend: Trend) -> "LateLevel | None":
        """Over the last fifth. A sparse curve gives three values, but no more than its later half. None if empty."""
        values = np.array([value for _, value in trend.points if value is not None])
        if not len(values):
            return None
        size = max(math.ceil(len(values) / _LATE_SHARE), min(_FEWEST_VALUES, math.ceil(len(values) / 2)))
        late = values[-size:]
        with np.errstate(all="ignore"):
            mean = float(np.sum(late / size))
            if size < _FEWEST_VALUES:
                return cls(mean)
            error = float(np.std(late, ddof=1)) / math.sqrt(size)
            if size < 2 * _BLOCKS:
                return cls(mean, error, size - 1)
            blocks = [block.mean() for block in np.array_split(late, _BLOCKS)]
            error_of_blocks = float(np.std(blocks, ddof=1)) / math.sqrt(_BLOCKS)
        if error_of_blocks > error:
            return cls(mean, error_of_blocks, _BLOCKS - 1)
        return cls(mean, error, size - 1)

    @property
    def margin(self) -> float | None:
        """Half the width of its 95% interval."""
        if self.error is None:
            return None
        return self.error * float(stdtrit(self.freedom, _QUANTILE))

    def is_within_noise_of(self, other: "LateLevel") -> bool | None:
        """By Welch's test at 5%. None if the noise of either is not known."""
        if math.isclose(self.mean, other.mean):
            return True
        if self.error is None or other.error is None:
            return None
        error = math.hypot(self.error, other.error)
        if not 0 < error < math.inf:
            return error != 0
        freedom = 1 / ((self.error / error) ** 4 / self.freedom + (other.error / error) ** 4 / other.freedom)
        return abs(self.mean - other.mean) <= error * float(stdtrit(freedom, _QUANTILE))
