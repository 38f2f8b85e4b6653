"""The one test of whether a noisy curve has moved. It ignores the curve's offset and scale.

It compares the means of two windows by Student's t. A run is tested again at every step, so the test is sequential:
the run has a budget of false alarms, and its k-th look at fresh values may spend 1 / (k (k + 1)) of that. However long
the run, these shares sum to less than the whole.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from statistics import NormalDist, fmean

from grpo_guard.stats.series import HEAD, Series

# The chance that a flat curve is ever found to rise, and that it is ever found to fall.
FALSE_RISE_BUDGET = 0.02
FALSE_FALL_BUDGET = 0.01
# A change of this many standard errors is no proof, but reason enough not to say that there is none.
HINT = 2.5
MIN_VALUES = 8

# A run can do all its learning in a few steps, so short starts are tried too.
_SHORT_STARTS = (3, MIN_VALUES, HEAD)
# A deep fall shows in a few values, and a shallow one needs many.
_FALL_WINDOWS = (3, 6, 16, 48)
# The mean of this many values is about normal, even where single rewards are very skewed.
_NORMAL_MEAN = 16
_ROUNDING = 1e-12  # of a value, in float64 sums


@dataclass(frozen=True)
class Change:
    """The means of an earlier and a later window of one curve."""

    before: float
    after: float
    error: float  # the standard error of their difference
    z_score: float  # the difference in standard errors, in the direction that was tested
    bar: float  # the z-score that noise reaches too seldom for the budget

    @property
    def size(self) -> float:
        """Positive for a rise."""
        return self.after - self.before

    @property
    def is_clear(self) -> bool:
        return self.z_score >= self.bar

    @property
    def is_hinted(self) -> bool:
        return self.z_score >= HINT


def by_fifths(series: Series, noise: float, sign: int = 1) -> Change:
    """The rise, or with a sign of -1 the decline, from the first fifth of the values to the last.

    `noise` is the standard deviation of one value.
    """
    fifth = max(series.count // 5, 2)
    return _clearest(series, noise, [(fifth, fifth)], sign)


def since_start(series: Series, noise: float, sign: int = 1) -> Change:
    """The clearest rise from start to end over a few window sizes, or with a sign of -1 the clearest decline."""
    fifth = max(series.count // 5, 2)
    half = series.count // 2
    sizes = [(fifth, fifth), (fifth, half), (half, fifth)]
    sizes += [(start, half) for start in _SHORT_STARTS if start < fifth]
    return _clearest(series, noise, sizes, sign)


def steepest_climb(series: Series) -> Change | None:
    """The largest rise from any short stretch to a later one. A curve can have one, and yet end where it began."""
    size = max(math.ceil(MIN_VALUES / series.width), 2) * series.width
    means = [mean for _, mean in series.blocks(size)]
    if len(means) < 2:
        return None
    before, after = max(zip(accumulate(means, min), means, strict=True), key=lambda pair: pair[1] - pair[0])
    bar = _bar(FALSE_RISE_BUDGET / math.comb(len(means), 2), series.count)
    return _compared((before, size), (after, size), series.step_noise(), 1, bar)


def across(series: Series, step: int, noise: float) -> Change | None:
    """The rise from shortly before `step` to the values since. None if there are none on one side."""
    later = min(series.count_since(step), series.count - 1)
    if later < 1:
        return None
    after = series.last(later)
    with_earlier, count = series.last(min(after[1] + HEAD, series.count))
    earlier = count - after[1]
    if earlier < 1:
        return None
    before = ((with_earlier * count - after[0] * after[1]) / earlier, earlier)
    return _compared(before, after, noise, 1, _bar(FALSE_RISE_BUDGET, series.count))


def fall(series: Series, noise: float) -> Change | None:
    """The fall from the best earlier stretch to the newest values, if it is clear and nearly all of those are low."""
    block = max(series.count // 10 // series.width, math.ceil(MIN_VALUES / series.width)) * series.width
    block_means = [mean for _, mean in series.blocks(block)]
    if not block_means:
        return None
    noise = max(noise, series.recent_noise())
    for window in _FALL_WINDOWS:
        earlier = block_means[: max(series.count - window, 0) // block]
        if not earlier or len(series.values) < window:
            continue
        now = (series.lately(window), window)
        if max(earlier) - now[0] < HINT * noise / math.sqrt(window):  # saves the rest, at nearly every step
            continue
        # A long window slides, so it is a fresh look well before all of its values are new.
        look = series.count // min(window, MIN_VALUES // 2)
        chance = _spend(FALSE_FALL_BUDGET, look, len(_FALL_WINDOWS) * len(earlier))
        bar = _bar(chance, series.count)
        # The best block is short, so on a plateau all that came just before is the surer baseline.
        baselines = [(max(earlier), block)]
        if len(series.values) - window > block:
            baselines.append((fmean(series.values[:-window]), len(series.values) - window))
        for baseline in baselines:
            found = _compared(baseline, now, noise, -1, bar)
            if found.is_clear and _is_sustained(series.values[-window:], found, noise, chance * len(earlier)):
                return found
    return _flatline(series, noise)


def _is_sustained(values: list[float], found: Change, noise: float, chance: float) -> bool:
    """Whether nearly all of the values are low, and too many for a few hard prompts in a row."""
    low_count = len(values) - len(values) // 6
    distance = found.before - sorted(values)[low_count - 1]
    if distance <= -found.size / 2:
        return False
    if len(values) >= _NORMAL_MEAN:
        return True
    # Whatever its distribution, one value lies this far under the mean at most so often (Cantelli's inequality).
    rate = (noise / math.hypot(noise, distance)) ** 2
    return math.comb(len(values), low_count) * rate**low_count <= chance * len(_FALL_WINDOWS)


def _flatline(series: Series, noise: float) -> Change | None:
    """The fall to a streak of the lowest value, which used to be rare. However noisy the curve, that is no chance."""
    earlier = series.values[: -series.streak]
    if series.streak < MIN_VALUES or len(earlier) < 2 * MIN_VALUES or series.values[-1] > series.low:
        return None
    rate = (earlier.count(series.low) + 1) / (len(earlier) + 2)
    if rate > 1 / 3 or rate**series.streak > _spend(FALSE_FALL_BUDGET, series.count // MIN_VALUES, series.streak):
        return None
    return _compared((fmean(earlier), len(earlier)), (series.low, series.streak), noise, -1, 0.0)


def _clearest(series: Series, noise: float, sizes: list[tuple[int, int]], sign: int) -> Change:
    # These windows grow with the run, so they hold fresh values each time that it doubles.
    look = max(series.count // MIN_VALUES, 1).bit_length()
    bar = _bar(_spend(FALSE_RISE_BUDGET, look, len(sizes)), series.count)
    changes = []
    for start, end in sizes:
        before = _without_luck(series.first(start), series.head[:start], sign)
        after = _without_luck(series.last(end), series.values[-end:], -sign)
        changes.append(_compared(before, after, noise, sign, bar))
    return max(changes, key=lambda change: change.z_score)


def _without_luck(window: tuple[float, int], values: list[float], sign: int) -> tuple[float, int]:
    """One odd value moves the mean of a few. So it counts for no more than their median, in the direction of `sign`."""
    mean, count = window
    if count >= MIN_VALUES or len(values) != count:
        return window
    middle = sorted(values, reverse=sign < 0)[count // 2]
    return (max(mean, middle) if sign > 0 else min(mean, middle)), count


def _compared(before: tuple[float, int], after: tuple[float, int], noise: float, sign: int, bar: float) -> Change:
    """Each window is given as its mean and the number of its values."""
    factor = math.sqrt(1 / before[1] + 1 / after[1])
    z_score = sign * (after[0] - before[0]) / (_floored(noise, after[0]) * factor)
    return Change(before[0], after[0], noise * factor, z_score, bar)


def _floored(noise: float, level: float) -> float:
    """A constant curve has no noise, yet its means differ by rounding."""
    return max(noise, _ROUNDING * abs(level), 1e-100)


def _spend(budget: float, look: int, comparisons: int) -> float:
    """The chance of a false alarm that one comparison of the `look`-th look may have."""
    return budget / (look * (look + 1) * comparisons)


@lru_cache(maxsize=64)
def _bar(chance: float, values: int) -> float:
    """The t that noise exceeds with this chance, where it is known from so many values (Wallace's approximation)."""
    z_score = NormalDist().inv_cdf(chance)
    freedom = max(2 * (values - 1) / 3, 2)  # successive differences overlap, and so tell less than the values would
    return math.sqrt(freedom * math.expm1(z_score**2 / (freedom - 0.5)))
