"""A group with its place in a run, for readers that take groups out of their rounds."""

from dataclasses import dataclass

from grpo_guard.records import Group, Split


@dataclass(frozen=True)
class StoredGroup:
    """A group, and where in its run it is from."""

    split: Split
    round_index: int
    step: int
    position: int  # in its round, from 0
    group: Group
    weight: float = 1.0  # how many groups its text stands for, or 0 if that was not drawn at random or is gone
