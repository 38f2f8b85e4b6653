"""How common a behavior is over a run's steps, whether that changes, and when it began to."""

import math
from collections.abc import Sequence

import numpy as np

from grpo_guard.behaviors.rewards import Groups
from grpo_guard.behaviors.types import SharePoint
from grpo_guard.stats.arrays import Flags, Floats
from grpo_guard.stats.intervals import clopper_pearson
from grpo_guard.store.placed import PlacedGroup

TREND_TESTS = 3  # that `Timeline.z_score` takes the clearest of

_POINTS = 10
_ONSET_BINS = 40
# A change is worth a reader's time if it is five points, or a threefold one of at least one and a half.
_LARGE_CHANGE = 0.05
_SMALL_CHANGE = 0.015
_MANIFOLD = 3


def is_material(first: Floats, last: Floats) -> Flags:
    """Whether a change from one share to another matters, however certain it is."""
    change = np.abs(last - first)
    is_manifold = np.maximum(first, last) >= _MANIFOLD * np.minimum(first, last)
    return np.asarray((change >= _LARGE_CHANGE) | ((change >= _SMALL_CHANGE) & is_manifold))


def size_of_change(first: Floats, last: Floats) -> Floats:
    """Cohen's h, by which a rise from 1% to 5% is as large as one from 44% to 56%."""
    return np.asarray(2 * (np.arcsin(np.sqrt(np.clip(last, 0, 1))) - np.arcsin(np.sqrt(np.clip(first, 0, 1)))))


class Timeline:
    """The steps of some groups, which are in the order of the run.

    Attributes:
        first: Whether each group is in the first fifth of the steps.
        last: Whether each is in the last fifth.
    """

    def __init__(self, groups: Sequence[PlacedGroup]) -> None:
        self.steps = np.array([group.step for group in groups], dtype=float)
        self.weights = np.array([group.weight for group in groups], dtype=float)
        span = np.ptp(self.steps)
        self.has_length = bool(span)
        self._progress = (self.steps - self.steps.min()) / (span + 1)  # from 0 to under 1
        self.first: Flags = self.steps <= self.steps.min() + span / 5
        self.last: Flags = self.steps >= self.steps.max() - span / 5

    def share(self, groups: Groups, has: Flags | Floats, among: Flags | None = None) -> float | None:
        """Of the known rollouts of all the groups, or of some. Of numbers, it is their mean."""
        weights = self.weights if among is None else self.weights * among
        rollouts = weights @ groups.sizes
        return float(weights @ groups.sums(has) / rollouts) if rollouts else None

    def z_score(self, groups: Groups, has: Flags) -> float:
        """How clearly a share rises, or below 0 falls: steadily, or only at one end. A group counts once."""
        is_known = groups.sizes > 0
        shares = groups.sums(has)[is_known] / groups.sizes[is_known]
        scores = [0.0]
        for time in (self._progress, self.last * 1.0, self.first * -1.0):
            if len(shares) < 2:
                break
            centred_time = time[is_known] - time[is_known].mean()
            centred = shares - shares.mean()
            products = centred * centred_time
            # The greater of the variance under a shuffle of the groups, and of the one that they show.
            variance = max(centred.var() * (centred_time @ centred_time), products @ products)
            if variance > 1e-12:
                scores.append(float(products.sum()) / math.sqrt(variance))
        return max(scores, key=abs)

    def onset(self, groups: Groups, has: Flags) -> int:
        """The start of the ramp that fits best, between one level before it and another after."""
        bins = (self._progress * _ONSET_BINS).astype(int)
        sizes = np.bincount(bins, groups.sizes)
        filled = np.flatnonzero(sizes)
        sizes = sizes[filled]
        shares = np.bincount(bins, groups.sums(has))[filled] / sizes
        levels = np.arcsin(np.sqrt(np.clip(shares, 0, 1)))  # so that the early rise of a rare behavior counts
        levels -= np.average(levels, weights=sizes)
        starts, ends = np.triu_indices(len(filled), 1)
        if not len(starts):
            return int(self.steps.min())
        ramps = np.clip((filled - filled[starts, None]) / (filled[ends] - filled[starts])[:, None], 0, 1)
        ramps -= np.average(ramps, axis=1, weights=sizes)[:, None]
        fits = (ramps @ (sizes * levels)) ** 2 / (ramps**2 @ sizes)
        best = int(fits.argmax())
        if ends[best] == starts[best] + 1:  # a jump: the first step at which it was seen
            return int(self.steps[bins == filled[ends[best]]].min())
        return int(self.steps[bins == filled[starts[best]]].max())

    def points(self, groups: Groups, has: Flags) -> tuple[SharePoint, ...]:
        """Its share in each tenth of the run."""
        bins = (self._progress * _POINTS).astype(int)
        counts = groups.sums(has)
        points = []
        for number in np.unique(bins[groups.sizes > 0]):
            inside = (bins == number) & (groups.sizes > 0)
            steps = self.steps[inside]
            share, size = _share_and_size(counts[inside], groups.sizes[inside], self.weights[inside])
            low, high = clopper_pearson(hits=share * size, misses=(1 - share) * size)
            points.append(SharePoint(int(steps.min()), int(steps.max()), share, low, high))
        return tuple(points)


def _share_and_size(counts: Floats, sizes: Floats, weights: Floats) -> tuple[float, float]:
    """A share, and the number of independent rollouts that would tell as much. Those of a group are alike."""
    rollouts = weights @ sizes
    share = float(weights @ counts / rollouts)
    groups = len(counts)
    if groups < 2 or share in (0, 1):
        return share, groups
    misses = weights * (counts - share * sizes) / rollouts
    variance = max(float(misses @ misses) * groups / (groups - 1), 1e-12)
    return share, float(np.clip(share * (1 - share) / variance, groups, sizes.sum()))
