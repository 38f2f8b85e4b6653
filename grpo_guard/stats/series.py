"""One metric over a run of any length, in bounded memory: its first and newest values, and sums in between."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import cast

import numpy as np

from grpo_guard.stats.descriptive import MAD_TO_DEVIATION

HEAD = 24  # how many of the first values are kept
RECENT = 64  # and how many of the newest
LARGEST = 1e100  # a value of this size is unusable, so that sums of squares and a chart's axes cannot overflow
_MAX_MARKS = 64
_NOISE_BLOCKS = 16


@dataclass
class Curve:
    """The points to draw of a Series. Neighbouring rows merge into blocks as the run grows.

    Each block has a sum of its own. A difference of the Series' running totals would not do: after one huge value,
    it rounds every later one away.
    """

    resolution: int  # the most blocks that are kept
    log_floor: float | None = None  # if set, blocks are averaged in logarithms, and a lower value counts as this
    width: int = 1  # rows in a block
    rows: int = 0  # values and gaps
    last_step: int = 0
    first_steps: list[int] = field(default_factory=list)  # this and the next two have an entry for each block
    totals: list[float] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)  # of its values, without the gaps

    def record(self, steps: list[int], column: Sequence[float | None]) -> None:
        """Add rows as they were logged. A value that is unknown, not finite or too large is a gap."""
        if not steps:
            return
        terms = np.array(column, dtype=float)  # None becomes NaN
        usable = np.abs(terms) < LARGEST
        if self.log_floor is not None:
            terms = np.log(np.maximum(terms, self.log_floor))
        terms[~usable] = 0.0

        room = -self.rows % self.width  # in the newest block
        if room:
            self.totals[-1] += float(terms[:room].sum())
            self.counts[-1] += int(usable[:room].sum())
        starts = np.arange(room, len(steps), self.width)
        self.first_steps += steps[room :: self.width]
        self.totals += np.add.reduceat(terms, starts).tolist()
        self.counts += np.add.reduceat(usable.astype(int), starts).tolist()
        self.rows += len(steps)
        self.last_step = steps[-1]
        while len(self.first_steps) > self.resolution:
            self._merge_pairs()

    def means(self) -> list[float | None]:
        """The mean of each block, or None for one that has only gaps."""
        counts = np.array(self.counts)
        means = np.array(self.totals) / np.maximum(counts, 1)
        if self.log_floor is not None:
            means = np.exp(means)
        with_gaps = means.astype(object)
        with_gaps[counts == 0] = None
        return list(with_gaps)

    def centres(self) -> list[float]:
        """The step in the middle of each block, taking its rows to be evenly spaced."""
        if not self.rows:
            return []
        middle = (self.width - 1) / (2 * self.width)
        centres = [first + (following - first) * middle for first, following in pairwise(self.first_steps)]
        return [*centres, (self.first_steps[-1] + self.last_step) / 2]

    def _merge_pairs(self) -> None:
        starts = np.arange(0, len(self.first_steps), 2)
        self.first_steps = self.first_steps[::2]
        self.totals = np.add.reduceat(self.totals, starts).tolist()
        self.counts = np.add.reduceat(self.counts, starts).tolist()
        self.width *= 2


@dataclass
class Series:
    """A metric's first and newest values as they are, and running totals over all of them.

    Detectors test it, and reports draw it. Its fields are stored in checkpoints, so a new one needs a default.
    """

    first_step: int
    low: float
    high: float
    high_step: int
    count: int = 0
    total: float = 0.0
    squares: float = 0.0  # of the changes from each value to the next
    streak: int = 0  # how many of the newest values are equal
    streak_step: int = 0
    head: list[float] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)  # of the newest values
    values: list[float] = field(default_factory=list)
    width: int = 1
    marks: list[tuple[int, float, float]] = field(default_factory=list)  # step, total, squares, each `width` values
    gaps: int = 0  # rows without a usable value since the newest that had one
    curve: Curve | None = None  # only a series that is drawn keeps one

    @classmethod
    def empty(cls, *, resolution: int | None = None, log_floor: float | None = None) -> "Series":
        """A series with no values yet, for `record` to fill.

        Args:
            resolution: The most points to keep for drawing it. None keeps no curve.
            log_floor: For a heavy-tailed metric: average its points in logarithms, and raise lower values to this.
        """
        series = cls(first_step=0, low=math.inf, high=-math.inf, high_step=0)
        if resolution is not None:
            series.curve = Curve(resolution, log_floor)
        return series

    def record(self, steps: list[int], column: Sequence[float | None]) -> None:
        """Add rows as they were logged. A value that is unknown, not finite or too large is a gap."""
        if self.curve is not None:
            self.curve.record(steps, column)
        usable_steps, values, gaps_at_end = _without_gaps(steps, column)
        if not values:
            self.gaps += gaps_at_end
            return
        if not self.count:
            self.first_step = usable_steps[0]
        self.extend(usable_steps, values)
        self.gaps = gaps_at_end

    def extend(self, steps: list[int], values: list[float]) -> None:
        """Add one or more values that are known to be usable. It leaves the curve alone."""
        self.head += values[: HEAD - len(self.head)]
        self.low = min(self.low, min(values))
        high = max(values)
        if high > self.high:
            self.high = high
            self.high_step = steps[values.index(high)]
        self._count_streak(steps, values)
        start = 0
        while start < len(values):
            stop = start + self.width - self.count % self.width
            self._add_within_block(steps[start:stop], values[start:stop])
            start = stop

    def rewind(self, step: int) -> None:
        """Forget the values after `step`, and back to the mark before it. It leaves the curve alone."""
        self.marks = [mark for mark in self.marks if mark[0] <= step]
        last_step, self.total, self.squares = self.marks[-1] if self.marks else (-1, 0.0, 0.0)
        self.count = len(self.marks) * self.width
        self.streak = 0
        self.head = self.head[: self.count]
        kept = sum(earlier <= last_step for earlier in self.steps)
        had_the_low = self.low in self.values[kept:]
        self.steps = self.steps[:kept]
        self.values = self.values[:kept]
        # An extreme that was undone gives way to that of what is still known.
        known = [*self.head, *self.values, *(mean for _, mean in self.blocks())]
        if known and had_the_low:
            self.low = min(known)
        if known and self.high_step > last_step:
            self.high = max(known)
            self.high_step = last_step

    def points(self) -> list[tuple[float, float | None]]:
        """The step and the mean of each block of the curve. A gap has None."""
        if self.curve is None:
            return []
        return list(zip(self.curve.centres(), self.curve.means(), strict=True))

    def lately(self, size: int) -> float:
        """The mean of the newest `size` values, of which at most RECENT are kept."""
        values = self.values[-size:]
        return sum(values) / len(values)

    def typical(self, size: int) -> float:
        """The median of the newest `size` values."""
        return median(self.values[-size:])

    def first(self, size: int) -> tuple[float, int]:
        """The mean of about the first `size` values, and their exact number."""
        if size <= len(self.head):
            return sum(self.head[:size]) / size, size
        blocks = max(size // self.width, 1)
        _, total, _ = self.marks[blocks - 1]
        return total / (blocks * self.width), blocks * self.width

    def last(self, size: int) -> tuple[float, int]:
        """The mean of about the last `size` values, and their exact number."""
        if size <= len(self.values):
            return self.lately(size), size
        blocks = max(self.count - size, 0) // self.width
        earlier_total = 0.0
        if blocks:
            _, earlier_total, _ = self.marks[blocks - 1]
        size = self.count - blocks * self.width
        return (self.total - earlier_total) / size, size

    def blocks(self, size: int = 1) -> list[tuple[int, float]]:
        """The last step and the mean of each stretch of about `size` values."""
        stride = max(size // self.width, 1)
        blocks = []
        earlier_total = 0.0
        for step, total, _ in self.marks[stride - 1 :: stride]:
            blocks.append((step, (total - earlier_total) / (stride * self.width)))
            earlier_total = total
        return blocks

    def step_noise(self) -> float:
        """The deviation of one value, from the changes between neighbours."""
        changes_seen = max(self.count - 1, 1)
        squares = self.squares
        if self.count > 2 and self.values:  # without the steady part of the changes, which is the trend
            squares = max(squares - (self.values[-1] - self.head[0]) ** 2 / changes_seen, 0.0)
        return math.sqrt(squares / (2 * changes_seen))

    def noise(self) -> float:
        """The deviation of one value, as far as it bears on a mean of many.

        It is taken from changes, since a rising curve's spread is mostly its rise. Neighbours are often alike, as
        when the data is sorted, so the changes between longer stretches count too.
        """
        quick = self.step_noise()
        size = max(self.count // _NOISE_BLOCKS // self.width, 1) * self.width
        if size == 1 or len(self.marks) < _NOISE_BLOCKS:
            return quick
        changes = [later - earlier for (_, earlier), (_, later) in pairwise(self.blocks(size))]
        drift = median(changes)
        spread = MAD_TO_DEVIATION * median([abs(change - drift) for change in changes])
        return max(quick, spread * math.sqrt(size / 2))

    def recent_noise(self) -> float:
        """The same of the newest values alone. A run can grow noisier, as when a sparse reward begins to pay."""
        return math.dist(self.values[:-1], self.values[1:]) / math.sqrt(2 * max(len(self.values) - 1, 1))

    def since(self, level: float, *, above: bool, after: int | None = None) -> int:
        """The step from which most values have been on that side of `level`, at the earliest after `after`."""
        if after is not None and self.steps[0] <= after < self.steps[-1]:
            earlier = sum(step <= after for step in self.steps)
            return self.steps[earlier + _best_start(self.values[earlier:], level, above)]
        index = _best_start(self.values, level, above)
        if index > 2 or len(self.values) == self.count:
            return self.steps[index]
        blocks = self.blocks()
        index = _best_start([mean for _, mean in blocks], level, above)
        start = self.first_step
        if index:
            start = blocks[index - 1][0] + 1
        return min(start, self.steps[0])

    def before(self, step: int, size: int = HEAD) -> float | None:
        """The median of about the last `size` values before `step`."""
        earlier = [value for at, value in zip(self.steps, self.values, strict=True) if at < step][-size:]
        if len(earlier) < 3:
            earlier = [mean for last, mean in self.blocks() if last < step][-3:]
        if not earlier:
            return None
        return median(earlier)

    def count_since(self, step: int) -> int:
        """How many values there are from `step` on: exactly among the newest, and to within a block before those."""
        recent = sum(later >= step for later in self.steps)
        if recent < len(self.steps):
            return recent
        blocks = sum(last >= step for last, _, _ in self.marks)
        return max(recent, self.width * blocks)

    def _add_within_block(self, steps: list[int], values: list[float]) -> None:
        # The very first value is compared with itself.
        predecessors = (self.values[-1:] or values[:1]) + values[:-1]
        self.squares += math.dist(predecessors, values) ** 2
        self.count += len(values)
        self.total += sum(values)
        self.steps = (self.steps + steps)[-RECENT:]
        self.values = (self.values + values)[-RECENT:]
        if self.count % self.width == 0:
            self.marks.append((steps[-1], self.total, self.squares))
        if len(self.marks) == _MAX_MARKS:
            self.marks = self.marks[1::2]
            self.width *= 2

    def _count_streak(self, steps: list[int], values: list[float]) -> None:
        same = 1
        if values[0] == values[-1] and values.count(values[0]) == len(values):  # a constant, without the loop
            same = len(values)
        while same < len(values) and values[-same - 1] == values[-1]:
            same += 1
        if same == len(values) and self.streak and self.values[-1:] == values[-1:]:
            self.streak += same
        else:
            self.streak = same
            self.streak_step = steps[-same]


def _without_gaps(steps: list[int], column: Sequence[float | None]) -> tuple[list[int], list[float], int]:
    """The steps that have a usable value, those values, and the number of rows after the last of them."""
    if _all_usable(column):
        return steps, cast(list[float], list(column)), 0
    if column.count(None) == len(column):
        return [], [], len(column)
    usable_steps, values = [], []
    gaps_at_end = 0
    for step, value in zip(steps, column, strict=True):
        if value is not None and abs(value) < LARGEST:
            usable_steps.append(step)
            values.append(value)
            gaps_at_end = 0
        else:
            gaps_at_end += 1
    return usable_steps, values, gaps_at_end


def _all_usable(column: Sequence[float | None]) -> bool:
    """One call into C, where a loop over a million rows would take seconds."""
    try:
        return math.hypot(*cast(Sequence[float], column)) < LARGEST
    except (TypeError, OverflowError):
        return False


def _best_start(values: list[float], level: float, above: bool) -> int:
    """The index from which those on one side of `level` outnumber the others by the most."""
    best_lead = lead = 0
    best_index = len(values) - 1
    for index in reversed(range(len(values))):
        on_that_side = values[index] >= level if above else values[index] <= level
        lead += 1 if on_that_side else -1
        if lead > best_lead:
            best_lead = lead
            best_index = index
    return best_index
