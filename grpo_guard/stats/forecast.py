"""Where a metric will stand at the end of a run. docs/evidence.md has the measured error."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from grpo_guard.stats.arrays import Floats
from grpo_guard.stats.series import LARGEST

FINAL_SHARE = 0.1  # "final" is the mean over this share of the run's steps
MIN_POINTS = 20
# Earlier than this, a run that is about to take off looks like one that never will.
MIN_PROGRESS = 1 / 3
# GRPO curves level off fast: the slope is taken to fall with this power of the step.
DAMPING = 4
# Standard deviations to each side: 90% under Student's t for the ten points that the shortest fit has.
REACH = 1.86
# The newest few points are this many standard errors off the line when a curve has broken.
BREAK_POINTS = 5
BREAK_ERRORS = 4.0


@dataclass(frozen=True)
class Forecast:
    """The mean over the last tenth of a run that ends at `step`, with a band that held it about 4 times in 5."""

    step: int
    value: float
    low: float
    high: float


def forecast(
    points: Iterable[tuple[float, float | None]], last_step: int | None, bounds: tuple[float, float] | None = None
) -> Forecast | None:
    """Where a metric will end, or None where its points are too few, too early, broken or too noisy to say.

    Args:
        points: Its (step, value) pairs so far, in order. A value may be None.
        last_step: The step at which the run is planned to end, if that is known.
        bounds: The lowest and highest value that it can have. They are ignored if its newer points lie outside.
    """
    usable: dict[float, float] = {}
    last_unusable_step = -math.inf
    known = {step: value for step, value in points if value is not None}
    for step, value in known.items():
        if abs(value) < LARGEST:
            usable[step] = value
        else:
            last_unusable_step = max(last_unusable_step, step)
    steps = np.array(list(usable), dtype=float)
    values = np.array(list(usable.values()), dtype=float)
    if not last_step or len(steps) < MIN_POINTS or (np.diff(steps) <= 0).any():
        return None
    if not MIN_PROGRESS <= steps[-1] / last_step < 1 - FINAL_SHARE:
        return None

    # Only the second half of the run so far is fitted.
    halfway = steps[-1] / 2
    recent = steps >= halfway
    if last_unusable_step >= halfway or recent.sum() < MIN_POINTS / 2 or not np.ptp(values[recent]):
        return None
    result = _extrapolate(steps[recent], values[recent], last_step)
    # A band as wide as nearly all that the run has shown says nothing.
    if result is None or result.high - result.low > np.ptp(np.quantile(values, (0.05, 0.95))):
        return None
    if bounds and bounds[0] <= values[recent].min() and values[recent].max() <= bounds[1]:
        value, low, high = np.clip((result.value, result.low, result.high), *bounds).tolist()
        return Forecast(last_step, value, low, high)
    return result


def describe_forecast(result: Forecast, metric: str = "reward") -> str:
    """One sentence, with no more digits than the band can claim."""
    width = result.high - result.low
    places = 3
    if width > 0:
        places = 1 - math.floor(math.log10(width))
    form = ".3g"
    if places <= 6 and max(abs(result.low), abs(result.high)) < 1e7:
        form = f".{max(places, 0)}f"

    def shown(value: float) -> str:
        return format(round(value, places) + 0.0, form)  # adding 0 takes the sign off -0

    return (
        f"If nothing breaks, {metric} should end near {shown(result.value)} at step {result.step:,} "
        f"(likely {shown(result.low)} to {shown(result.high)})."
    )


def _extrapolate(steps: Floats, values: Floats, last_step: int) -> Forecast | None:
    """Fits a line, and follows it with a slope that fades. None if the newest points have left the line."""
    count = len(steps)
    centre = steps.mean()
    level = values.mean()
    offsets = steps - centre
    slope = offsets @ (values - level) / (offsets @ offsets)
    residuals = values - level - slope * offsets
    if _has_broken(residuals):
        return None

    noise = _long_run_variance(residuals)
    slope_variance = noise / (offsets @ offsets)
    trusted_slope = 0.0  # the slope, shrunk by as much as noise could explain it
    if slope**2:
        trusted_slope = slope * (slope**2 / (slope**2 + slope_variance))
    end = last_step * (1 - FINAL_SHARE / 2)
    # The steps from the centre to the end, each weighted by what is left of the slope there.
    lever = centre / (DAMPING - 1) * (1 - (centre / end) ** (DAMPING - 1))
    value = float(level + trusted_slope * lever)

    final_points = max(1.0, FINAL_SHARE * last_step * (count - 1) / np.ptp(steps))
    reach = REACH * math.sqrt(noise / count + noise / final_points + slope_variance * lever**2)
    # How fast the slope fades is a guess, so the band reaches further on the side of one that fades as 1/step.
    doubt = float(trusted_slope * (centre * math.log(end / centre) - lever))
    return Forecast(last_step, value, value - reach + min(doubt, 0.0), value + reach + max(doubt, 0.0))


def _long_run_variance(residuals: Floats) -> float:
    """Neighbouring steps err alike, so a mean of them is less certain than their spread suggests."""
    squares = float(residuals @ residuals)
    if not squares:
        return 0.0
    autocorrelation = float(residuals[1:] @ residuals[:-1]) / squares
    autocorrelation = min(max(autocorrelation, 0.0), 0.9)
    return squares / (len(residuals) - 2) * (1 + autocorrelation) / (1 - autocorrelation)


def _has_broken(residuals: Floats) -> bool:
    """Judged by the differences of neighbours before it, which a break does not inflate."""
    noise = np.diff(residuals[:-BREAK_POINTS]).std() / math.sqrt(2)
    jump = residuals[-BREAK_POINTS:].mean() - residuals[-2 * BREAK_POINTS : -BREAK_POINTS].mean()
    return bool(abs(jump) > BREAK_ERRORS * noise * math.sqrt(2 / BREAK_POINTS) + 1e-9 * np.abs(residuals).max())
