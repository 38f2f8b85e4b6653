"""Keeps a few entries of a list: evenly spaced ones, or of a growing list, ones that lie further apart with age."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def thinned(entries: Sequence[T], times: Sequence[int], limit: int) -> list[T]:
    """`entries`, less the one that leaves the smallest gap for its age if there are too many. Call it after each.

    Args:
        entries: Oldest first.
        times: When each was made, such as its step.
        limit: How many to keep.
    """
    if len(entries) <= limit:
        return list(entries)

    def gap_for_age(index: int) -> float:
        gap = times[index + 1] - times[index - 1]
        age = times[-1] - times[index] + 1
        return gap / age

    dropped = min(range(1, len(entries) - 1), key=gap_for_age)
    return [*entries[:dropped], *entries[dropped + 1 :]]


def evenly_spaced(entries: Sequence[T], count: int) -> Sequence[T]:
    """At most so many, from the first to the last."""
    if len(entries) <= count:
        return entries
    return [entries[number * (len(entries) - 1) // (count - 1)] for number in range(count)]
