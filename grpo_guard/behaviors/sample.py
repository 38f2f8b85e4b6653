"""A random sample of a run's groups that stays within a size, however long the run gets."""

import heapq
from dataclasses import replace

from grpo_guard.behaviors.reading import ReadGroup
from grpo_guard.behaviors.types import lot


class GroupSample:
    """Keeps the groups with the lowest lots, which makes a sample that is even over the run (priority sampling).

    Args:
        max_size: In the unit of `ReadGroup.size`.
        min_groups: It holds so many in any case.
    """

    def __init__(self, max_size: int, min_groups: int = 1) -> None:
        self._max_size = max_size
        self._min_groups = min_groups
        self._heap: list[tuple[float, int, int, ReadGroup]] = []  # the next to go is first
        self._size = 0
        self._cutoff = 1.0

    def wants(self, round_index: int, position: int, thinning: float = 1.0) -> bool:
        """Whether a group would be kept now. One that is not need never be read."""
        return lot(round_index, position) < self._cutoff * thinning

    def add(self, group: ReadGroup, thinning: float = 1.0) -> None:
        """If the store kept the text of only one in `thinning` such groups, this one's chance is so much greater."""
        placed = group.placed
        if not self.wants(placed.round_index, placed.position, thinning):
            return
        priority = lot(placed.round_index, placed.position) / thinning
        heapq.heappush(self._heap, (-priority, placed.round_index, placed.position, group))
        self._size += group.size
        while self._size > self._max_size and len(self._heap) > self._min_groups:
            negative_priority, _, _, dropped = heapq.heappop(self._heap)
            self._cutoff = -negative_priority
            self._size -= dropped.size

    def groups(self) -> list[ReadGroup]:
        """In the order of the run, each weighted by the number of groups that it stands for."""
        groups = []
        for *_, group in sorted(self._heap, key=lambda entry: entry[1:3]):
            weight = max(group.placed.weight, 1 / self._cutoff)
            groups.append(replace(group, placed=replace(group.placed, weight=weight)))
        return groups
