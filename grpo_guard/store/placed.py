"""A group with its place in a run, for readers that take groups out of their rounds."""

from dataclasses import dataclass

from grpo_guard.records import Group, Split


@dataclass(frozen=True)
class PlacedGroup:
    """A group, and where in its run it is from."""

    round_index: int
    position: int  # in its round, from 0
    step: int
    group: Group
    weight: float = 1.0  # how many groups of the run its text stands for, or 0 if that was not drawn at random
    split: Split = "train"
